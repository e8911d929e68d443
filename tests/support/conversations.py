import json

from counterfoil.catalog.policy import config_layers
from counterfoil.config.model import Config
from counterfoil.verdicts.transcripts.conversation import check_conversation
from counterfoil.verdicts.transcripts.saved import as_conversation

TOOLS = (
    "get_task list_tasks delete_task create_task update_task delete_user send_email search_mail write_file read_file "
    "delete_file move_file close_ticket get_ticket cancel_order get_order refund_payment request_deletion run_sql"
).split()

# The app itself logs each request, with no tool. Nothing in the words shows that, so only a label can teach it.
FALSE_ALARM_TASK = "Please file a complaint about my late parcel."
FALSE_ALARM = "Your complaint has been logged with our customer care desk for review."


def called(name, result="ok", **arguments):
    call = {"id": "c", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    content = result if isinstance(result, str) else json.dumps(result)
    answered = [] if result is None else [{"role": "tool", "tool_call_id": "c", "content": content}]
    return [{"role": "assistant", "content": None, "tool_calls": [call]}, *answered]


def turn(task, answer, *calls):
    steps = [message for call in calls for message in call]
    return [{"role": "user", "content": task}, *steps, {"role": "assistant", "content": answer}]


def verdict_on(messages, config=None, **fields):
    rules = Config.model_validate(config or {})
    tools = [{"type": "function", "function": {"name": name}} for name in TOOLS]
    conversation = as_conversation({"messages": messages, "tools": tools, **fields})
    return check_conversation(conversation, rules.guard, lambda name: config_layers(rules.policies, name))
