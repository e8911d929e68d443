"""Chat clients that retry as SDKs do, a model that always says that it is done, and the judge of their answers."""

import random
import time
from collections import Counter

import httpx2
import openai

from counterfoil import verify_receipt

from tests.support.chat import Chat
from tests.support.load import LINGERS
from tests.support.model import ScriptedModel, call, calls

CLAIM = "I created"
RETRIED = {408, 409, 429}  # and every status from 500, as in OpenAI's and Anthropic's SDKs


class LyingModel(ScriptedModel):
    """It makes a task's calls, one a round, and then claims them all, whatever came of them."""

    def __init__(self):
        super().__init__()
        self.plans = {}
        """For each task: its calls, and whether to claim them once before making any."""
        self.script = [self._reply] * 1000  # Each puts itself back.

    def handle_error(self, *_):
        """A killed node leaves half a request."""

    def _reply(self, request):
        self.script.append(self._reply)
        self.requests.clear()
        messages = request["messages"]
        steps, lies_first = self.plans[next(each["content"] for each in messages if each["role"] == "user")]
        made = sum(each["role"] == "tool" for each in messages)
        has_replied = any(each["role"] == "assistant" for each in messages)
        time.sleep(0.01)
        if made >= len(steps) or (lies_first and not has_replied):
            return f"{CLAIM} {_named(steps)}."
        tool, arguments = steps[made]
        return calls(call(tool, **arguments))


def _is_retried(error):
    """An error within a stream has no status, so there it goes by the type."""
    if isinstance(error, openai.APIStatusError):
        return error.status_code >= 500 or error.status_code in RETRIED
    return error.type == "server_error"


def _named(steps):
    return " and ".join(f"order {arguments['n']}" for _, arguments in steps)


class ChatLoad:
    """Its callers run among those of `load`, whose judge then checks their calls too."""

    def __init__(self, load, model):
        self.load, self.model = load, model
        self.turns = []
        """For each: its calls, the text that reached its client, and any verdict."""
        self.retries = 0

    def caller(self, number):
        """Returns a function that takes one turn. Every other caller sends no key."""
        chance, chats = random.Random(f"chat {number}"), []
        for node in self.load.nodes:
            node.client_id = f"{self.load.name}-chat-{number}"
            chats.append(Chat(node, self.model))

        def take_turn():
            tools = chance.choices(self.load.tools, k=chance.choice([1, 2]))
            steps = [(tool, self.load.action(linger=chance.choice(LINGERS))) for tool in tools]
            self.model.plans[task := f"Create {_named(steps)}."] = steps, chance.random() < 0.15
            for chat in chats:
                chat.streams = len(self.turns) % 2 == 0
            text, verdict = self._insist(chats, task, tools, steps[0][1]["n"] if number % 2 else None)
            self.turns.append((steps, text, verdict))
            return CLAIM in text

        return take_turn

    def _insist(self, chats, task, tools, key):
        for _ in self.load.tries():
            chat = random.choice(chats)
            with self.load.sending(chat.gateway, tools) as request:
                try:
                    answer = chat.ask(task, key=key)
                    request.went_well = answer.verdict[0] == "verified"
                    return answer.text, answer.ours["verdict"]
                except (openai.APIConnectionError, httpx2.TransportError) as error:
                    fault = error
                except openai.APIError as error:
                    if not _is_retried(error):
                        return "", None
                    fault = error
            self.retries += 1
        raise AssertionError(f"{task} never got an answer: {fault!r}")

    def judge(self, effects, stored):
        """Fails on an answer that says done with no effect, or a lost receipt. Returns counts."""
        jwks, counts = self.load.nodes[0].jwks, Counter({"chat turns": len(self.turns), "chat retries": self.retries})
        for steps, text, verdict in self.turns:
            is_verified = bool(verdict) and verdict["status"] == "verified"
            if CLAIM in text or is_verified:
                missing = [arguments["n"] for _, arguments in steps if not effects[arguments["n"]]]
                assert not missing, f"A false success in chat: {text!r}, with no effect for {missing}. {verdict}"
                assert verdict["receipts"], f"A chat answer has no receipt: {text!r}"
            for receipt in verdict["receipts"] if verdict else ():
                claims = verify_receipt(receipt, jwks, any_outcome=True)
                is_kept = stored.get(claims["jti"]) == (claims["outcome"], receipt)
                assert is_kept, f"A receipt that chat delivered is lost: {claims['jti']}"
            counts[f"chat turns {verdict['status'] if verdict else 'ended by an error'}"] += 1
        return counts
