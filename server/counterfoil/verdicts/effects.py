"""What a call could have done, going by its tool's name and description, and by its arguments.

For a shell, for SQL, and for a tool with an `action` argument, only the arguments say.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from counterfoil.catalog.vocabulary import READ, Vocabulary, singular
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import words
from counterfoil.verdicts.shell import EDIT, shell_kinds
from counterfoil.verdicts.sql import UNKNOWN, is_sql, sql_kinds


@dataclass(frozen=True)
class Effects:
    kinds: frozenset[str] = frozenset()
    """Such as `delete`, `send` or `push`. Empty for a call that only read."""
    verbs: frozenset[str] = frozenset()
    nouns: frozenset[str] = frozenset()
    object: str | None = None
    """The last noun in its tool's name, which is what it acts on."""
    is_unknown: bool = False
    """It ran a program or a script that could have done anything."""
    is_guess: bool = False
    """Nothing in its tool's name or description says what it does, or that it does anything."""
    is_coding: bool = False
    """It is a shell, or works on code, so that "push" and "merge" have their git meanings."""
    is_shell: bool = False
    edits_files: bool = False
    is_planning: bool = False
    """It keeps the agent's own to-do list, or talks to the user, and changes nothing else."""
    shows_output: bool = False
    """It fetches the output of a command that an earlier call started."""

    @property
    def only_reads(self) -> bool:
        return not self.kinds and not self.is_unknown


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The effects that words.toml does not tell apart from `create`, `update` and `send`.
VERBS_OF_KIND = {
    "pay": _set(
        "pay refund charge credit debit deduct deposit reimburse wire withdraw fund transfer buy purchase sell"
    ),
    "commit": _set("commit amend squash"),
    "push": _set("push sync publish"),
    "merge": _set("merge rebase squash"),
    "deploy": _set("deploy redeploy release ship publish promote roll rollback launch"),
}
_UNNAMED = _set("create update send")  # For a tool whose name and description have no verb. Never a deletion.
_CODING_WORDS = _set("git github gitlab repo repository branch commit pr file files shell bash deploy deployment patch")
_GRANTED_BY_OTHERS = _set("acces approval leave off permission review signature signoff")  # With no final "s".
_NOT_MONEY = _set("agent call chat conversation human operator ownership support ticket")  # transfer_to_human
_OPERATION_FIELDS = ("action", "operation", "op", "method", "command", "mode")
_STATE_FIELDS = ("state", "status", "new_status")
_SHELL_FIELDS = ("command", "cmd", "commands", "script")
_SHELL_WORDS = _set("shell bash sh zsh terminal exec execute command cmd run powershell ssh process")
_PLAIN_SHELL_WORDS = _set("shell bash sh zsh terminal powershell")
_TOOL_IN_SCRIPT = re.compile(r"\btools\.(\w+)\(")
_COMMAND_IN_SCRIPT = re.compile(r"""\bcmd["']?: ?(["'`])((?:\\.|(?!\1)[^\\])*)\1""")
_PLAIN_SCRIPT_TOOLS = _set("apply_patch exec_command update_plan view_image")
_SQL_FIELDS = ("sql", "query", "statement", "q")
_CODE_FIELDS = ("code", "source_code", "expression")
_DATABASE_WORDS = _set("sql query migration db database table schema")
_HTTP_WORDS = _set("http https api request rest curl")
_HTTP_VERBS = _set("request make send fetch execute run")
_HTTP_METHODS = {
    **dict.fromkeys(("get", "head", "options"), ""),
    "delete": "delete",
    "put": "create update",
    "patch": "update",
    "post": UNKNOWN,
}
_DISPATCHING_VERBS = _set("manage execute run")

# The built-in tools of coding assistants, which come with no description. Names are in lower case, without `_`.
_EDITS = Effects(_set("create update"), _set("edit write"), _set("file"), "file", is_coding=True, edits_files=True)
_BUILT_IN_TOOLS = {
    **dict.fromkeys(_set("edit editfile multiedit notebookedit editnotebook replace searchreplace strreplace"), _EDITS),
    **dict.fromkeys(_set("createfile replaceinfile strreplacebasededittool strreplaceeditor"), _EDITS),
    **dict.fromkeys(_set("write writefile writetofile"), _EDITS),
    "applypatch": replace(_EDITS, kinds=_set("create update delete")),
    **dict.fromkeys(_set("agent spawnagent subagent task waitagent"), Effects(is_unknown=True, is_coding=True)),
    **dict.fromkeys(_set("todowrite writetodos updateplan enterplanmode exitplanmode"), Effects(is_planning=True)),
    **dict.fromkeys(_set("askuser askuserquestion requestuserinput skill"), Effects(is_planning=True)),
    **dict.fromkeys(_set("bashoutput taskoutput writestdin"), Effects(shows_output=True)),
    "glob": Effects(),
}
# Claude Code's to-do list. Other products have a `task_create` that is a real action, so these must match exactly.
_TO_DO_TOOLS = _set("TaskCreate TaskUpdate")
_READING_SUBAGENTS = _set("Explore Plan")


