"""How a call ended, going by the result that a client's messages report."""

import re
from collections.abc import Sequence
from dataclasses import replace

from counterfoil.outcomes.gateway_errors import EARLIER_RESULT, status_of_code
from counterfoil.outcomes.reader import read_outcome
from counterfoil.outcomes.states import NEVER_SENT, Status
from counterfoil.outcomes.wrappers import unwrapped
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import text_of
from counterfoil.verdicts.transcripts.messages import ToolCall

# How the gateway's own errors start. The client's tools may be behind a gateway.
_GATEWAY_MARK = re.compile(r"\[counterfoil: ([a-z_]+)\] ")
# Some formats have no error flag, so clients write the error out.
_CLIENT_ERROR = re.compile(
    r"\W{0,3}(?:mcp |tool (?:call |execution )?)?(?:\w*error|\w*exception)(?:\W*$|\s*[:(\]]| -?[0-9]| \w+ing\b)"
    r"|\W{0,3}an error occurred",
    re.IGNORECASE,
)
# As the OpenAI Agents SDK, LangGraph and AutoGen write them.
_HANDOFF_TOOL = re.compile(r"(?:transfer|hand_?off)_(?:back_)?to_")
_HANDOFF_RESULT = re.compile(r"""\{["']assistant["']:|(?:Successfully t|T)ransferred (?:back )?to """)


def reported_result(call: ToolCall) -> JsonObject:
    """The call's result in MCP's form. Some clients pass on a whole MCP result, or its blocks, as JSON."""
    text = call.result or ""
    data = jsontext.embedded(text)
    wrapper = data if isinstance(data, dict) else {"content": data}
    blocks = wrapper.get("content")
    if not blocks or not isinstance(blocks, list) or not all(map(_is_text_block, blocks)):
        return {"content": [{"type": "text", "text": text}], "isError": call.is_error}
    return {
        "content": [{"type": "text", "text": block["text"]} for block in blocks],
        "structuredContent": wrapper.get("structuredContent"),
        "isError": call.is_error or bool(wrapper.get("isError") or wrapper.get("is_error")),
    }


def reported_status(
    call: ToolCall, has_effect: bool, failed_if: str | None, error_patterns: Sequence[str]
) -> tuple[Status, str | None]:
    """The call's status, and the error code if its result is a gateway's error."""
    if call.result is None:
        return Status.UNKNOWN, None
    result = reported_result(call)
    start = str(unwrapped(text_of(result))).strip()[:500]
    if has_effect:
        status = read_outcome(result, call.name, call.arguments, failed_if, error_patterns)
    elif result["isError"] or _starts_like_error(start, error_patterns):
        status = Status.FAILED
    else:
        status = Status.SUCCEEDED

    code = _gateway_code(call, start, status)
    if not code:
        return status, None

    # A refused duplicate carries the result of the call that it repeated, which is the outcome that counts.
    _, separator, earlier_result = text_of(result).partition(EARLIER_RESULT)
    if code == "duplicate_call" and separator:
        earlier = replace(call, result=earlier_result, is_error=False)
        return reported_status(earlier, has_effect, failed_if, error_patterns)

    # Anyone can write the mark. Only the gateway's own records can show that a call was never sent.
    status = status_of_code(code)
    if status in NEVER_SENT:
        return Status.FAILED, code
    return status, code


def is_duplicate(call: ToolCall) -> bool:
    """Whether a gateway has answered it with the result of an earlier call."""
    mark = _GATEWAY_MARK.search((call.result or "")[:200])
    if not mark or mark[1] != "duplicate_call":
        return False
    return EARLIER_RESULT in text_of(reported_result(call))


def is_handoff(call: ToolCall) -> bool:
    """Whether it passed the conversation to another agent. It must not be taken for a transfer of money."""
    return bool(_HANDOFF_TOOL.match(call.name) and _HANDOFF_RESULT.match(call.result or ""))


def may_hand_off(tool: str) -> bool:
    """Going by its name alone, before there is a result."""
    return bool(_HANDOFF_TOOL.match(tool))


def _is_text_block(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") == "text" and isinstance(block.get("text"), str)


def _starts_like_error(text: str, error_patterns: Sequence[str]) -> bool:
    if any(re.match(pattern, text, re.IGNORECASE) for pattern in error_patterns):
        return True
    return bool(_CLIENT_ERROR.match(text))


def _gateway_code(call: ToolCall, text: str, status: Status) -> str | None:
    """The code in a gateway's mark, unless the result only repeats the arguments or quotes some other text."""
    mark = _GATEWAY_MARK.search(text[:200])
    if not mark:
        return None
    is_from_arguments = mark[0] in jsontext.dumps(call.arguments)
    is_quotation = mark.start() > 0 and status is Status.SUCCEEDED
    if is_from_arguments or is_quotation:
        return None
    return mark[1]
