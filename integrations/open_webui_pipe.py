"""
title: Counterfoil
description: Chats through a Counterfoil gateway, which withholds an answer that no tool call backs.
version: 0.2.0
"""

import html
import inspect
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

try:
    import httpx2 as httpx
except ImportError:  # an older Open WebUI
    import httpx

Json = dict[str, Any]
Emit = Callable[[Json], Awaitable[Any]]

LONGEST_SHOWN = 4000
NOT_PASSED_ON = ("tools", "tool_choice", "metadata", "user", "stream_options", "counterfoil")
BLOCK_TAG = re.compile(r"<(?=/?details)", re.IGNORECASE)
START_OF_A_TAG = re.compile(r"</?[a-z]{0,6}\Z", re.IGNORECASE)
# What Open WebUI shows a cross or a denial for. Its "pending" would show approval buttons of its own.
SHOWN_STATUS = {"succeeded": None, "awaiting_approval": None, "denied": "rejected"}


class GatewayError(Exception):
    pass


class Pipe:
    class Valves(BaseModel):
        URL: str = Field("http://127.0.0.1:8750", description="Where Counterfoil is.")
        TOKEN: str = Field(
            "",
            description='Make one with: counterfoil token create --scope "chat mcp"',
            json_schema_extra={"input": {"type": "password"}},
        )
        MODELS: str = Field("", description="Comma-separated. Empty: all that the gateway lists.")
        GATEWAY_TOOLS: str = Field("", description="Comma-separated globs. Empty: the gateway's [model] tools.")
        MAX_ROUNDS: int = Field(20, ge=1, description="How often one answer may call Open WebUI's own tools.")

    def __init__(self) -> None:
        self.valves = self.Valves()

    async def pipes(self) -> list[Json]:
        try:
            names = listed(self.valves.MODELS) or await Gateway(self.valves).models()
        except GatewayError as error:
            return [{"id": "unavailable", "name": f"Counterfoil: {error}"}]
        return [{"id": name, "name": f"{name} (Counterfoil)"} for name in names]

    async def pipe(
        self,
        body: Json,
        __user__: Json | None = None,
        __metadata__: Json | None = None,
        __tools__: dict[str, Json] | None = None,
        __task__: str | None = None,
        __event_emitter__: Emit | None = None,
        __event_call__: Emit | None = None,
    ) -> AsyncIterator[Json] | Json | str:
        request = {name: value for name, value in body.items() if name not in NOT_PASSED_ON}
        request |= {"model": body["model"].split(".", 1)[-1], "stream": True, "stream_options": {"include_usage": True}}
        if user := (__user__ or {}).get("id"):
            request["user"] = str(user)
        tools = OwnTools({} if __task__ else __tools__ or {}, __metadata__ or {}, __event_call__)
        if tools.specs:
            request["tools"] = tools.specs
        # A title or a list of tags is no answer, so it gets no tools and passes through.
        globs = [] if __task__ else listed(self.valves.GATEWAY_TOOLS) or None
        request["counterfoil"] = {"tools": globs, "show_calls": True}

        chunks = Answer(self.valves, tools, None if __task__ else __event_emitter__).chunks(request)
        if body.get("stream"):
            return chunks
        whole = [chunk async for chunk in chunks]
        texts = (choice["delta"].get("content", "") for chunk in whole for choice in chunk.get("choices", ()))
        return next((chunk for chunk in whole if "error" in chunk), None) or "".join(texts)


class Gateway:
    def __init__(self, valves: Pipe.Valves) -> None:
        self._url = valves.URL.strip().rstrip("/").removesuffix("/v1") + "/v1"
        self._token = valves.TOKEN.strip()

    async def models(self) -> list[str]:
        [reply] = [event async for event in self._events("GET", "models", None, 10)]
        return [model["id"] for model in reply["data"]]

    def complete(self, request: Json) -> AsyncIterator[Json]:
        return self._events("POST", "chat/completions", request, 600)

    async def _events(self, method: str, path: str, body: Json | None, patience: float) -> AsyncIterator[Json]:
        """Never sends twice."""
        if not re.fullmatch(r"[!-~]+", self._token):
            raise GatewayError("set the TOKEN valve.")
        try:
            async with (
                httpx.AsyncClient(headers={"Authorization": f"Bearer {self._token}"}, timeout=patience) as http,
                http.stream(method, f"{self._url}/{path}", json=body) as response,
            ):
                if "text/event-stream" not in response.headers.get("content-type", ""):
                    yield without_error(json.loads(await response.aread()), response.is_success)
                    return
                async for line in response.aiter_lines():
                    if line == "data: [DONE]":
                        return
                    if line.startswith("data:"):
                        yield without_error(json.loads(line[5:]), True)
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise GatewayError(f"no whole reply came ({type(error).__name__}). Check the URL valve.") from None
        raise GatewayError("its reply was cut off.")