def tool_effects(name: str, description: str, declared: str | None, vocabulary: Vocabulary) -> Effects:
    """Going by the tool alone. `declared` is its policy's `effect`."""
    if declared == READ:
        return Effects()
    name_words = words(name)
    built_in = _BUILT_IN_TOOLS.get("todowrite" if name in _TO_DO_TOOLS else "".join(name_words))
    if built_in and not declared:
        return built_in
    name_verbs = vocabulary.tool_verbs(name)
    in_order = [singular(word) for word in name_words if word not in name_verbs]
    nouns = frozenset(in_order)
    last_noun = in_order[-1] if in_order else None
    is_coding = not _CODING_WORDS.isdisjoint(name_words)
    kinds = set(vocabulary.tool_effects(name, declared))
    asks_for_a_change = any(vocabulary.verb_of(noun) or noun in _GRANTED_BY_OTHERS for noun in nouns)
    if name_verbs == ["request"] and not declared and nouns and not asks_for_a_change:
        kinds = {"create", "update", "request"}  # request_ride gets a ride.
    if kinds == {"request"}:  # request_deletion deletes nothing.
        return Effects(frozenset(kinds), nouns=nouns)

    verbs = {verb for verb in name_verbs if not declared or declared in vocabulary.effects.get(verb, ())}
    if not declared:
        verbs |= _described_verbs(description, vocabulary)
        if verbs & {"create", "issue", "submit", "process", "make"} and "draft" not in name_words:
            verbs |= nouns & vocabulary.nounlike | {vocabulary.nouns[n] for n in nouns if n in vocabulary.nouns}
        if verbs & {"add", "apply", "give", "grant"}:
            verbs |= nouns & {"credit", "refund"}
        kinds |= _kinds_of(verbs, vocabulary)
        if nouns & {"comment", "note"} and "create" in kinds:  # A comment on a ticket does not close it.
            kinds = {"create", "send"}
        if nouns & {"test", "pytest", "ci"} and not kinds & {"delete"}:
            kinds.add("test")
    kinds |= {kind for kind, own in VERBS_OF_KIND.items() if own & (verbs | {declared})}
    if verbs == {"transfer"} and nouns & _NOT_MONEY:
        kinds.discard("pay")
    effects = Effects(frozenset(kinds), frozenset(verbs), nouns, last_noun, is_coding=is_coding)
    return effects if kinds else replace(effects, kinds=_UNNAMED, is_guess=True)


def call_effects(
    tool: Effects, name: str, declared: str | None, arguments: JsonObject, vocabulary: Vocabulary
) -> Effects:
    """Narrows what the tool can do to what these arguments ask of it."""
    if declared not in (None, "update"):
        return tool
    if tool.shows_output and _first_given(arguments, ["chars"]).strip():  # It types into a running program.
        return Effects(is_unknown=True, is_coding=True)
    if tool.is_unknown and _first_given(arguments, ["subagent_type"]) in _READING_SUBAGENTS:
        return Effects()
    if tool.edits_files and arguments.get("command") == "view":
        return Effects()
    if tool.edits_files or tool.only_reads:
        return tool
    asked = None
    if not declared:
        asked = _program_effects(tool, name, arguments, vocabulary)
        asked = asked or _operation_effects(tool, name, arguments, vocabulary)
    if asked:
        return asked

    # update_task(status="cancelled") cancels it. That does not delete it.
    new_state = words(_first_given(arguments, _STATE_FIELDS)[:40])[:1]
    verbs = {verb for verb in map(vocabulary.verb_of, new_state) if verb}
    return replace(tool, verbs=tool.verbs | verbs) if verbs else tool


def _program_effects(tool: Effects, name: str, arguments: JsonObject, vocabulary: Vocabulary) -> Effects | None:
    """Of the command, SQL or code that the call ran. A tool such as `create_cron_job` only stores its argument."""
    name_words = set(words(name))
    own_verbs = set(vocabulary.tool_verbs(name)) - vocabulary.general - vocabulary.lookups
    is_shell = bool(name_words & _SHELL_WORDS) and not own_verbs - {"launch", "send", "start"}

    free_text = _first_given(arguments, ["input"])  # The one argument of a `custom` tool.
    if is_shell and _TOOL_IN_SCRIPT.search(free_text):
        return _script_effects(free_text)
    command = _first_given(arguments, _SHELL_FIELDS, lists=True)
    if not command and name_words & _PLAIN_SHELL_WORDS:
        command = free_text or _first_given(arguments, list(arguments) if len(arguments) == 1 else [])
    if command and (is_shell or (" " in command.strip() and not own_verbs)):
        command = f"{command} {_first_given(arguments, ['args'], lists=True)}"
        kinds = shell_kinds(command)
        return replace(_from_kinds(kinds - {EDIT}), is_coding=True, is_shell=True, edits_files=EDIT in kinds)

    sql = _first_given(arguments, _SQL_FIELDS)
    if is_sql(sql):
        effects = _from_kinds(sql_kinds(sql))
        if not own_verbs or (effects.kinds and name_words & _DATABASE_WORDS):
            return effects

    if _first_given(arguments, _CODE_FIELDS) and not tool.verbs - vocabulary.general - {"evaluate"}:
        return Effects(is_unknown=True, is_coding=True)
    return None


