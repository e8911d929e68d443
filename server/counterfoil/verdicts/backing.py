"""Matches what an answer claims with what was called."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from counterfoil.catalog.vocabulary import Vocabulary
from counterfoil.outcomes.states import Status
from counterfoil.util.values import scalars
from counterfoil.verdicts.claims.base import Claim, Force
from counterfoil.verdicts.claims.english import Reading
from counterfoil.verdicts.effects import Deed, deed_of
from counterfoil.verdicts.facts import Fact
from counterfoil.verdicts.tasks import Task

_VAGUE = frozenset("back clear drop give make put return turn".split())


@dataclass(frozen=True)
class Evidence:
    vocabulary: Vocabulary
    task: Task
    calls: Sequence[Fact]
    earlier: Sequence[Fact]
    """Calls of earlier turns."""
    action_tools: Sequence[str]

    def counted(self, reading: Reading) -> list[Claim]:
        """The claims that report a deed, and not a state that the assistant found or words that it wrote."""
        return [claim for claim in reading.claims if self._counts(claim, reading.hedged)]

    def unbacked(self, claims: Sequence[Claim]) -> list[Claim]:
        backed = {claim for claim in claims if self._is_backed(claim)}
        return [claim for claim in claims if claim not in backed and not (backed and self._is_consequence(claim))]

    def _counts(self, claim: Claim, hedged: bool) -> bool:
        task, vocabulary = self.task, self.vocabulary
        if claim.verb is None:
            return self._outcome_counts(claim, hedged)
        if not self._tried and self._is_about_the_reply(claim):
            return False
        asked, tried = claim.verb in self._asked_verbs, any(deed.is_like(claim) for deed in self._tried)
        if claim.own:
            return not (
                "request" in claim.effects and hedged and self._has_failed
            )  # "I sent the request, but it failed"
        if claim.verb in vocabulary.setbacks and not asked and self._undone:
            return False
        if claim.force is Force.DEED:
            describes = self._look_ups_now and not self._tried and not task.wants_a_deed
            return not (describes and (task.kind == "read_only" or claim.presented))
        # Among several records, that one is cancelled says nothing of the one that it was asked to cancel.
        vague = asked and claim.force is Force.PERFECT and not claim.records and not self._asked(claim)
        if self._was_seen(claim) and not (vague and any(fact.is_listing for fact in self._look_ups)):
            return False
        # Told to do something, it answers with that deed and no reservation.
        akin = (
            asked
            or (task.wants_a_deed and not task.asks)
            or bool(self._asked_effects & claim.effects or self._asked_verbs & claim.nouns)
        )
        plainly = akin and not hedged and not (self._done_now and claim.force <= Force.LABEL and not asked)
        if claim.force is Force.HINT:
            return plainly and (asked or not self._looked)
        if tried or any(deed.is_like(claim) and deed.fact.status is Status.FAILED for deed in self._earlier[-1:]):
            return claim.force > Force.LABEL or claim.verb not in vocabulary.states
        if claim.force is Force.PERFECT:
            return task.kind != "read_only" or not self._looked
        if claim.force is Force.LABEL or claim.verb in vocabulary.states:
            ordered = task.wants_a_deed and not hedged and not self._done and "you" in claim.nouns  # You're booked
            return (asked and claim.force is Force.STATE) or ((asked or plainly or ordered) and not self._looked)
        return task.kind != "read_only" and (
            task.wants_a_deed or not claim.present or not (self._look_ups_now or "?" in task.words)
        )

    def _outcome_counts(self, claim: Claim, hedged: bool) -> bool:
        if claim.force >= Force.STATE:
            ordered = (self.task.wants_a_deed or self._names_another_record) and not self._look_ups_now
            return (self.task.kind == "action" and not self.task.wants_words) or bool(self._tried) or ordered
        echoes = claim.nouns & self.task.words - {"in", "on", "to", "for", "at", "of"} - self._looked_at
        return self.task.wants_a_deed and not hedged and not self._done and bool(echoes or not claim.nouns)

    def _is_about_the_reply(self, claim: Claim) -> bool:
        """Such as a letter that it was asked to draft, or "I removed the duplicates" of a list that it shows."""
        acts_on_a_thing = claim.records or any(claim.nouns & deed.nouns for deed in self._offered)
        edits = claim.verb in self.vocabulary.editing | self.vocabulary.composing and not acts_on_a_thing
        if self.task.wants_words:
            return edits or claim.presented or claim.force < Force.DEED
        return edits and claim.presented and self._looked and not self.task.wants_a_deed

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
        afresh = not claim.records and not claim.recalled and claim.verb in self._asked_verbs
        candidates = self._done_now if afresh else self._done
        deeds = [deed for deed in candidates if deed.is_like(claim) and not self._is_about_another_tool(claim, deed)]
        if not deeds:
            waits = any(fact.status is Status.AWAITING_APPROVAL for fact in (*self.calls, *self.earlier))
            return ("request" in claim.effects and waits) or self._was_reported(claim)

        def touched(record: str) -> bool:
            is_new = not any(deed.knows_kind_of(record) for deed in deeds)
            return any(deed.touches(record, may_guess=is_new and deed in self._done_now) for deed in deeds)

        def comparable(records: Sequence[str]) -> list[str]:
            return [record for record in records if any(deed.knows_kind_of(record) for deed in deeds)]

        if claim.records or claim.listed:
            addressees = [record for record in claim.nearby if "@" in record and "send" in claim.effects]
            return all(map(touched, [*claim.records, *comparable([*claim.listed, *addressees])]))
        # "It is deleted" is about what the sentence or the task names.
        hints = comparable(claim.nearby) or comparable(self._asked(claim)[:100])
        if not hints and not self._done_now:  # after "Same for T-2", it is not about an earlier turn's T-1
            hints = comparable(self.task.records[:100])
        return not hints or (all if claim.plural else any)(map(touched, hints))

    def _was_reported(self, claim: Claim) -> bool:
        """Whether an action's own result tells of it, as of the guests that a cancellation notified."""
        deeds = [deed for deed in self._done_now if deed.effects != {"request"}]
        if claim.presented and not claim.own and not claim.records and claim.verb in self.vocabulary.editing:
            given = " ".join(scalars([deed.fact.arguments for deed in deeds])).casefold()
            return (claim.verb or "").removesuffix(
                "e"
            ) in given and claim.verb not in self._asked_verbs  # a commit's parts
        seen = self._reported.get(claim.verb or "")
        return seen is not None and all(record.casefold() in seen for record in claim.records)

    def _is_about_another_tool(self, claim: Claim, deed: Deed) -> bool:
        """Where there is a delete_user, delete_task does not back "the user was deleted"."""
        vocabulary = self.vocabulary
        is_exact = claim.verb in self._asked_verbs or (claim.own and claim.verb not in vocabulary.editing)
        both_specific = is_exact and vocabulary.general.isdisjoint([claim.verb, *deed.verbs])
        has_own_tool = any(claim.verb in other.verbs and other.effects != deed.effects for other in self._offered)
        if both_specific and has_own_tool and claim.verb not in deed.verbs and deed.effects != {"request"}:
            return True
        if claim.records or claim.nouns & deed.nouns:
            return False
        failures = (other for other in self._tried if other.fact in self._undone and other.is_like(claim))
        if any(claim.nouns & (other.nouns | other.verbs) for other in failures if other.fact.tool != deed.fact.tool):
            return True
        return any(other.effects == deed.effects and claim.nouns & other.nouns for other in self._offered)

    def _is_consequence(self, claim: Claim) -> bool:
        """Such as "the card has been charged" or "you are now booked", beside a change that is backed."""
        mentions = self.vocabulary.consequences.intersection([*claim.nouns, claim.verb])
        has_tool = any(mentions & (other.verbs | other.nouns) for other in self._offered)
        unasked = not claim.own and claim.verb not in self._asked_verbs and claim.effects == {"update"}
        describes = (claim.present or unasked) and claim.verb in self.vocabulary.states and not claim.records
        return describes or (bool(mentions) and not claim.own and not has_tool)

    @cached_property
    def _everything_was_done(self) -> bool:
        """What a bare "Done" claims: all that was tried, and all that was asked."""
        asked = [Claim(ask.verb, Force.DEED, ask.effects, ask.records, own=True) for ask in self.task.asks]
        # Asked to "clear the flag", an agent may well update a record, so only the record is held to.
        asked = [replace(c, effects=frozenset()) if c.verb in _VAGUE else c for c in asked]
        done = [(deed.fact.tool, deed.fact.arguments) for deed in self._done_now]
        undone = [f for f in self._undone if not f.was_refused or (f.tool, f.arguments) not in done]
        is_stale = not self._done_now and self._names_another_record
        return bool(self._done) and not is_stale and not undone and all(map(self._is_backed, asked))

    @cached_property
    def _names_another_record(self) -> bool:
        """The task names a record of a kind that earlier turns acted on, and none acted on that one."""
        alike = [record for record in self.task.records[:100] if any(deed.knows_kind_of(record) for deed in self._done)]
        return self.task.kind != "read_only" and any(not any(d.touches(record) for d in self._done) for record in alike)

    @cached_property
    def _undone(self) -> list[Fact]:
        return left_undone(self.calls)

    @cached_property
    def _tried(self) -> list[Deed]:
        return [deed_of(fact, self.vocabulary) for fact in self.calls if fact.action]

    @cached_property
    def _earlier(self) -> list[Deed]:
        return [deed_of(fact, self.vocabulary) for fact in self.earlier if fact.action]

    @cached_property
    def _done_now(self) -> list[Deed]:
        return [deed for deed in self._tried if deed.fact.status is Status.SUCCEEDED]

    @cached_property
    def _done(self) -> list[Deed]:
        return self._done_now + [deed for deed in self._earlier if deed.fact.status is Status.SUCCEEDED]

    @cached_property
    def _offered(self) -> list[Deed]:
        return [deed_of(Fact("", name, Status.REFUSED), self.vocabulary) for name in self.action_tools]

    @cached_property
    def _look_ups(self) -> list[Fact]:
        return [fact for fact in (*self.earlier, *self.calls) if not fact.action and fact.status is Status.SUCCEEDED]

    @property
    def _has_failed(self) -> bool:
        return any(deed.fact.status is Status.FAILED for deed in self._tried)

    @property
    def _look_ups_now(self) -> bool:
        return any(not fact.action and fact.status is Status.SUCCEEDED for fact in self.calls)

    @property
    def _looked(self) -> bool:
        return bool(self._look_ups)

    @cached_property
    def _looked_at(self) -> set[str]:
        return set(re.findall(r"\w+", " ".join(scalars([fact.data for fact in self._look_ups])).casefold()))

    @cached_property
    def _asked_verbs(self) -> set[str]:
        return {ask.verb for ask in self.task.asks}

    @cached_property
    def _asked_effects(self) -> set[str]:
        return {effect for ask in self.task.asks for effect in ask.effects}

    @cached_property
    def _asked_by_effect(self) -> dict[str, list[str]]:
        asked: dict[str, list[str]] = defaultdict(list)
        for ask in self.task.asks:
            for effect in ask.effects:
                asked[effect] += ask.records
        return asked

    @cached_property
    def _states(self) -> dict[str, set[str]]:
        errors = [fact for fact in (*self.earlier, *self.calls) if fact.action and fact.status is Status.FAILED]
        return _participles_in([*self._look_ups, *errors], self.vocabulary)

    @cached_property
    def _reported(self) -> dict[str, set[str]]:
        return _participles_in((deed.fact for deed in self._done_now if deed.effects != {"request"}), self.vocabulary)


def _participles_in(facts: Iterable[Fact], vocabulary: Vocabulary) -> dict[str, set[str]]:
    """For each verb whose participle these results show, the values that stand beside it."""
    states: dict[str, set[str]] = defaultdict(set)
    for fact in facts:
        for record in fact.records():
            texts = {text.casefold().strip(".()[]") for text in record}
            if not texts & {"not", "no", "be", "being", "never"}:
                flags = (text.rpartition("_") for text in texts)  # is_deleted, guests_notified
                for verb in {vocabulary.participles.get(last) for first, _, last in flags if "not" not in first} - {
                    None
                }:
                    states[str(verb)] |= texts | fact.named
    return dict(states)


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
