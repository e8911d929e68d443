"""What a call can back."""

from dataclasses import dataclass

from counterfoil.catalog.vocabulary import Vocabulary, singular
from counterfoil.util.redaction import words
from counterfoil.verdicts.claims.base import Claim
from counterfoil.verdicts.facts import Fact, shape

_UNSAID = frozenset({"create", "update", "send"})  # what a tool of unknown effect may back: never a deletion
_DEED_FIELDS = frozenset("action command method mode op operation query sql state statement status".split())


@dataclass(frozen=True)
class Deed:
    fact: Fact
    effects: frozenset[str]
    verbs: frozenset[str]
    nouns: frozenset[str]

    def is_like(self, claim: Claim) -> bool:
        if {"comment", "note"} & self.nouns and claim.effects == {"update"} and claim.verb != "update":
            return claim.verb in self.verbs  # a comment on a ticket does not close it
        names_it = bool({"create", "request"} & claim.effects) and bool(
            claim.nouns & self.verbs
        )  # the exchange was submitted
        return claim.verb in self.verbs or names_it or not claim.effects or bool(self.effects & claim.effects)

    def touches(self, record: str, *, may_guess: bool = False) -> bool:
        """`may_guess` gives the benefit of the doubt to a call that names no record, such as a bulk one."""
        fact, record = self.fact, record.casefold()
        if record in fact.named or record.rpartition("-")[2] in fact.targets:  # T-7 for the id 7
            return True
        if record.isdigit() and any(target.rpartition("-")[2] == record for target in fact.targets):
            return True
        if shape(record) in fact.named_shapes and "create" not in self.effects:
            return False  # it named another record of this kind, whatever else its result lists
        names_one = fact.targets or ("delete" in self.effects and fact.named_shapes)
        return record in fact.mentioned or (may_guess and not names_one and shape(record) not in fact.mentioned_shapes)

    def knows_kind_of(self, record: str) -> bool:
        return shape(record.casefold()) in self.fact.named_shapes - {"number"}


def deed_of(fact: Fact, vocabulary: Vocabulary) -> Deed:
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
    if verbs & {"create", "issue", "submit"} and not fact.effect and "draft" not in words(fact.tool):
        made = {singular(word) for word in words(fact.tool)} & vocabulary.nounlike  # refunds.create refunds
        verbs |= made
        effects |= {"send"} & {effect for verb in made for effect in vocabulary.effects.get(verb, ())}
    nouns = frozenset(singular(word) for word in words(fact.tool) if word not in name_verbs)
    return Deed(fact, effects, frozenset(verbs), nouns)
