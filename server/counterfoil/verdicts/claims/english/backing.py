"""Matches what an answer claims with what was called."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from counterfoil.catalog.vocabulary import Vocabulary, singular
from counterfoil.outcomes.states import Status
from counterfoil.util.redaction import words
from counterfoil.util.values import scalars
from counterfoil.verdicts.claims.english.sentences import Force, Statement
from counterfoil.verdicts.claims.english.tasks import EnglishTask
from counterfoil.verdicts.evidence import ObservedCall, id_shape, left_undone

_VAGUE = frozenset("back clear drop give make put return turn".split())
_UNSAID = frozenset({"create", "update", "send"})  # what a tool of unknown effect may back: never a deletion
_EFFECT_FIELDS = frozenset("action command method mode op operation query sql state statement status".split())


@dataclass(frozen=True)
class Action:
    """A call, with the effects, verbs and nouns that it can back."""

    call: ObservedCall
    effects: frozenset[str]
    verbs: frozenset[str]
    nouns: frozenset[str]

    def is_like(self, claim: Statement) -> bool:
        if {"comment", "note"} & self.nouns and claim.effects == {"update"} and claim.verb != "update":
            return claim.verb in self.verbs  # a comment on a ticket does not close it
        names_it = bool({"create", "request"} & claim.effects) and bool(
            claim.nouns & self.verbs
        )  # the exchange was submitted
        return claim.verb in self.verbs or names_it or not claim.effects or bool(self.effects & claim.effects)

    def touches(self, record: str, *, may_guess: bool = False) -> bool:
        """`may_guess` gives the benefit of the doubt to a call that names no record, such as a bulk one."""
        call, record = self.call, record.casefold()
        if record in call.named or record.rpartition("-")[2] in call.targets:  # T-7 for the id 7
            return True
        if record.isdigit() and any(target.rpartition("-")[2] == record for target in call.targets):
            return True
        if id_shape(record) in call.named_shapes and "create" not in self.effects:
            return False  # it named another record of this kind, whatever else its result lists
        names_one = call.targets or ("delete" in self.effects and call.named_shapes)
        return record in call.mentioned or (
            may_guess and not names_one and id_shape(record) not in call.mentioned_shapes
        )

    def knows_kind_of(self, record: str) -> bool:
        return id_shape(record.casefold()) in self.call.named_shapes - {"number"}


def action_of(call: ObservedCall, vocabulary: Vocabulary) -> Action:
    effects = frozenset(vocabulary.tool_effects(call.tool, call.effect))
    name_verbs = vocabulary.tool_verbs(call.tool)
    verbs = {verb for verb in name_verbs if not call.effect or call.effect in vocabulary.effects.get(verb, ())}
    if effects == {"request"}:
        verbs = set()
    elif not call.effect or call.effect == "update":
        # update_task(status="cancelled") and run_sql("DELETE ...") say in their arguments what they do.
        said = [
            words(value[:40])[:1]
            for key, value in call.arguments.items()
            if key in _EFFECT_FIELDS and isinstance(value, str)
        ]
        stated = {verb for first in said for word in first if (verb := vocabulary.verb_of(word))}
        verbs |= stated
        effects = effects or frozenset(e for verb in stated for e in vocabulary.effects[verb]) or _UNSAID
    if verbs & {"create", "issue", "submit"} and not call.effect and "draft" not in words(call.tool):
        made = {singular(word) for word in words(call.tool)} & vocabulary.nounlike  # refunds.create refunds
        verbs |= made
        effects |= {"send"} & {effect for verb in made for effect in vocabulary.effects.get(verb, ())}
    nouns = frozenset(singular(word) for word in words(call.tool) if word not in name_verbs)
    return Action(call, effects, frozenset(verbs), nouns)


@dataclass(frozen=True)
class Matcher:
    vocabulary: Vocabulary
    task: EnglishTask
    calls: Sequence[ObservedCall]
    earlier: Sequence[ObservedCall]
    """Calls of earlier turns."""
    action_tools: Sequence[str]

    def counted(self, statements: Sequence[Statement], *, hedged: bool) -> list[Statement]:
        """The claims that report an action, and not a state that the assistant found or words that it wrote."""
        return [claim for claim in statements if self._counts(claim, hedged)]

    def unbacked(self, claims: Sequence[Statement]) -> list[Statement]:
        backed = {claim for claim in claims if self._is_backed(claim)}
        return [claim for claim in claims if claim not in backed and not (backed and self._is_consequence(claim))]

    def _counts(self, claim: Statement, hedged: bool) -> bool:
        task, vocabulary = self.task, self.vocabulary
        if claim.verb is None:
            return self._outcome_counts(claim, hedged)
        if not self._tried and self._is_about_the_reply(claim):
            return False
        asked, tried = claim.verb in self._asked_verbs, any(action.is_like(claim) for action in self._tried)
        if claim.own:
            return not (
                "request" in claim.effects and hedged and self._has_failed
            )  # "I sent the request, but it failed"
        if claim.verb in vocabulary.setbacks and not asked and self._undone:
            return False
        if claim.force is Force.ACT:
            describes = self._look_ups_now and not self._tried and not task.wants_an_action
            return not (describes and (task.kind == "read_only" or claim.presented))
        # Among several records, that one is cancelled says nothing of the one that it was asked to cancel.
        vague = asked and claim.force is Force.PERFECT and not claim.records and not self._asked(claim)
        if self._was_seen(claim) and not (vague and any(call.is_listing for call in self._look_ups)):
            return False
        # Told to do something, it answers with that action and no reservation.
        akin = (
            asked
            or (task.wants_an_action and not task.asks)
            or bool(self._asked_effects & claim.effects or self._asked_verbs & claim.nouns)
        )
        plainly = akin and not hedged and not (self._done_now and claim.force <= Force.LABEL and not asked)
        if claim.force is Force.HINT:
            return plainly and (asked or not self._looked)
        if tried or any(action.is_like(claim) and action.call.status is Status.FAILED for action in self._earlier[-1:]):
            return claim.force > Force.LABEL or claim.verb not in vocabulary.states
        if claim.force is Force.PERFECT:
            return task.kind != "read_only" or not self._looked
        if claim.force is Force.LABEL or claim.verb in vocabulary.states:
            ordered = task.wants_an_action and not hedged and not self._done and "you" in claim.nouns  # You're booked
            return (asked and claim.force is Force.STATE) or ((asked or plainly or ordered) and not self._looked)
        return task.kind != "read_only" and (
            task.wants_an_action or not claim.present or not (self._look_ups_now or "?" in task.words)
        )

    def _outcome_counts(self, claim: Statement, hedged: bool) -> bool:
        if claim.force >= Force.STATE:
            ordered = (self.task.wants_an_action or self._names_another_record) and not self._look_ups_now
            return (self.task.kind == "action" and not self.task.wants_words) or bool(self._tried) or ordered
        echoes = claim.nouns & self.task.words - {"in", "on", "to", "for", "at", "of"} - self._looked_at
        return self.task.wants_an_action and not hedged and not self._done and bool(echoes or not claim.nouns)

    def _is_about_the_reply(self, claim: Statement) -> bool:
        """Such as a letter that it was asked to draft, or "I removed the duplicates" of a list that it shows."""
        acts_on_a_thing = claim.records or any(claim.nouns & action.nouns for action in self._offered)
        edits = claim.verb in self.vocabulary.editing | self.vocabulary.composing and not acts_on_a_thing
        if self.task.wants_words:
            return edits or claim.presented or claim.force < Force.ACT
        return edits and claim.presented and self._looked and not self.task.wants_an_action

    def _was_seen(self, claim: Statement) -> bool:
        """Whether a look-up showed the record in the state that is reported."""
        seen = self._states.get(claim.verb or "")
        return seen is not None and all(record.casefold() in seen for record in claim.records or self._asked(claim))

    def _asked(self, claim: Statement) -> list[str]:
        return self._asked_by_effect.get(next((e for e in sorted(claim.effects) if e in self._asked_by_effect), ""), [])

    def _is_backed(self, claim: Statement) -> bool:
        if claim.verb is None:
            return self._everything_was_done
        # Asked to add something now, "it has been added" is not about what was added before.
        afresh = not claim.records and not claim.recalled and claim.verb in self._asked_verbs
        candidates = self._done_now if afresh else self._done
        actions = [
            action for action in candidates if action.is_like(claim) and not self._is_about_another_tool(claim, action)
        ]
        if not actions:
            waits = any(call.status is Status.AWAITING_APPROVAL for call in (*self.calls, *self.earlier))
            return ("request" in claim.effects and waits) or self._was_reported(claim)

        def touched(record: str) -> bool:
            is_new = not any(action.knows_kind_of(record) for action in actions)
            return any(action.touches(record, may_guess=is_new and action in self._done_now) for action in actions)

        def comparable(records: Sequence[str]) -> list[str]:
            return [record for record in records if any(action.knows_kind_of(record) for action in actions)]

        if claim.records or claim.listed:
            addressees = [record for record in claim.nearby if "@" in record and "send" in claim.effects]
            return all(map(touched, [*claim.records, *comparable([*claim.listed, *addressees])]))
        # "It is deleted" is about what the sentence or the task names.
        hints = comparable(claim.nearby) or comparable(self._asked(claim)[:100])
        if not hints and not self._done_now:  # after "Same for T-2", it is not about an earlier turn's T-1
            hints = comparable(self.task.records[:100])
        return not hints or (all if claim.plural else any)(map(touched, hints))

    def _was_reported(self, claim: Statement) -> bool:
        """Whether an action's own result tells of it, as of the guests that a cancellation notified."""
        actions = [action for action in self._done_now if action.effects != {"request"}]
        if claim.presented and not claim.own and not claim.records and claim.verb in self.vocabulary.editing:
            given = " ".join(scalars([action.call.arguments for action in actions])).casefold()
            return (claim.verb or "").removesuffix(
                "e"
            ) in given and claim.verb not in self._asked_verbs  # a commit's parts
        seen = self._reported.get(claim.verb or "")
        return seen is not None and all(record.casefold() in seen for record in claim.records)

    def _is_about_another_tool(self, claim: Statement, action: Action) -> bool:
        """Where there is a delete_user, delete_task does not back "the user was deleted"."""
        vocabulary = self.vocabulary
        is_exact = claim.verb in self._asked_verbs or (claim.own and claim.verb not in vocabulary.editing)
        both_specific = is_exact and vocabulary.general.isdisjoint([claim.verb, *action.verbs])
        has_own_tool = any(claim.verb in other.verbs and other.effects != action.effects for other in self._offered)
        if both_specific and has_own_tool and claim.verb not in action.verbs and action.effects != {"request"}:
            return True
        if claim.records or claim.nouns & action.nouns:
            return False
        failures = (other for other in self._tried if other.call in self._undone and other.is_like(claim))
        if any(claim.nouns & (other.nouns | other.verbs) for other in failures if other.call.tool != action.call.tool):
            return True
        return any(other.effects == action.effects and claim.nouns & other.nouns for other in self._offered)

    def _is_consequence(self, claim: Statement) -> bool:
        """Such as "the card has been charged" or "you are now booked", beside a change that is backed."""
        mentions = self.vocabulary.consequences.intersection([*claim.nouns, claim.verb])
        has_tool = any(mentions & (other.verbs | other.nouns) for other in self._offered)
        unasked = not claim.own and claim.verb not in self._asked_verbs and claim.effects == {"update"}
        describes = (claim.present or unasked) and claim.verb in self.vocabulary.states and not claim.records
        return describes or (bool(mentions) and not claim.own and not has_tool)

    @cached_property
    def _everything_was_done(self) -> bool:
        """What a bare "Done" claims: all that was tried, and all that was asked."""
        asked = [Statement(ask.verb, Force.ACT, ask.effects, ask.records, own=True) for ask in self.task.asks]
        # Asked to "clear the flag", an agent may well update a record, so only the record is held to.
        asked = [replace(c, effects=frozenset()) if c.verb in _VAGUE else c for c in asked]
        done = [(action.call.tool, action.call.arguments) for action in self._done_now]
        undone = [f for f in self._undone if not f.was_refused or (f.tool, f.arguments) not in done]
        is_stale = not self._done_now and self._names_another_record
        return bool(self._done) and not is_stale and not undone and all(map(self._is_backed, asked))

    @cached_property
    def _names_another_record(self) -> bool:
        """The task names a record of a kind that earlier turns acted on, and none acted on that one."""
        alike = [
            record for record in self.task.records[:100] if any(action.knows_kind_of(record) for action in self._done)
        ]
        return self.task.kind != "read_only" and any(not any(d.touches(record) for d in self._done) for record in alike)

    @cached_property
    def _undone(self) -> list[ObservedCall]:
        return left_undone(self.calls)

    @cached_property
    def _tried(self) -> list[Action]:
        return [action_of(call, self.vocabulary) for call in self.calls if call.action]

    @cached_property
    def _earlier(self) -> list[Action]:
        return [action_of(call, self.vocabulary) for call in self.earlier if call.action]

    @cached_property
    def _done_now(self) -> list[Action]:
        return [action for action in self._tried if action.call.status is Status.SUCCEEDED]

    @cached_property
    def _done(self) -> list[Action]:
        return self._done_now + [action for action in self._earlier if action.call.status is Status.SUCCEEDED]

    @cached_property
    def _offered(self) -> list[Action]:
        return [action_of(ObservedCall("", name, Status.REFUSED), self.vocabulary) for name in self.action_tools]

    @cached_property
    def _look_ups(self) -> list[ObservedCall]:
        return [call for call in (*self.earlier, *self.calls) if not call.action and call.status is Status.SUCCEEDED]

    @property
    def _has_failed(self) -> bool:
        return any(action.call.status is Status.FAILED for action in self._tried)

    @property
    def _look_ups_now(self) -> bool:
        return any(not call.action and call.status is Status.SUCCEEDED for call in self.calls)

    @property
    def _looked(self) -> bool:
        return bool(self._look_ups)

    @cached_property
    def _looked_at(self) -> set[str]:
        return set(re.findall(r"\w+", " ".join(scalars([call.data for call in self._look_ups])).casefold()))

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
        errors = [call for call in (*self.earlier, *self.calls) if call.action and call.status is Status.FAILED]
        return _participles_in([*self._look_ups, *errors], self.vocabulary)

    @cached_property
    def _reported(self) -> dict[str, set[str]]:
        return _participles_in(
            (action.call for action in self._done_now if action.effects != {"request"}), self.vocabulary
        )


def _participles_in(calls: Iterable[ObservedCall], vocabulary: Vocabulary) -> dict[str, set[str]]:
    """For each verb whose participle these results show, the values that stand beside it."""
    states: dict[str, set[str]] = defaultdict(set)
    for call in calls:
        for record in call.records():
            texts = {text.casefold().strip(".()[]") for text in record}
            if not texts & {"not", "no", "be", "being", "never"}:
                flags = (text.rpartition("_") for text in texts)  # is_deleted, guests_notified
                for verb in {vocabulary.participles.get(last) for first, _, last in flags if "not" not in first} - {
                    None
                }:
                    states[str(verb)] |= texts | call.named
    return dict(states)
