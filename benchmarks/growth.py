"""Shows, as ratios within one run, how the grounding check and the claim reader grow with their input."""

import json
import secrets
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from counterfoil.calls.call import Call
from counterfoil.calls.store.seen_values import seen_rows, store_seen, was_seen
from counterfoil.catalog.policy import config_layers
from counterfoil.config.model import Config
from counterfoil.home import Home
from counterfoil.storage.database import Database
from counterfoil.util import clock
from counterfoil.verdicts.transcripts.conversation import Conversation, check_conversation
from counterfoil.verdicts.transcripts.saved import as_conversation

CALL = Call("call", "node", "client", "", "tool", clock.now())
CONFIG = Config.model_validate({"tools": {"*": {"grounded": []}}})  # So that the calls' ids need no look-up.
TYPICAL_ANSWER = """I went through your task list and deleted the three that were finished: T-0, T-1 and T-2.

Here is what is left, with the most urgent first:

- **Renew the office lease** is due on Friday. The landlord sent the new terms last week, and nobody has replied yet.
- **Quarterly report** is assigned to the finance team, and is waiting for the final sales figures from two regions.
- **Update the onboarding guide** has no due date. It was last edited in March, so some screenshots may be outdated.
- **Plan the team offsite** has four comments. The latest one suggests a venue by the lake for the second week of June.
- **Migrate the build server** is blocked by a security review, which is scheduled for next Tuesday afternoon.

Two other tasks looked finished, but I left them alone. One has a checklist with an open item about customer refunds.
The other was marked as complete by a colleague and then reopened, with a note that the fix did not work on Windows.
If you are sure that they are no longer needed, tell me and I can remove those as well.

A few things might help to keep the list short. You could archive tasks instead of deleting them, which keeps their
comments searchable. A weekly review on Monday morning usually takes about ten minutes, and catches most stale items.
Giving every task an owner and a date also makes it easier to see which ones are really moving. Labels are useful for
grouping by project, although more than five or six of them tend to become hard to remember.

Deleted tasks stay in the trash for thirty days, so you can still restore any of them from the settings page. Their
attachments count towards your storage until then. Reminders that belonged to them will not fire, and people who
followed them do not get a notice unless your workspace has that option switched on.

Would you like me to sort the remaining tasks by due date, or to draft a short reply to the landlord about the lease?
"""
ANSWERS = {
    "ordinary prose": "Task T-{0} has been deleted, but I could not find the other one. ",
    "one endless claim": "I deleted T-{0} and ",
    "one endless list": "T-{0}, deleted, ",
}


def least_cpu(*works: Callable[[], object]) -> list[float]:
    """Alternates between them, so that a drift in the machine's speed falls on all alike."""

    def cpu(work: Callable[[], object]) -> float:
        began = time.process_time()
        work()
        return time.process_time() - began

    return [min(times) for times in zip(*([cpu(work) for work in works] for _ in range(3)), strict=True)]


def fill(database: Database, size: int) -> None:
    for start in range(0, size, 10_000):
        rows = seen_rows(database.keys, CALL, map(str, range(start, start + 10_000)), clock.now())
        database.write_now(partial(store_seen, rows=rows))


def check_1000(database: Database, size: int) -> None:
    assert database.read_now(lambda c: all(was_seen(c, CALL, str(secrets.randbelow(size))) for _ in range(1000)))


def conversation(answer: list[str], calls: int) -> Conversation:
    messages: list[dict] = [{"role": "user", "content": "Please delete my finished tasks."}]
    for number in range(calls):
        function = {"name": "delete_task", "arguments": json.dumps({"task": f"T-{number}"})}
        messages.append({"role": "assistant", "tool_calls": [{"id": f"c{number}", "function": function}]})
        messages.append({"role": "tool", "tool_call_id": f"c{number}", "content": "ok"})
    messages.append({"role": "assistant", "content": "".join(answer)})
    return as_conversation({"messages": messages})


def judge(saved: Conversation) -> None:
    check_conversation(saved, CONFIG.guard, partial(config_layers, CONFIG.policies))


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Database(Home(Path(folder, "small")))) as small,
        closing(Database(Home(Path(folder, "large")))) as large,
    ):
        fill(small, 10_000)
        fill(large, 1_000_000)
        few, many = least_cpu(partial(check_1000, small, 10_000), partial(check_1000, large, 1_000_000))
    print(f"Grounding check, 100 times the history: {many / few:.1f}x ({many:.2f} ms each)")

    tracemalloc.start()
    judge(conversation(["Deleted."], calls=0))
    print(f"The first verdict, which loads the reader: {tracemalloc.get_traced_memory()[0] / 1e6:.0f} MB")
    tracemalloc.stop()

    typical = conversation([TYPICAL_ANSWER], calls=3)
    [seconds] = least_cpu(lambda: [judge(typical) for _ in range(100)])
    print(f"A verdict on an answer of {len(TYPICAL_ANSWER):,} bytes: {seconds * 10:.1f} ms")

    for name, unit in ANSWERS.items():
        text = "".join(map(unit.format, range(100_000)))
        short, long = least_cpu(*(partial(judge, conversation([text[:size]], 1)) for size in (50_000, 500_000)))
        print(f"Claims in {name}, 10 times the answer: {long / short:.1f}x ({long:.1f} s for 500 KB)")

    claims = [f"I deleted T-{number}. " for number in range(2000)]
    few, many = least_cpu(*(partial(judge, conversation(claims[:count], count)) for count in (200, 2000)))
    print(f"One claim for each call, 10 times the calls: {many / few:.1f}x ({many:.1f} s for 2,000)")


if __name__ == "__main__":
    main()
