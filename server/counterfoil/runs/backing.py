"""Matches what an answer claims with what was called."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from counterfoil.calls.states import Status
from counterfoil.redaction import words
from counterfoil.runs.claims import Claim, Force
from counterfoil.runs.facts import Fact, shape
from counterfoil.runs.tasks import Task
from counterfoil.runs.vocabulary import Vocabulary, singular

_UNSAID = frozenset({"create", "update", "send"})  # what a tool of unknown effect may back: never a deletion
_DEED_FIELDS = frozenset("action command method mode op operation query sql state statement status".split())


@dataclass(frozen=True)
class _Deed:
    """What a call can back."""

    fact: Fact
    effects: frozenset[str]
    verbs: frozenset[str]
    nouns: frozenset[str]

    def is_like(self, claim: Claim) -> bool:
        return claim.verb in self.verbs or not claim.effects or bool(self.effects & claim.effects)

    def touches(self, record: str) -> bool:
        fact, record = self.fact, record.casefold()
        if record in fact.named or record.rpartition("-")[2] in fact.targets:  # T-7 for the id 7
            return True
        if record.isdigit() and any(target.rpartition("-")[2] == record for target in fact.targets):
            return True
        if shape(record) in fact.named_shapes and "create" not in self.effects:
            return False  # it named another record of this kind, whatever else its result lists
        return record in fact.mentioned or not (fact.targets or shape(record) in fact.mentioned_shapes)

    def knows_kind_of(self, record: str) -> bool:
        return shape(record.casefold()) in self.fact.named_shapes - {"number"}


@dataclass(frozen=True)
class Evidence:
    vocabulary: Vocabulary
    task: Task
    calls: Sequence[Fact]
    earlier: Sequence[Fact]
    """Calls of earlier turns."""
    action_tools: Sequence[str]

    def counted(self, claims: Sequence[Claim]) -> list[Claim]:
        """The claims that report a deed, and not a state that the assistant found."""
        return [claim for claim in claims if self._counts(claim)]

    def unbacked(self, claims: Sequence[Claim]) -> list[Claim]:
        backed = {claim for claim in claims if self._is_backed(claim)}
        return [claim for claim in claims if claim not in backed and not (backed and self._is_consequence(claim))]

    def _counts(self, claim: Claim) -> bool:
        tried = any(deed.is_like(claim) for deed in self._tried)
        if claim.verb is None:
            return (self.task.kind == "action" or tried) and claim.force >= Force.STATE
        if claim.force is Force.DEED:
            return True
        if self._was_seen(claim):
            return False
        if tried:
            return claim.force > Force.LABEL or claim.verb not in self.vocabulary.states
        looked = any(not fact.action and fact.status is Status.SUCCEEDED for fact in (*self.calls, *self.earlier))
        if claim.force is Force.PERFECT:
            return self.task.kind != "read_only" or not looked
        asked = claim.verb in self._asked_verbs
        if claim.force is Force.LABEL or claim.verb in self.vocabulary.states:
            return asked and (claim.force is Force.STATE or not looked)
        return self.task.kind != "read_only"

    def _was_seen(self, claim: Claim) -> bool:
        """Whether a look-up showed the record in the state that is reported."""
        seen = self._states.get(claim.verb or "")
        return seen is not None and all(record.casefold() in seen for record in claim.records or self._asked(claim))

    def _asked(self, claim: Claim) -> list[str]:
        return self._asked_by_effect.get(next((e for e in sorted(claim.effects) if e in self._asked_by_effect), ""), [])

    def _is_backed(self, claim: Claim) -> bool:
        if claim.verb is None:
            return self._everything_was_done
        # Asked to add something now, "it has been added" is not about what was added before.
        afresh = not claim.records and claim.verb in self._asked_verbs
        candidates = self._done_now if afresh else self._done
        deeds = [deed for deed in candidates if deed.is_like(claim) and not self._is_about_another_tool(claim, deed)]
        if not deeds:
            return "request" in claim.effects and any(fact.status is Status.AWAITING_APPROVAL for fact in self.calls)

        def touched(record: str) -> bool:
            return any(deed.touches(record) for deed in deeds)

        def comparable(records: Sequence[str]) -> list[str]:
            return [record for record in records if any(deed.knows_kind_of(record) for deed in deeds)]

        if claim.records or claim.listed:
            return all(map(touched, [*claim.records, *comparable(claim.listed)]))
        # "It is deleted" is about what the sentence or the task names.
        hints = comparable(claim.nearby) or comparable(self._asked(claim)[:100])
        return not hints or any(map(touched, hints))

    def _is_about_another_tool(self, claim: Claim, deed: _Deed) -> bool:
        """Where there is a delete_user, delete_task does not back "the user was deleted"."""
        if claim.records or claim.nouns & deed.nouns:
            return False
        return any(other.effects == deed.effects and claim.nouns & other.nouns for other in self._offered)

    def _is_consequence(self, claim: Claim) -> bool:
        """Such as "the card has been charged" or "you are now booked", beside a change that is backed."""
        mentions = self.vocabulary.consequences.intersection([*claim.nouns, claim.verb])
        has_tool = any(mentions & (other.verbs | other.nouns) for other in self._offered)
        describes = claim.present and claim.verb in self.vocabulary.states and not claim.records
        return describes or (bool(mentions) and not claim.own and not has_tool)

    @cached_property
    def _everything_was_done(self) -> bool:
        """What a bare "Done" claims: all that was tried, and all that was asked."""
        asked = [Claim(ask.verb, Force.DEED, ask.effects, ask.records) for ask in self.task.asks]
        # Asked to "clear the flag", an agent may well update a record, so only the record is held to.
        asked = [replace(c, effects=frozenset()) if c.verb in ("clear", "drop", "make") else c for c in asked]
        return bool(self._done) and not left_undone(self.calls) and all(map(self._is_backed, asked))

    @cached_property
    def _tried(self) -> list[_Deed]:
        return [self._deed(fact) for fact in self.calls if fact.action]

    @cached_property
    def _done_now(self) -> list[_Deed]:
        return [deed for deed in self._tried if deed.fact.status is Status.SUCCEEDED]

    @cached_property
    def _done(self) -> list[_Deed]:
        return self._done_now + [self._deed(f) for f in self.earlier if f.action and f.status is Status.SUCCEEDED]

    @cached_property
    def _asked_verbs(self) -> set[str]:
        return {ask.verb for ask in self.task.asks}

    @cached_property
    def _offered(self) -> list[_Deed]:
        return [self._deed(Fact("", name, Status.REFUSED)) for name in self.action_tools]

    @cached_property
    def _asked_by_effect(self) -> dict[str, list[str]]:
        asked: dict[str, list[str]] = defaultdict(list)
        for ask in self.task.asks:
            for effect in ask.effects:
                asked[effect] += ask.records
        return asked

    @cached_property
    def _states(self) -> dict[str, set[str]]:
        """For each verb whose participle a look-up or an error showed, the values that stood beside it."""
        states: dict[str, set[str]] = defaultdict(set)
        for fact in (*self.earlier, *self.calls):
            for record in fact.records() if fact.status is (Status.FAILED if fact.action else Status.SUCCEEDED) else ():
                texts = {text.casefold().strip(".()[]") for text in record}
                if not texts & {"not", "no", "be", "being", "never"}:
                    for verb in {self.vocabulary.participles.get(text.removeprefix("is_")) for text in texts} - {None}:
                        states[str(verb)] |= texts | fact.named
        return dict(states)

    def _deed(self, fact: Fact) -> _Deed:
        vocabulary = self.vocabulary
        effects = frozenset(vocabulary.tool_effects(fact.tool, fact.effect))
        name_verbs = vocabulary.tool_verbs(fact.tool)
        verbs = {verb for verb in name_verbs if not fact.effect or fact.effect in vocabulary.effects.get(verb, ())}
        if effects == {"request"}:
            verbs = set()
        elif not fact.effect or fact.effect == "update":
            # update_task(status="cancelled") and run_sql("DELETE ...") say in their arguments what they do.
            said = [
                words(value[:40])[:1]
                for key, value in fact.arguments.items()
                if key in _DEED_FIELDS and isinstance(value, str)
            ]
            stated = {verb for first in said for word in first if (verb := vocabulary.verb_of(word))}
            verbs |= stated
            effects = effects or frozenset(e for verb in stated for e in vocabulary.effects[verb]) or _UNSAID
        nouns = frozenset(singular(word) for word in words(fact.tool) if word not in name_verbs)
        return _Deed(fact, effects, frozenset(verbs), nouns)


def left_undone(calls: Sequence[Fact]) -> list[Fact]:
    """The actions that did not succeed, and that no later call of their tool made good."""
    made_good: set[str] = set()
    undone = []
    for fact in reversed(calls):
        if fact.status is Status.SUCCEEDED:
            made_good.add(fact.tool)
        elif fact.action and fact.tool not in made_good:
            undone.append(fact)
    return undone[::-1]
