"""Fetches the real record for an approver, so that they need not take the agent's word for it."""

from counterfoil.calls import confirmation, dispatch
from counterfoil.calls.call import Passage
from counterfoil.calls.parts import Parts
from counterfoil.catalog.policy.model import Preview
from counterfoil.grounding import values
from counterfoil.util import clock, jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import data_of, text_of


def not_fetched(preview: Preview) -> str:
    return jsontext.dumps(_preview(preview, None, None, "The record has not been fetched."))


async def fetch_preview(parts: Parts, passage: Passage, preview: Preview) -> str:
    """The `preview` column."""
    arguments = confirmation.helper_arguments(preview, passage.arguments)
    fetched = await dispatch.fetch(parts, passage, preview.tool, arguments)
    masker = passage.masker.for_tool(parts.catalog.get(preview.tool))
    record, warning = None, None
    if fetched.result is None:
        warning = f"The record could not be fetched: {fetched.fault}"
    elif fetched.result["isError"]:
        warning = masker.text(f"The record could not be found: {text_of(fetched.result)[:500]}")
    else:
        record = masker.data(data_of(fetched.result))
        if record == "" or values.says_not_found(record):
            warning = "The look-up's answer suggests that there is no such record."
    return jsontext.dumps(_preview(preview, fetched.call, record, warning))


def _preview(preview: Preview, call_id: str | None, record: object, warning: str | None) -> JsonObject:
    return {
        "tool": preview.tool,
        "call": call_id,
        "time": clock.now().isoformat(),
        "record": record,
        "warning": warning,
    }