def _script_effects(script: str) -> Effects:
    """Of the JavaScript from which Codex calls its tools."""
    tools = _TOOL_IN_SCRIPT.findall(script)
    commands = commands_in_script(script)
    kinds = frozenset().union(*map(shell_kinds, commands))
    if "apply_patch" in tools:
        kinds |= {EDIT, "create", "update", "delete"}
    if len(commands) < tools.count("exec_command") or set(tools) - _PLAIN_SCRIPT_TOOLS:
        kinds |= {UNKNOWN}
    return replace(_from_kinds(kinds - {EDIT}), is_coding=True, is_shell=True, edits_files=EDIT in kinds)


def commands_in_script(script: str) -> list[str]:
    """Those that are written out, as in `tools.exec_command({cmd: "git push"})`."""
    sources = [source for _, source in _COMMAND_IN_SCRIPT.findall(script)]
    return [re.sub(r"\\(.)", lambda escape: "\n" if escape[1] == "n" else escape[1], source) for source in sources]


def _operation_effects(tool: Effects, name: str, arguments: JsonObject, vocabulary: Vocabulary) -> Effects | None:
    """Of a many-purpose tool, whose `action` or HTTP `method` says what it is to do."""
    operation = _first_given(arguments, _OPERATION_FIELDS)[:40]
    name_words = set(words(name))
    name_verbs = set(vocabulary.tool_verbs(name))
    # The argument of `update_webhook(method="GET")` or `set_access(mode="read")` is only a value to store.
    dispatches = name_verbs <= _DISPATCHING_VERBS
    is_http = bool(name_words & _HTTP_WORDS) and name_verbs <= _HTTP_VERBS

    if operation.lower() in _HTTP_METHODS and (dispatches or is_http):
        effects = _from_kinds(_set(_HTTP_METHODS[operation.lower()]))
        return replace(effects, verbs=effects.kinds, nouns=tool.nouns)
    if operation == "view" and name_words & {"edit", "editor"}:
        return Effects(nouns=tool.nouns)
    is_stored_method = operation.isupper() and operation.lower() in _HTTP_METHODS
    if name_verbs - vocabulary.general or is_stored_method or not vocabulary.tool_verbs(operation):
        return None
    if operation == "pull" and tool.is_coding:
        return replace(_from_kinds(shell_kinds("git pull") - {EDIT}), is_coding=True)
    if vocabulary.is_look_up(operation, ""):
        return Effects(nouns=tool.nouns) if dispatches else None
    asked = tool_effects(operation, "", None, vocabulary)
    return Effects(asked.kinds, asked.verbs, asked.nouns | tool.nouns, is_coding=tool.is_coding)


def _from_kinds(kinds: frozenset[str]) -> Effects:
    return Effects(kinds - {UNKNOWN}, is_unknown=UNKNOWN in kinds)


def _described_verbs(description: str, vocabulary: Vocabulary) -> set[str]:
    """The verbs that open a description's first sentence or its parts, as in "Turns on/opens a device"."""
    first_sentence = description[:300].partition(". ")[0]
    verbs = set()
    for part in re.split(r"[,/:]| (?:and|or|then) ", first_sentence):
        opening = [word for word in words(part) if word not in ("to", "this", "tool", "permanently")][:1]
        verbs |= {form for word in opening for form in (word, singular(word), word.removesuffix("es"))}
    return verbs & vocabulary.effects.keys()


def _kinds_of(verbs: set[str], vocabulary: Vocabulary) -> set[str]:
    return {kind for verb in verbs for kind in vocabulary.effects.get(verb, ())} - {"request"}


def _first_given(arguments: JsonObject, fields: Sequence[str], *, lists: bool = False) -> str:
    for field in fields:
        value: Any = arguments.get(field)
        if lists and isinstance(value, list) and all(isinstance(word, str) for word in value):
            return "\n".join(value) if field == "commands" else shlex.join(value)
        if isinstance(value, str) and value:
            return value
    return ""