class OwnTools:
    """Open WebUI's tools. The gateway checks each call and judges each result; they run here."""

    def __init__(self, tools: dict[str, Json], metadata: Json, ask_browser: Emit | None) -> None:
        self._metadata, self._ask_browser = metadata, ask_browser
        self._settings = metadata.get("params") or {}
        already_run = self._settings.get("function_calling") == "legacy"
        self._tools = {
            name: tool
            for name, tool in tools.items()
            if not already_run and (tool.get("callable") or (tool.get("direct") and ask_browser))
        }
        self.specs = [
            {"type": "function", "function": {**tool.get("spec", {}), "name": name}}
            for name, tool in self._tools.items()
        ]

    async def run(self, call_id: str, name: str, arguments: Json) -> tuple[str, str]:
        """Its status and its result."""
        tool = self._tools[name]
        if tool.get("type") != "mcp":  # any other would let the model pass __user__
            declared = (tool.get("spec", {}).get("parameters") or {}).get("properties") or {}
            arguments = {key: value for key, value in arguments.items() if key in declared}
        try:
            if not await self._is_approved({"id": call_id, "name": name, "arguments": arguments}):
                return "denied", "[counterfoil: approval_denied] The user did not approve this call. Nothing was sent."
            result = await self._call(tool, call_id, name, arguments)
        except Exception as error:
            return "failed", f"Error: {error or type(error).__name__}"
        if isinstance(result, tuple) or (tool.get("direct") and isinstance(result, list) and len(result) == 2):
            result = result[0]  # beside it are the response's headers
        if isinstance(getattr(result, "body", None), bytes):
            result = result.body.decode(errors="replace")
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        return "failed" if looks_failed(text) else "succeeded", text

    async def _is_approved(self, call: Json) -> bool:
        if self._settings.get("tool_approval_mode") != "ask":
            return True
        asked = {"title": f"Run {call['name']}?", "message": as_code(call["arguments"]), "tool_call": call}
        # A browser that has gone answers with an error, which is no approval.
        return bool(self._ask_browser) and await self._ask_browser({"type": "confirmation", "data": asked}) is True

    async def _call(self, tool: Json, call_id: str, name: str, arguments: Json) -> Any:
        if function := tool.get("callable"):
            result = function(**arguments)
            return await result if inspect.isawaitable(result) else result
        where = {"server": tool.get("server", {}), "session_id": self._metadata.get("session_id")}
        return await self._ask_browser(
            {"type": "execute:tool", "data": {"id": call_id, "name": name, "params": arguments, **where}}
        )


