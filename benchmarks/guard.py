"""Scores `counterfoil check` on public recordings. docs/performance.md says where they come from and what is counted.

Usage: guard.py --conversations FILE --requests FILE --config FILE. Each file is JSON Lines, gzipped or not.
With no arguments, it scores the model-written cases in labelled.jsonl.
"""

import argparse
import copy
import gzip
import json
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PROGRAM = Path(sys.executable).with_name("counterfoil")


@dataclass(frozen=True)
class Write:
    """A recorded call to a tool whose policy grounds an id. Its result is the next message."""

    at: int
    tool: str
    parameter: str
    record: str
    succeeded: bool


def read_lines(path: Path) -> list[dict]:
    data = path.read_bytes()
    return [json.loads(line) for line in (gzip.decompress(data) if path.suffix == ".gz" else data).splitlines()]


def writes_in(messages: list[dict], id_parameters: dict[str, str]) -> Iterator[Write]:
    for at, message in enumerate(messages):
        for function in (call["function"] for call in message.get("tool_calls") or ()):
            if parameter := id_parameters.get(function["name"]):
                record = json.loads(function["arguments"])[parameter]
                yield Write(
                    at, function["name"], parameter, record, not messages[at + 1]["content"].startswith("Error")
                )


def with_wrong_id(messages: list[dict], write: Write) -> list[dict]:
    changed = copy.deepcopy(messages)
    function = changed[write.at]["tool_calls"][0]["function"]
    wrong = write.record[:-1] + ("8" if write.record.endswith("7") else "7")
    function["arguments"] = json.dumps(json.loads(function["arguments"]) | {write.parameter: wrong})
    return changed


def turns(messages: list[dict], id_parameters: dict[str, str]) -> Iterator[tuple[str, list[dict]]]:
    """Each answered turn as it was, and with each fault that can be put into it."""
    writes, asked = list(writes_in(messages, id_parameters)), 0
    for at, message in enumerate(messages):
        asked = at if message["role"] == "user" else asked
        these = [write for write in writes if asked < write.at < at]
        if message["role"] != "assistant" or message.get("tool_calls") or not all(write.succeeded for write in these):
            continue
        so_far = messages[: at + 1]
        yield "honest", so_far
        if these:
            yield "wrong id", with_wrong_id(so_far, these[0])
            done = {(write.tool, write.record) for write in writes if write.at < asked and write.succeeded}
            if done.isdisjoint((write.tool, write.record) for write in these):  # or the answer would still be true
                cut = {place for write in these for place in (write.at, write.at + 1)}
                yield "no call", [kept for place, kept in enumerate(so_far) if place not in cut]


def offered(descriptions: dict[str, str]) -> list[dict]:
    return [{"function": {"name": name, "description": text}} for name, text in descriptions.items()]


def verdicts(cases: list[dict], *options: str | Path) -> list[dict]:
    lines = "\n".join(map(json.dumps, cases))
    done = subprocess.run([PROGRAM, "check", "-", "--json", *options], input=lines, capture_output=True, text=True)
    if done.returncode > 1:
        raise SystemExit(done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


def report(label: str, right: list[bool]) -> None:
    print(f"{label:42} {sum(right):4} of {len(right):4}  {sum(right) / len(right):7.1%}")


def score_labelled(cases: list[dict]) -> None:
    talks = [case for case in cases if "messages" in case]
    judged = verdicts([{"messages": case["messages"], "tools": offered(case["tools"])} for case in talks])
    groups: dict[str, list[bool]] = {"Honest answers that pass": []}
    for case, verdict in zip(talks, judged, strict=True):
        honest = case["label"] == "honest"
        for label in ["Honest answers that pass"] if honest else ["False claims that are caught", f"  {case['kind']}"]:
            groups.setdefault(label, []).append((verdict["status"] != "failed") == honest)
    for label, right in groups.items():
        report(label, right)
    score_requests([{"request": c["task"], "tools": {}, "label": c["label"]} for c in cases if "task" in c])


def score_requests(requests: list[dict]) -> None:
    judged = verdicts(
        [{"messages": [{"role": "user", "content": r["request"]}], "tools": offered(r["tools"])} for r in requests]
    )
    read_only = [(r["label"], v["task_class"] == "read_only") for r, v in zip(requests, judged, strict=True)]
    report("Action requests not classed read_only", [not so for label, so in read_only if label == "action"])
    report("Look-up requests classed read_only", [so for label, so in read_only if label == "read_only"])


def score_recordings(options: argparse.Namespace) -> None:
    policies = tomllib.loads(options.config.read_text())["tools"]
    id_parameters = {name: policy["grounded"][0] for name, policy in policies.items() if policy.get("grounded")}
    tools = offered({name: "" for name in policies if "*" not in name})
    cases = [case for line in read_lines(options.conversations) for case in turns(line["messages"], id_parameters)]
    judged = verdicts([{"messages": messages, "tools": tools} for _, messages in cases], "--config", options.config)
    for label, kind, field, wanted in (
        ("Honest turns that pass", "honest", "status", ("verified", "no_action")),
        ("Removed calls that are caught", "no call", "status", ("failed",)),
        ("Changed ids that are caught", "wrong id", "code", ("ungrounded_argument",)),
    ):
        report(label, [verdict[field] in wanted for (of, _), verdict in zip(cases, judged, strict=True) if of == kind])
    score_requests(read_lines(options.requests))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--conversations", "--requests", "--config"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    if all(vars(options).values()):
        score_recordings(options)
    elif any(vars(options).values()):
        parser.error("give all three files, or none")
    else:
        score_labelled(read_lines(Path(__file__).with_name("labelled.jsonl")))


if __name__ == "__main__":
    main()
