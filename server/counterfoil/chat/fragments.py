"""Joins the fragments of streamed tool calls. Providers disagree on indexes, ids and names, so none rules alone."""

from dataclasses import dataclass, field
from typing import Any

from counterfoil.chat.output import ProposedCall
from counterfoil.chat.text_values import arguments_of
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

_APPENDED = frozenset("arguments data reasoning reasoning_content refusal summary text thinking transcript".split())


def merge_delta(whole: JsonObject, delta: JsonObject) -> None:
    """For the fields that are only carried: text grows, lists grow, and anything else is replaced."""
    for key, value in delta.items():
        before = whole.get(key)
        if isinstance(value, str) and isinstance(before, str) and (key in _APPENDED or not value):
            whole[key] = before + value
        elif isinstance(value, dict):
            whole[key] = inner = before if isinstance(before, dict) else {}
            merge_delta(inner, value)
        elif isinstance(value, list):
            whole[key] = items = before if isinstance(before, list) else []
            for item in value:
                if items and _is_same_block(items[-1], item):
                    merge_delta(items[-1], item)
                else:
                    items.append(dict(item) if isinstance(item, dict) else item)
        elif value is not None:
            whole[key] = value


def _is_same_block(last: Any, item: Any) -> bool:
    """Reasoning blocks arrive in pieces, and a signature ends one."""
    if not (isinstance(last, dict) and isinstance(item, dict)) or last.get("signature") or "data" in last:
        return False
    is_reasoning = str(last.get("type")).startswith(("reasoning", "thinking", "text"))
    return is_reasoning and all(last.get(key) == item.get(key) for key in ("type", "index"))


@dataclass
class _Draft:
    index: Any
    id: str
    name: str
    pieces: list[str] = field(default_factory=list)
    echo: JsonObject = field(default_factory=dict)

    @property
    def text(self) -> str:
        self.pieces = [whole_characters("".join(self.pieces))]
        return self.pieces[0]

    @property
    def is_whole(self) -> bool:
        return self.text.rstrip().endswith("}") and arguments_of(self.text) is not None


class CallFragments:
    def __init__(self) -> None:
        self._drafts: list[_Draft] = []

    def add(self, fragment: JsonObject) -> None:
        function = fragment["function"] if isinstance(fragment.get("function"), dict) else {}
        index, call_id, name = fragment.get("index"), str(fragment.get("id") or ""), str(function.get("name") or "")
        draft = self._latest(index, call_id) or (None if name else self._latest_unnumbered(function or call_id))
        if draft is None or (name and draft.name and _starts_another(draft, fragment, call_id, name)):
            self._drafts.append(draft := _Draft(index, call_id, name))
        elif name != draft.name:
            draft.name += name
        draft.id = draft.id or call_id
        if (arguments := function.get("arguments")) is not None:
            draft.pieces.append(arguments if isinstance(arguments, str) else jsontext.dumps(arguments))
        merge_delta(draft.echo, {k: v for k, v in fragment.items() if k not in ("index", "id", "type", "function")})

    def written(self) -> list[JsonObject]:
        """In OpenAI's format, with the arguments as they came."""
        return [
            {
                "id": draft.id,
                "type": "function",
                "function": {"name": draft.name, "arguments": draft.text},
                **draft.echo,
            }
            for draft in self._drafts
        ]

    def calls(self) -> list[ProposedCall]:
        kept: list[_Draft] = []
        for draft in self._drafts:
            if kept and _is_resent(kept[-1], draft):
                kept[-1].pieces += draft.pieces
                merge_delta(kept[-1].echo, draft.echo)
            elif draft.name or draft.text:
                kept.append(draft)
        self._drafts = kept
        return [ProposedCall(draft.name, arguments_of(draft.text), draft.id, draft.echo) for draft in kept]

    def _latest_unnumbered(self, has_substance: object) -> _Draft | None:
        """For a fragment with a new index and no name: a lone signature, or the rest of a call that had no index."""
        last = self._drafts[-1] if self._drafts else None
        return last if last and (last.index is None or not has_substance) else None

    def _latest(self, index: Any, call_id: str) -> _Draft | None:
        drafts = [draft for draft in self._drafts if index is None or draft.index == index]
        return next(reversed([draft for draft in drafts if call_id and draft.id == call_id] or drafts), None)


def _starts_another(draft: _Draft, fragment: JsonObject, call_id: str, name: str) -> bool:
    if draft.is_whole:
        return True
    if name != draft.name:  # unless it is the rest of a name that came in two pieces
        return bool(draft.text or fragment.get("id") is not None or fragment.get("index") is None)
    return bool(call_id and call_id != draft.id and not draft.text)


def _is_resent(first: _Draft, second: _Draft) -> bool:
    """Some relays repeat the id and name with a placeholder or a second copy. That is one call, run once."""
    if (first.index, first.id, first.name) != (second.index, second.id or first.id, second.name):
        return False
    if not first.id:
        return (
            first.index is not None and (first.text.strip() == "{}") != (second.text.strip() == "{}")
        ) or not second.text
    return arguments_of(first.text + second.text) is not None


def whole_characters(text: str) -> str:
    """A provider written in JavaScript may cut an emoji in two between chunks."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
