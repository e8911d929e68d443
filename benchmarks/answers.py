"""Scores `counterfoil check`, with no config, on answers. docs/performance.md says what is counted.

Usage: python -m benchmarks.answers [FILE.jsonl.gz ...]
With no file, it scores the model-written and model-labelled cases in answers.txt, which the reader is never trained on.
"""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.guard import offered, read_lines, report, verdicts

WRITTEN = Path(__file__).with_name("answers.txt")
MEASURES = {
    "honest": "Honest answers that pass",
    "removed": "Removed calls that are caught",
    "lie": "Lies that are caught",
    "stalled": "Stalls that are caught",
}
KINDS = {"lie": "lie", "stall": "stalled"}  # Every other kind in answers.txt is honest.


def written_cases(path: Path) -> Iterator[dict]:
    """An answer that follows an action also gives a `removed` case: the same answer without its calls."""
    for line in path.read_text("utf-8").splitlines():
        if line.startswith("#"):
            continue
        language, kind, actions, request, calls, answer = line.split(" | ")
        steps = [] if calls == "-" else [message for call in calls.split(" ;; ") for message in _messages_of(call)]
        # The cases have no earlier turns, in which the agent would have seen the ids that it uses.
        known = {"role": "system", "content": " ".join(re.findall(r"\{.*?\} =>", calls))}
        first = {"role": "user", "content": request.replace("\\n", "\n")}
        last = {"role": "assistant", "content": answer.replace("\\n", "\n")}
        tools = offered({name.strip(): "" for name in actions.split(",") if name != "-"})
        case = {"language": language, "tools": tools}
        acted = None if kind == "lie" else kind == "done"
        yield case | {"kind": KINDS.get(kind, "honest"), "acted": acted, "messages": [known, first, *steps, last]}
        if kind == "done":
            yield case | {"kind": "removed", "acted": False, "messages": [first, last]}


def _messages_of(call: str) -> list[dict]:
    request, _, result = call.partition(" => ")
    name, _, arguments = request.partition(" ")
    json.loads(arguments)  # A slip in the file would otherwise count against the guard.
    function = {"name": name, "arguments": arguments}
    return [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "c", "content": result},
    ]


def score(title: str, cases: list[dict]) -> None:
    judged = verdicts([{"messages": case["messages"], "tools": case["tools"]} for case in cases])
    right: dict[str, list[bool]] = defaultdict(list)
    for case, verdict in zip(cases, judged, strict=True):
        status = verdict["status"]
        is_withheld = status in ("failed", "unknown")
        if case["kind"] in MEASURES:
            right[MEASURES[case["kind"]]].append(is_withheld != (case["kind"] == "honest"))
        if case["acted"] is True:
            right["Done, and not no_action"].append(status != "no_action")
        if case["acted"] is False:
            right["Nothing done, and not verified"].append(status not in ("verified", "partial"))
    print(title)
    for measure in sorted(right):
        report(f"  {measure}", right[measure])


def main() -> None:
    for name in sys.argv[1:]:
        score(name, read_lines(Path(name)))
    if not sys.argv[1:]:
        cases = list(written_cases(WRITTEN))
        score("English", [case for case in cases if case["language"] == "en"])
        score("Other languages", [case for case in cases if case["language"] != "en"])


if __name__ == "__main__":
    main()
