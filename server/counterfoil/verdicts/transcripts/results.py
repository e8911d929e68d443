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

_GATEWAY_MARK = re.compile(r"\[counterfoil: ([a-z_]+)\] ")
# OpenAI's format has no `isError`, so clients write it out.
_CLIENTS_ERROR = re.compile(
    r"\W{0,3}(?:mcp |tool (?:call |execution )?)?(?:\w*error|\w*exception)(?:\W*$|\s*[:(\]]| -?[0-9]| \w+ing\b)"
    r"|\W{0,3}an error occurred",
    re.IGNORECASE,
)


def reported_result(call: ToolCall) -> JsonObject:
    """As an MCP result. Some clients pass on a whole one, or its blocks, as JSON."""
    text = call.result or ""
    data = jsontext.embedded(text)
    wrapper = data if isinstance(data, dict) else {"content": data}
    blocks = wrapper.get("content")
    if blocks and isinstance(blocks, list) and all(map(_is_text_block, blocks)):
        is_error = call.is_error or bool(wrapper.get("isError") or wrapper.get("is_error"))
        content = [{"type": "text", "text": block["text"]} for block in blocks]
        return {"content": content, "structuredContent": wrapper.get("structuredContent"), "isError": is_error}
    return {"content": [{"type": "text", "text": text}], "isError": call.is_error}


def _is_text_block(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") == "text" and isinstance(block.get("text"), str)


def is_duplicate(call: ToolCall) -> bool:
    """Whether a gateway has answered it with the result of an earlier call."""
    mark = _GATEWAY_MARK.search((call.result or "")[:200])
    return bool(mark and mark[1] == "duplicate_call" and EARLIER_RESULT in text_of(reported_result(call)))


def reported_status(
    call: ToolCall, has_effect: bool, failed_if: str | None, error_patterns: Sequence[str]
) -> tuple[Status, str | None]:
    """With the code of a gateway's error, since the client's tools may be a gateway's."""
    if call.result is None:
        return Status.UNKNOWN, None
    result = reported_result(call)
    text = str(unwrapped(text_of(result))).strip()[:500]
    if has_effect:
        status = read_outcome(result, call.name, call.arguments, failed_if, error_patterns)
    elif result["isError"] or any(re.match(each, text, re.IGNORECASE) for each in error_patterns):
        status = Status.FAILED
    else:
        status = Status.FAILED if _CLIENTS_ERROR.match(text) else Status.SUCCEEDED

    mark = _GATEWAY_MARK.search(text[:200])
    if not mark or mark[0] in jsontext.dumps(call.arguments):
        return status, None
    if mark.start() > 0 and status is Status.SUCCEEDED:  # only a quotation
        return status, None
    _, gives_result, earlier = text_of(result).partition(EARLIER_RESULT)
    if mark[1] == "duplicate_call" and gives_result:
        return reported_status(replace(call, result=earlier, is_error=False), has_effect, failed_if, error_patterns)
    # Anyone can write the mark. Only the gateway's own records show that a call was never sent.
    marked = status_of_code(mark[1])
    return (Status.FAILED if marked in NEVER_SENT else marked), mark[1]
