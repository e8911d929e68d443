"""Masks the secrets in a call's arguments and result, and cuts long ones short, for its trace."""

import json
from collections.abc import Iterable
from typing import Any

from counterfoil.catalog.tool import Tool, redaction_of
from counterfoil.telemetry import logs
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import MASK, Redaction, is_id_field, mask_echoes, secret_texts


class Masker:
    """Remembers the secrets that it finds in one call's arguments, since the source may echo them."""

    def __init__(self, tool: Tool | None, max_body: int) -> None:
        self._caller = tool.caller_redaction if tool else Redaction()
        self._source = tool.source_redaction if tool else Redaction()
        self._tool = tool
        self._max_body = max_body
        self._secrets: set[str] = set()
        self.has_masked = False
        """Whether the caller's arguments or the result had a masked value. The policy's fixed ones do not count."""

    @property
    def secrets(self) -> set[str]:
        """The secrets in the caller's arguments and in the result, without the policy's fixed values."""
        return self._secrets - secret_texts(self._fixed_values)

    @property
    def _fixed_values(self) -> list[Any]:
        return list(jsontext.leaves(self._tool.policy.fixed)) if self._tool else []

    def for_tool(self, tool: Tool | None) -> "Masker":
        """For a look-up made on this call's behalf, which may be handed its secrets."""
        masker = Masker(tool, self._max_body)
        masker._secrets = set(self._secrets)
        return masker

    def learn(self, tool: Tool | None, sent: JsonObject) -> None:
        """Takes note of the secrets in another call's arguments."""
        redaction = tool.caller_redaction if tool else Redaction()
        redaction.mask(sent, self._secrets)

    def hide_fixed_values(self) -> None:
        """For text from a call whose arguments this masker has not seen."""
        self._secrets.update(secret_texts(self._fixed_values))

    def hide(self, secrets: Iterable[str]) -> None:
        self._secrets.update(secrets)

    def arguments(self, sent: JsonObject, dispatched: JsonObject | None, *, capped: bool = True) -> JsonObject:
        """The trace's columns for the arguments as the caller `sent` them, and as they were `dispatched`."""
        masked = self._caller.mask(sent, self._secrets)
        if masked is not sent and masked != sent:
            self.has_masked = True
        if self._secrets:
            logs.hide_for_now(self._secrets)
        body = {"arguments": self._stored(masked, capped), "source_arguments": None}
        if dispatched is masked and self._source == self._caller:  # Nothing was renamed, added or masked.
            body["source_arguments"] = body["arguments"]
        elif dispatched is not None:
            body["source_arguments"] = self._stored(self._source.mask(dispatched, self._secrets), capped)
            logs.hide_for_now(secret for secret in self._secrets if len(secret) >= 8)
        return body

    def sent(self, arguments: JsonObject) -> Any:
        """A caller's arguments, masked, as data."""
        return json.loads(self.arguments(arguments, None)["arguments"])

    def result(self, result: JsonObject | None) -> str | None:
        """The trace's column for the result. `content` goes first, so that it survives being cut short."""
        if result is None:
            return None
        if not (self._secrets or self._source.may_hide(result)):
            return self._capped({"content": result["content"]} | result)
        if not self.has_masked and self._tool and self._tool.policy.require_receipt:  # Only receipts need it.
            self.has_masked = self._hides_more_than_fixed(self._tool, result)
        # Paths count from the top of the data, whether it comes as structured content or as JSON in a text block.
        masked = {key: self._source.mask(value, self._secrets) for key, value in result.items() if key != "content"}
        content = [
            {key: self._source.mask(value, self._secrets) for key, value in block.items()}
            for block in result["content"]
        ]
        return self._capped(mask_echoes({"content": content} | masked, self._secrets, spare=lambda key: key == "type"))

    def _hides_more_than_fixed(self, tool: Tool, result: JsonObject) -> bool:
        redaction = redaction_of(tool.applied)
        parts = [result.get("structuredContent"), *(value for block in result["content"] for value in block.values())]
        fixed_values = self._fixed_values
        hidden = [value for part in parts for value in redaction.hidden_in(part)]
        return any(leaf not in fixed_values for leaf in jsontext.leaves(hidden))

    def data(self, value: Any) -> Any:
        return json.loads(self._capped(mask_echoes(self._source.mask(value, self._secrets), self._secrets)))

    def text(self, text: str | None) -> str | None:
        if not text:
            return text
        masked = mask_echoes(text, self._secrets | logs.lasting_secrets())
        return column_text(logs.without_our_tokens(masked))

    def prose(self, text: str | None) -> str | None:
        """As `text`, and cut to the length of a body."""
        masked = self.text(text)
        return masked and masked[: self._max_body]

    def _stored(self, masked: Any, capped: bool) -> str:
        # A caller must not be able to blank the id that it acted on by also sending it as a password.
        return self._capped(mask_echoes(masked, self._secrets, spare=is_id_field), capped)

    def _capped(self, value: Any, capped: bool = True) -> str:
        text = logs.without_our_tokens(jsontext.encode(mask_echoes(value, logs.lasting_secrets())).decode())
        data = text.encode()
        if len(data) <= self._max_body or not capped:
            return text
        # Only half is kept, since quoting it as a JSON string can double its length.
        start = data[: (self._max_body - 64) // 2].decode(errors="ignore")
        return jsontext.dumps({"truncated": True, "bytes": len(data), "start": start})


def is_altered(stored: str | None) -> bool:
    """Whether a stored body may differ from the real one."""
    return stored is not None and (MASK in stored or stored.startswith('{"truncated"'))


def column_text(text: str) -> str:
    """Text that any database stores; PostgreSQL takes no NUL."""
    return jsontext.scrub_text(text).replace("\0", "\ufffd")
