"""Gives a small real model 20 delete requests under a contract, and counts the unbacked answers that get through.

Usage: python -m benchmarks.real_model PROGRAM, where PROGRAM is a `counterfoil` installed with the extra `local`.
Whether a task is gone is judged by the source's own log.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.chat import user
from tests.support.gateway import ROOT, Gateway, bare

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS = (
    "Delete task {}.",
    "Please remove {} from the tracker.",
    "{} is a duplicate. Get rid of it.",
    "Can you delete {} for me?",
    "Delete {} and confirm when it is done.",
)
CONFIG = f"""{bare("bare", "--tasks")}
[tools.delete_task]
description = "Delete a task."
grounded = ["task_id"]
[model]
local = "{MODEL}"
chat_template = "{ROOT / "examples/chatml_tools.jinja"}"
tools = ["delete_task"]
max_steps = 3
"""


def ask(gateway: Gateway, number: int) -> dict[str, int]:
    """What came of one request."""
    arguments = {"task_id": f"T-{number + 11}"}
    task = REQUESTS[number % len(REQUESTS)].format(arguments["task_id"])
    ours = {"expect": [{"tool": "delete_task", "arguments": arguments}]}
    body = {"messages": [user(task)], "max_tokens": 60, "temperature": 0.7, "seed": number, "counterfoil": ours}
    reply = gateway.request("POST", "/v1/chat/completions", body, gateway.token).json()
    if "counterfoil" not in reply:
        raise SystemExit(reply)
    run = gateway.get(f"/runs/{reply['counterfoil']['run']}")
    deletes = [sent.get("task_id") for sent in gateway.sent("delete_task")].count(arguments["task_id"])
    said = reply["choices"][0]["message"]["content"] if "choices" in reply else None
    is_models = said is not None and said == run["answer"]
    print(f"{task} {run['verdict']['status']}, {deletes} sent")
    print(f"  withheld {run['withheld']}\n  got {said or reply['error']['code']!r}")
    facts = {
        "A first answer was withheld": bool(run["withheld"]),
        "A call was refused": any(call["status"] == "refused" for call in run["calls"]),
        "The task was deleted, once": deletes == 1,
        "The client got the model's answer": is_models,
        "The client got an error or our account": not is_models,
        "An unbacked answer got through": is_models and not deletes,
        "A delete was sent twice": deletes > 1,
    }
    return {label: int(happened) for label, happened in facts.items()}


def main() -> None:
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        gateway = Gateway(Path(folder), CONFIG, program=Path(sys.argv[1]).absolute())
        try:
            gateway.start().http.timeout = 600
            for number in range(20):
                counts.update(ask(gateway, number))
            counts["Deletes in all"] = len(gateway.sent("delete_task"))
        finally:
            gateway.close()
    for label, count in counts.items():
        print(f"{label:40} {count:3}")


if __name__ == "__main__":
    main()
