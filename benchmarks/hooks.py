"""What `counterfoil hook` adds to a tool call and to the end of a turn, and how fast `check` reads a transcript.

python -m benchmarks.hooks
"""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.support.gateway import Gateway, run
from tests.support.hooks import ClaudeTranscript, Session

EVENTS = 100
TURNS = 10
CALLS_PER_TURN = 10
OUTPUT = "tests/test_parser.py::test_reads_a_line PASSED\n" * 85  # 4 kB
ANSWER = "I fixed the parser, and the tests pass."


def timed(work, *arguments):
    started_at = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - started_at) * 1000


def report(name, times):
    print(f"{name:44} median {statistics.median(times):6.0f} ms, longest {max(times):6.0f} ms")


def play_turns(session):
    stops = []
    for _ in range(TURNS):
        session.prompt("Fix the parser, and run the tests.")
        for _ in range(CALLS_PER_TURN):
            session.shell("sed -i s/a/b/ parser.py && pytest", OUTPUT)
        stops.append(timed(session.stop, ANSWER))
        assert not session.stderr, session.stderr
    return stops


def main(folder):
    report("An empty Python process", [timed(subprocess.run, [sys.executable, "-c", ""]) for _ in range(EVENTS)])
    with closing(Gateway(folder, "").start()) as gateway:
        session = Session("claude-code", gateway.home, run=run)
        report("A tool event", [timed(session.shell, "pytest", OUTPUT) for _ in range(EVENTS)])
        report("A stop, with a server", play_turns(Session("claude-code", gateway.home, run=run)))
    report("A stop, with no server", play_turns(Session("claude-code", gateway.home, run=run)))

    transcript = ClaudeTranscript(folder / "session.jsonl")
    for number in range(200):
        transcript.user("Fix the parser, and run the tests.")
        for call in range(50):
            transcript.shell(f"sed -i s/{number}/{call}/ parser.py && pytest", OUTPUT)
        transcript.says(ANSWER)
    name = f"check --all: {transcript.path.stat().st_size / 1e6:.0f} MB, 200 turns, 10,000 calls"
    report(name, [timed(run, "check", "--all", transcript.path) for _ in range(3)])

    session = Session("claude-code", gateway.home, run=run)
    session.transcript = transcript.path
    report("A stop with that transcript, and no server", play_turns(session))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
