"""The word lists, with a config's additions, and what they say about a tool's name."""

import re
import tomllib
from collections.abc import Iterator
from functools import cache, cached_property
from importlib.resources import files
from itertools import pairwise
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from counterfoil.errors import suggest
from counterfoil.util.models import Input
from counterfoil.util.redaction import words

READ = "read"
"""The effect of an action that keeps a receipt, and only reads."""

WordList = Annotated[
    list[Annotated[str, Field(pattern=r"^\w[\w-]*$")]],
    BeforeValidator(lambda value: value.split() if isinstance(value, str) else value),
]

_CHANGES_A_LIST = frozenset({"add", "append", "complete", "remove"})
_TWO_WAY_VERBS = frozenset({"convert", "print", "report"})  # Compare convert_units with convert_lead.
_REMOVED_LISTS = frozenset(
    "completions composing consequences editing go_aheads inquiries past replies setbacks states".split()
)


class Words(Input):
    """See words.toml for what each list means."""

    effects: dict[str, WordList] = Field(default_factory=dict)
    irregular: dict[str, WordList] = Field(default_factory=dict)
    nouns: dict[str, WordList] = Field(default_factory=dict)
    lookups: WordList = Field(default_factory=list)
    lookup_nouns: WordList = Field(default_factory=list)
    nounlike: WordList = Field(default_factory=list)
    things: WordList = Field(default_factory=list)
    general: WordList = Field(default_factory=list)
    approvals: WordList = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _name_removed_lists(cls, data: Any) -> Any:
        removed = [f"'{key}'" for key in data if key in _REMOVED_LISTS] if isinstance(data, dict) else []
        if removed:
            raise ValueError(
                f"remove {', '.join(removed)}. A trained model now finds claims, and reads no such list. "
                "To correct a verdict, use `counterfoil runs label`."
            )
        return data


@cache
def _built_in() -> Words:
    return Words.model_validate(tomllib.loads((files("counterfoil.catalog") / "words.toml").read_text()))


def _stems(verb: str) -> Iterator[str]:
    """What an ending may be added to. Some are not words, and so never match."""
    yield from (verb, verb.removesuffix("e"), verb + verb[-1], re.sub("y$", "i", verb))


def _past_forms(verb: str) -> list[str]:
    return [f"{stem}ed" for stem in _stems(verb)]


def singular(word: str) -> str:
    return word.removesuffix("s")


