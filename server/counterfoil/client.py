"""A small client for scripts that wrap an agent in a run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

import httpx2

from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.contracts import Mode
from counterfoil.verdicts.judge import Verdict

_PROTOCOL = "2026-07-28"


class GatewayError(Problem):
    """The gateway could not be reached, or turned the request down."""


class VerdictError(Exception):
    """A run ended as anything but `verified` or `no_action`."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict)
        self.verdict = verdict

    def __str__(self) -> str:
        return self.verdict.message

    @property
    def retry_safe(self) -> bool:
        return self.verdict.retry_safe


class OutcomeUnknown(VerdictError):
    """An action may or may not have taken effect."""


class ApprovalPending(VerdictError):
    """An action is waiting for approval. The run stays open."""


class CallInProgress(VerdictError):
    """An action is still running. The run stays open."""


class UngroundedArgument(VerdictError):
    """An action used a value that nobody gave it."""


class UnexpectedCall(VerdictError):
    """An action ran outside the contract."""


class WrongArguments(VerdictError):
    """The expected tool was called only with other arguments."""


class CallFailed(VerdictError):
    """The expected call failed or was refused."""


class MissingReceipt(VerdictError):
    """The expected call was never made."""


class UnbackedClaim(VerdictError):
    """The answer says that something was done, and no successful call backs it."""


class Stalled(VerdictError):
    """The answer promises an action, or writes a call out as text, and no such call was made."""


class PartlyDone(VerdictError):
    """One action succeeded, and another did not."""


_ERRORS: dict[str | None, type[VerdictError]] = {
    "outcome_unknown": OutcomeUnknown,
    "approval_pending": ApprovalPending,
    "call_in_progress": CallInProgress,
    "ungrounded_argument": UngroundedArgument,
    "unexpected_call": UnexpectedCall,
    "wrong_arguments": WrongArguments,
    "call_failed": CallFailed,
    "missing_receipt": MissingReceipt,
    "unbacked_claim": UnbackedClaim,
    "stalled": Stalled,
}


def _raise_unless_passed(verdict: Verdict) -> Verdict:
    if verdict.status in ("verified", "no_action"):
        return verdict
    if verdict.status == "partial":
        raise PartlyDone(verdict)
    error_class = _ERRORS.get(verdict.code, VerdictError)
    raise error_class(verdict)


def _read_reply(response: httpx2.Response) -> JsonObject:
    """A slow call is answered as a stream of events, of which the last is the reply."""
    text = response.text
    if response.headers.get("content-type", "").startswith("text/event-stream"):
        for event in httpx2.EventSource(response, max_event_size=None):
            text = event.data or text
    reply: JsonObject = json.loads(text)
    return reply


class Client:
    """`url` is the gateway's, with or without /mcp. The token needs the `mcp` scope. No request is ever resent."""

    def __init__(self, url: str, token: str, *, timeout: float = 300) -> None:
        self.url = url.rstrip("/").removesuffix("/mcp")
        self._authorization = {"Authorization": f"Bearer {token.strip()}"}
        self._http = httpx2.Client(base_url=self.url, headers=self._authorization, timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def run(
        self,
        *,
        expect: Sequence[Mapping[str, Any]] | None = None,
        allow: Sequence[str] = (),
        task: str | None = None,
        known: Sequence[Any] = (),
        capture: bool = False,
        mode: Mode | None = None,
        subject: str = "",
    ) -> Iterator["Run"]:
        """Opens a run. Leaving the block finishes it, if you have not, and raises a VerdictError unless it passed."""
        terms = {"expect": expect, "allow": allow, "task": task, "known": known, "capture": capture, "mode": mode}
        opened = self._post("/v1/runs", terms | {"subject": subject})
        run = Run(self, opened["id"], subject)
        try:
            yield run
        except BaseException:
            with suppress(VerdictError, GatewayError):  # Close the run, but let the first error be seen.
                if not run.verdict:
                    run.finish()
            raise
        if not run.verdict:
            run.finish()

    def check(self, messages: Sequence[Mapping[str, Any]], **fields: Any) -> Verdict:
        """Judges a conversation in OpenAI's format, with optional `tools`, `expect`, `known` and `mode`."""
        reply = self._post("/v1/check", {"messages": messages, **fields})
        return _raise_unless_passed(Verdict.model_validate(reply))

    def _post(self, path: str, body: JsonObject, headers: Mapping[str, str] | None = None) -> JsonObject:
        headers = {"Content-Type": "application/json", **(headers or {})}
        try:
            response = self._http.post(path, content=json.dumps(body), headers=headers)
            reply = _read_reply(response)
        except (httpx2.HTTPError, ValueError) as error:
            raise GatewayError("unreachable", f"{self.url} gave no usable answer ({type(error).__name__}).") from error
        if "error" in reply:
            raise GatewayError("invalid_call", reply["error"]["message"])
        if not response.is_success:
            raise GatewayError(reply.get("code", "unreachable"), reply.get("detail", f"HTTP {response.status_code}"))
        return reply


class Run:
    def __init__(self, client: Client, run_id: str, subject: str) -> None:
        self._client = client
        self.id = run_id
        self.meta = {"counterfoil/run": run_id}
        """For the `_meta` of each MCP call, where headers cannot be set."""
        if subject:
            self.meta["counterfoil/subject"] = subject
        self.headers = {**client._authorization, "Counterfoil-Run": run_id}
        """For the agent's MCP client."""
        # HTTP clients refuse a header that is not visible ASCII. It can be left out, since the run has the subject.
        if subject and all("!" <= character <= "~" for character in subject):
            self.headers["Counterfoil-Subject"] = subject
        self.answer = ""
        """What the agent said. Set it, or pass it to `finish`."""
        self.verdict: Verdict | None = None

    def call(self, tool: str, arguments: Mapping[str, Any] | None = None, *, key: str | None = None) -> JsonObject:
        """Calls a tool in this run, and returns the MCP result. `key` is an idempotency key."""
        meta = {
            **self.meta,
            "io.modelcontextprotocol/protocolVersion": _PROTOCOL,
            "io.modelcontextprotocol/clientCapabilities": {},
        }
        if key is not None:
            meta["counterfoil/idempotency-key"] = key
        params = {"name": tool, "arguments": dict(arguments or {}), "_meta": meta}
        headers = {
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": _PROTOCOL,
            "Mcp-Method": "tools/call",
            "Mcp-Name": tool,
        }
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        result: JsonObject = self._client._post("/mcp", request, headers)["result"]
        return result

    def finish(self, answer: str | None = None) -> Verdict:
        """Returns a verdict of `verified` or `no_action`, and raises a VerdictError for any other."""
        if answer is not None:
            self.answer = answer
        reply = self._client._post(f"/v1/runs/{self.id}/finish", {"answer": self.answer})
        self.verdict = Verdict.model_validate(reply)
        return _raise_unless_passed(self.verdict)
