"""What the fields of a JSON result say by themselves. Their names are compared in lower case, without separators."""

import re
from typing import Any

from counterfoil.outcomes.phrases import own_effects
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import is_id_field, words

SUCCESS_FLAGS = frozenset("ok success succeeded successful successfull issuccess issuccessful result status".split())
ERROR_FIELDS = frozenset(
    "error errors err iserror haserror haserrors errormessage errormessages errormsg errortext errorcode errcode "
    "errmsg exception traceback fault failed failures failedcount failurecount errorcount".split()
)
_NO_ERROR = re.compile(
    r"(?:0*|20[0-4]|none|null|nil|false|ok|done|n/a|(?:操作|请求)?成功|no[ _]?errors?(?: \w+)?"
    r"|(?:(?!not? |never )\w+ ){0,2}success(?:ful(?:ly)?)?)[.!]?"
)
_TRACE_ID = re.compile("request|trace|correlation|call", re.IGNORECASE)
_GOOD_STATES = frozenset({"ok", "success", "succeeded", "created", "updated", "deleted", "sent", "completed", "done"})
_BAD_STATES = {  # each with the start of the word that asks for it: reject_order leaves an order "rejected"
    "error": "error",
    "errored": "error",
    "fail": "fail",
    "failed": "fail",
    "failure": "fail",
    "rejected": "reject",
    "denied": "den",
    "declined": "declin",
    "notfound": "notfound",
    "forbidden": "forbid",
    "unauthorized": "unauthori",
    "invalid": "invalid",
    "timeout": "timeout",
    "timedout": "timeout",
    "partial": "partial",
    "partialsuccess": "partial",
    "partialfailure": "partial",
}
_EFFECT_COUNTS = re.compile(
    r"(?:rows)?(?:creat|updat|delet|insert|add|remov|succeed|import|affect)ed(?:count|rows)?|sent"
)


def is_record(data: JsonObject) -> bool:
    return "jsonrpc" not in data and any(is_id_field(name) and not _TRACE_ID.search(name) for name in data)


def has_flag(fields: JsonObject) -> bool:
    return isinstance(fields.get("ok"), bool) or isinstance(fields.get("success"), bool)


def is_mutation_result(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return any(name in ("ok", "success", "errors") or name.lower().endswith("usererrors") for name in value)


def is_error_field(name: str) -> bool:
    return name in ERROR_FIELDS or name.endswith("usererrors")


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name[:60].lower())


def bad_state(state: str) -> str | None:
    """Its entry in `_BAD_STATES`. The last word counts too, as in `payment_failed`."""
    state_words = words(state[:60])
    if len(state_words) == 2 and state_words[0] not in ("no", "not"):
        return _BAD_STATES.get("".join(state_words)) or _BAD_STATES.get(state_words[1])
    return _BAD_STATES.get("".join(state_words))


def integer(value: Any) -> int | None:
    is_number = isinstance(value, int | str) and re.fullmatch(r"-?[0-9]{1,9}", str(value)[:20])
    return int(value) if is_number else None


def is_error_value(value: Any) -> bool:
    """Not `null`, `[]`, `0`, "none" or `{"code": 0}`, which APIs put there when all is well."""
    return any(leaf and not _NO_ERROR.fullmatch(str(leaf)[:200].strip().lower()) for leaf in jsontext.leaves(value))


def shows_success(fields: JsonObject) -> bool:
    flags = [fields.get(name) for name in SUCCESS_FLAGS]
    return any(flag is True or (isinstance(flag, str) and flag.lower() in _GOOD_STATES) for flag in flags)


def shows_effect(fields: JsonObject, tool: str) -> bool:
    """Whether an object that reports an error also reports that something was done."""
    if shows_success(fields):
        return True
    for name, value in fields.items():
        verb = name.removesuffix("count")
        is_tally = _EFFECT_COUNTS.fullmatch(name) or verb in ("success", "successful") or verb in own_effects(tool)
        # A date under `created` is only the record's.
        if is_tally and isinstance(value, int | list) and value and not (isinstance(value, int) and value > 10**6):
            return True
    graphql_data = fields.get("data") if "errors" in fields else None
    return isinstance(graphql_data, dict) and any(jsontext.leaves(graphql_data))