class Vocabulary:
    def __init__(self, extra: Words | None = None) -> None:
        layers = [_built_in(), extra or Words()]

        def merged(name: str) -> frozenset[str]:
            return frozenset(word.lower() for layer in layers for word in getattr(layer, name))

        def pairs(name: str) -> list[tuple[str, str]]:
            tables: list[dict[str, Any]] = [getattr(layer, name) for layer in layers]
            return [(key.lower(), word.lower()) for table in tables for key, entry in table.items() for word in entry]

        self.lookups = merged("lookups")
        self.lookup_nouns = merged("lookup_nouns")
        self.nounlike = merged("nounlike")
        self.general = merged("general")
        self._things = merged("things")
        self._approvals = merged("approvals")

        self.effects: dict[str, tuple[str, ...]] = {}
        """For each verb that acts, what it may do."""
        for effect, verb in pairs("effects"):
            self.effects[verb] = (*self.effects.get(verb, ()), effect)
        self.added_effects = {verb.lower(): effect.lower() for effect, own in layers[1].effects.items() for verb in own}
        """The effect of each verb that the config adds."""
        verbs = sorted(self.effects)
        self.participles = {form: verb for verb in verbs for form in _past_forms(verb)}
        self.participles |= {form: verb for verb, form in pairs("irregular")}
        self._gerunds = {f"{stem}ing": verb for verb in verbs for stem in _stems(verb)}
        self.nouns = {noun: verb for verb, noun in pairs("nouns")}

    def why_no_effect(self, effect: str | None) -> str | None:
        """A policy's `effect` must be one that the lists know, or a verb in them."""
        names = sorted({name for effects in self.effects.values() for name in effects})
        if effect is None or effect in (READ, *names) or effect in self.effects:
            return None
        hint = suggest(effect, [*names, READ], or_list=True)
        return f"effect: '{effect}' is not known.{hint} [guard.words.effects] adds more."

    def verb_of(self, word: str) -> str | None:
        """The verb that acts behind any form of a word: deletes, deleting, deleted, deletion."""
        for form in (word, singular(word)):
            verb = form if form in self.effects else self.participles.get(form) or self._gerunds.get(form)
            if (verb := verb or self.nouns.get(form)) in self.effects:
                return verb
        return None

    def forms_of(self, verb: str) -> set[str]:
        """The forms in which a result would tell of the action: deleted, deletion, and `refund` itself as a noun."""
        return self._forms.get(verb, set()) | ({verb} & self.nounlike)

    @cached_property
    def _forms(self) -> dict[str, set[str]]:
        forms: dict[str, set[str]] = {}
        for form, verb in (self.participles | self.nouns).items():
            forms.setdefault(verb, set()).add(form)
        return forms

    def tool_verbs(self, name: str) -> list[str]:
        """The verbs in a tool's name: one, or one for each part of a name like get_or_create."""
        own_name = re.split(r"\.|__", name)[-1]  # Before it stands a service's name, which may be a verb: mail.star.
        return self._verbs_in(own_name) or self._verbs_in(name)

    def _verbs_in(self, name: str) -> list[str]:
        found: list[str] = []
        for part in re.split(r" (?:and|or|then) ", " ".join(words(name))):
            verbs = [word for word in part.split() if word in self.effects or word in self.lookups]
            first, second, *_ = (*verbs, "", "")
            # file_read and list_delete, but not set_query or list_open_tickets.
            acts_last = second in self.effects and part.endswith(second) and first != "request"
            if first == "list" and second in _CHANGES_A_LIST and "item" in part:  # todo_list_add_item
                acts_last = True
            is_prefix = first in self._things or first == "make" or (first in self.nounlike and acts_last)
            found += (
                [second]
                if is_prefix and second and (second not in self.nounlike or second == "list" or first == "make")
                else verbs[:1]
            )
        return found

    def tool_effects(self, name: str, declared: str | None = None) -> tuple[str, ...]:
        """Empty where the name does not say."""
        if declared:
            is_name = any(declared in effects for effects in self.effects.values())
            return (declared,) if is_name else self.effects.get(declared, (declared,))
        verbs = self.tool_verbs(name)
        if self._approvals.intersection(words(name)[1:]) and {"send", "submit", "ask"}.intersection(words(name)):
            return ("request",)
        return tuple(effect for verb in verbs for effect in self.effects.get(verb, ()))

    def is_look_up(self, name: str, description: str) -> bool:
        """Whether a client's own tool reads as one. In doubt, it is an action."""
        said = words(description[:300].partition(". ")[0])
        opening = [word for word in said[:2] if word not in ("to", "this", "tool")][:1]
        joined = [word for before, word in pairwise(said) if before in ("and", "or", "then")]
        described_actions = {singular(word) for word in opening + joined} & self.effects.keys()
        if described_actions - self.nounlike:
            return False
        takes_object = len(said) > 1 and said[1] in ("a", "an", "the")
        acting_verbs = (self.effects.keys() | {"call", "hail", "rent"}) - {"return"}
        if takes_object and said[0] in acting_verbs:  # As for GetRide, whose description is "Book a cab".
            return False
        forms = {form for word in opening for form in (word, singular(word), word.removesuffix("es"))}
        described_so = bool(forms & (self.lookups | {"return"}))
        verbs = self.tool_verbs(name)
        if verbs == ["return"] and takes_object and "to" in words(name):  # "Returns a vacuum to base".
            return False
        if verbs == ["pull"] and {"git", "docker", "image", "repo", "branch"}.intersection(words(name)):
            return False
        if verbs == ["check"] and {"in", "out"}.intersection(words(name)):
            return False
        if verbs and self._things.issuperset(verbs) and words(name)[-1] in ("details", "history", "info", "status"):
            return not described_actions  # order_status
        if len(verbs) == 1 and verbs[0] in _TWO_WAY_VERBS and words(name)[-1] != verbs[0]:
            return described_so and not forms & _TWO_WAY_VERBS
        if verbs and not (described_so and self.nounlike.issuperset(verbs)):  # git_log needs its description
            return self.lookups.issuperset(verbs)
        return described_so or (not described_actions and not self.lookup_nouns.isdisjoint(words(name)))


@cache
def built_in_vocabulary() -> Vocabulary:
    return Vocabulary()
