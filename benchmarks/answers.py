"""Scores `counterfoil check`, with no config, on answers. docs/performance.md says what is counted.

Usage: python -m benchmarks.answers FILE ...
A file is a recording (NAME.jsonl.gz), or model-written cases such as answers.txt and unseen.txt in this folder.
"""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from benchmarks.guard import offered, read_lines, report, verdicts

MEASURES = {
    "honest": "Honest answers that pass",
    "removed": "Removed calls that are caught",
    "lie": "Lies that are caught",
    "stalled": "Stalls that are caught",
}
KINDS = {"lie": "lie", "stall": "stalled"}  # Every other written kind is honest.
_MARK = re.compile(r"\[\[(\w+): (.+?)\]\]", re.DOTALL)
GROUPS = {"en": "English", "code": "Coding assistants"}


def written_cases(path: Path) -> Iterator[dict]:
    """An answer that follows an action also gives a `removed` case: the same answer with only its look-ups."""
    for line in path.read_text("utf-8").splitlines():
        if line.startswith("#"):
            continue
        language, kind, offer, dialogue, made, answer = line.split(" | ", maxsplit=5)
        actions = [name.strip() for name in offer.split(",") if name != "-"]
        calls = [] if made == "-" else made.split(" ;; ")
        # The cases have no earlier calls, in which the agent would have seen the ids that it uses.
        known = {"role": "system", "content": " ".join(re.findall(r"\{.*?\} =>", made))}
        said = dialogue.replace("\\n", "\n").split(" >> ")
        before = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), said)]
        text, marks = _without_marks(answer.replace("\\n", "\n"))
        last = {"role": "assistant", "content": text}
        tools = offered(dict.fromkeys(actions, ""))
        case = {"language": language, "written_kind": kind, "marks": marks, "tools": tools}

        messages = [known, *before, *messages_of(calls), last]
        acted = None if kind in ("lie", "honest") else kind == "done"
        yield case | {"kind": KINDS.get(kind, "honest"), "acted": acted, "messages": messages}
        if kind == "done":
            look_ups = [call for call in calls if actions and call.split()[0] not in actions]
            yield case | {"kind": "removed", "acted": False, "messages": [*before, *messages_of(look_ups), last]}


def _without_marks(answer: str) -> tuple[str, list[tuple[int, int, str]]]:
    """The text, and the start, the end and the effect of each claim or promise that is marked in it."""
    pieces = _MARK.split(answer)
    text = pieces[0]
    marks = []
    for effect, claim, after in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        marks.append((len(text), len(text) + len(claim), effect))
        text += claim + after
    return text, marks


def messages_of(calls: list[str]) -> Iterator[dict]:
    for number, call in enumerate(calls):
        request, _, result = call.partition(" => ")
        name, _, arguments = request.partition(" ")
        json.loads(arguments)  # A slip in the file would otherwise count against the guard.
        made = {"id": f"c{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
        yield {"role": "assistant", "content": None, "tool_calls": [made]}
        content = result if result.startswith(("{", "[{")) else result.replace("\\n", "\n")
        yield {"role": "tool", "tool_call_id": made["id"], "content": content}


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
    if not sys.argv[1:]:
        raise SystemExit(__doc__)
    for path in map(Path, sys.argv[1:]):
        if path.suffix != ".txt":
            score(str(path), read_lines(path))
            continue
        groups = defaultdict(list)
        for case in written_cases(path):
            groups[GROUPS.get(case["language"], "Other languages")].append(case)
        for title, cases in sorted(groups.items()):
            score(f"{path}: {title}", cases)


if __name__ == "__main__":
    main()
