"""A request with no tools and no contract has nothing to guard, and passes through."""

from collections import defaultdict
from contextlib import aclosing

from counterfoil.chat import prompt
from counterfoil.chat.assembly import Assembler, choices_in, incomplete
from counterfoil.chat.backend import Backend
from counterfoil.chat.replies import Send
from counterfoil.chat.request import ChatRequest
from counterfoil.config.model import ModelConfig
from counterfoil.util.jsontext import JsonObject


async def relay(backend: Backend, config: ModelConfig, request: ChatRequest, send: Send) -> JsonObject | None:
    messages = prompt.with_cache_mark(request.messages) if config.prompt_cache else request.messages
    body = request.for_model(messages, config.name)
    if request.tools:  # those that the provider runs itself
        body |= {name: request.body[name] for name in ("tools", "tool_choice") if name in request.body}
    about: JsonObject = {}
    assemblers: defaultdict[int, Assembler] = defaultdict(Assembler)
    # An error can follow a finish reason, and a client that has seen one takes the answer for whole.
    held: list[JsonObject] = []
    async with aclosing(backend.stream(body)) as chunks:
        async for chunk in chunks:
            chunk.pop("counterfoil", None)  # no provider speaks for us
            choices = choices_in(chunk)
            about |= {key: value for key, value in chunk.items() if value not in (None, "")}
            for choice in choices:
                assemblers[index if isinstance(index := choice.get("index"), int) else 0].add(choice)
            if request.streams and assemblers and all(each.finish_reason for each in assemblers.values()):
                held.append(chunk)
            elif request.streams:
                for ready in (*held, chunk):
                    send(ready)
                held.clear()
    if not assemblers or not all(each.finish_reason for each in assemblers.values()):
        raise incomplete()
    for chunk in held:
        send(chunk)
    whole = [assemblers[index].choice(index) for index in sorted(assemblers)]
    return None if request.streams else about | {"object": "chat.completion", "choices": whole}