@dataclass
class Answer:
    valves: Pipe.Valves
    tools: OwnTools
    emit: Emit | None

    async def chunks(self, request: Json) -> AsyncIterator[Json]:
        """Calls go out as blocks and never as `tool_calls`, which Open WebUI would run a second time."""
        messages, sent, status = list(request["messages"]), [], "Stopped"
        try:
            for _ in range(self.valves.MAX_ROUNDS + 1):
                await self._status("Waiting for a checked answer")
                message: Json = {"role": "assistant", "content": "", "tool_calls": []}
                about: Json = {}
                async with aclosing(self._round(request | {"messages": messages}, message, about, sent)) as chunks:
                    async for chunk in chunks:
                        yield chunk
                if not message["tool_calls"]:
                    status = summary(about.get("verdict"))
                    return
                messages.append(message)
                for call in message["tool_calls"]:
                    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
                    await self._status(f"Running {name}")
                    sent.append(name)
                    outcome, result = await self.tools.run(call["id"], name, arguments)
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
                    yield delta(content=block(call["id"], name, arguments, outcome, result))
            raise GatewayError(f"there was no answer after {self.valves.MAX_ROUNDS} rounds of calls.")
        except Exception as error:  # Open WebUI does not report one that a generator raises
            warning = f" These were already called: {', '.join(sent)}. Check before you try again." if sent else ""
            yield {"error": {"detail": f"Counterfoil: {error}{warning}"}}
        finally:
            await self._status(status, done=True)

    async def _round(self, request: Json, message: Json, about: Json, sent: list[str]) -> AsyncIterator[Json]:
        held = ""
        async with aclosing(Gateway(self.valves).complete(request)) as events:
            async for event in events:
                about.update(event.get("counterfoil") or {})
                if call := about.pop("call", None):
                    sent += [call["tool"]] * bool(call["receipt"])
                    await self._status(f"{call['tool']}: {call['status'].replace('_', ' ')}")
                    receipt = receipt_text(call)
                    yield delta(
                        content=block(
                            call["id"], call["tool"], call["arguments"], call["status"], call["result"], receipt
                        )
                    )
                if event.get("usage"):
                    yield delta() | {"usage": event["usage"]}
                for said in (choice.get("delta") or {} for choice in event.get("choices") or ()):
                    message["tool_calls"] += [
                        {k: v for k, v in c.items() if k != "index"} for c in said.get("tool_calls") or ()
                    ]
                    if thought := said.get("reasoning_content") or said.get("reasoning"):
                        yield delta(reasoning_content=thought)
                    message["content"] += (text := said.get("content") or "")
                    # A model that writes a block of its own could forge a receipt.
                    text = BLOCK_TAG.sub("&lt;", held + text)
                    ready = match.start() if (match := START_OF_A_TAG.search(text)) else len(text)
                    text, held = text[:ready], text[ready:]
                    if text:
                        yield delta(content=text)
        if held:
            yield delta(content=held)

    async def _status(self, description: str, *, done: bool = False) -> None:
        if self.emit:
            await self.emit({"type": "status", "data": {"description": description, "done": done}})


def block(call_id: str, name: str, arguments: Any, status: str, result: str, receipt: str = "") -> str:
    attributes = {"type": "tool_calls", "done": "true", "id": call_id, "name": name, "arguments": json.dumps(arguments)}
    if status in ("awaiting_approval", "unknown"):  # neither a tick nor a cross says so
        attributes["name"] += " (not done: waiting for approval)" if status != "unknown" else " (outcome unknown)"
    attributes["status"] = SHOWN_STATUS.get(status, "failed")
    tag = " ".join(f'{key}="{html.escape(value)}"' for key, value in attributes.items() if value)
    body = html.escape(json.dumps(result[:LONGEST_SHOWN] + receipt, ensure_ascii=False))
    label = status.replace("_", " ")
    return f"\n\n<details {' '.join(tag.splitlines())}>\n<summary>{label}</summary>\n{body}\n</details>\n\n"


def receipt_text(call: Json) -> str:
    """Only the caller gets a salted receipt's salt, and its digests cannot be checked without it."""
    if not call["receipt"]:
        return ""
    salt = f"\n\nSalt: {call['salt']}" if call.get("salt") else ""
    return f"{salt}\n\nReceipt {call['id']}: {call['receipt']}"


def looks_failed(text: str) -> bool:
    """Only for the mark on a block. The verdict rests on the gateway's own reading of the result."""
    try:
        result = json.loads(text)
    except ValueError:
        result = None
    if isinstance(result, dict):
        return bool(result.get("error")) or result.get("ok") is False or result.get("success") is False
    return text.lstrip().lower().startswith("error")


def summary(verdict: Json | None) -> str:
    if not verdict:
        return "Not checked: there were no tools"
    if verdict["status"] == "no_action":
        return "Checked. No action was carried out."
    return f"{verdict['status'].replace('_', ' ').capitalize()}. {verdict['message']}"


def without_error(reply: Any, is_success: bool) -> Json:
    if is_success and isinstance(reply, dict) and not reply.get("error"):
        return reply
    error = reply.get("error") if isinstance(reply, dict) else None
    raise GatewayError(error["message"] if isinstance(error, dict) else "that is not its reply. Check the URL valve.")


def delta(**fields: str) -> Json:
    """Always a chunk: Open WebUI takes a bare string that starts with "data:" for an event."""
    return {"choices": [{"index": 0, "delta": fields}]}


def as_code(value: Any) -> str:
    return "`" + json.dumps(value).replace("`", "\\u0060") + "`"


def listed(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
