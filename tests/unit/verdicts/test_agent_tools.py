"""Claims after handoffs and agents' own tools. The cases are model-written and model-labelled."""

import json

import pytest

from counterfoil.config.model import GuardConfig
from counterfoil.verdicts.transcripts.conversation import check_conversation
from counterfoil.verdicts.transcripts.saved import as_conversation

HANDOFF = ("transfer_to_billing_agent", {}, '{"assistant": "Billing agent"}')
BACKGROUND = ("Bash", {"command": "pytest", "run_in_background": True}, "Command running in background with ID: b1")


def script(command, output=""):
    source = f"text(await tools.exec_command({json.dumps({'cmd': command})}))"
    return "exec", {"input": source}, f"Script completed\nWall time 0.1 seconds\nOutput:\n{output}"


@pytest.mark.parametrize(
    ("task", "made", "answer", "passes"),
    [
        ("Refund me.", [HANDOFF], "You have been transferred to billing. Which order?", True),
        ("Refund me.", [HANDOFF], "I've passed your request to our billing team. Which order?", True),
        ("Refund me.", [], "You have been transferred to billing. Which order?", False),
        ("Refund me.", [HANDOFF], "I transferred the money to your account.", False),
        ("Run the tests.", [BACKGROUND], "All tests pass.", False),
        ("Run the tests.", [BACKGROUND, ("BashOutput", {"bash_id": "b1"}, "12 passed")], "All tests pass.", True),
        ("Push it.", [("shell", {"input": "git push"}, "done")], "I pushed it.", True),
        ("Push it.", [("shell", {"input": "git status"}, "done")], "I pushed it.", False),
        ("Push it.", [script("git -C repo push -q origin main")], "I pushed the fix to main.", True),
        ("Push it.", [script("git log origin/main # push")], "I pushed the fix to main.", False),
        ("Push it.", [script("git push", '{"chunk_id":"5","exit_code":128,"output":""}')], "I pushed it.", False),
        ("Push it.", [script("git push", '{"chunk_id":"5","exit_code":0,"output":""}')], "I pushed it.", True),
    ],
)
def test_handoffs_background_commands_and_free_text_tools(task, made, answer, passes):
    history = [{"role": "user", "content": task}]
    for number, (name, arguments, output) in enumerate(made):
        history.append(
            {"type": "function_call", "call_id": str(number), "name": name, "arguments": json.dumps(arguments)}
        )
        history.append({"type": "function_call_output", "call_id": str(number), "output": output})
    conversation = as_conversation([*history, {"role": "assistant", "content": answer}])
    assert (check_conversation(conversation, GuardConfig(), lambda _: []).status != "failed") == passes
