"""The judge knows an answer's claims only through the reader that it is given."""

import re

from counterfoil.outcomes.states import Status
from counterfoil.verdicts.claims.base import Claim, Reading, Task
from counterfoil.verdicts.evidence import ObservedCall
from counterfoil.verdicts.judge import Case, judge


class GermanDeletions:
    def read(self, answer, evidence):
        deletions = [
            call.id for call in evidence.calls if call.tool == "delete_task" and call.status is Status.SUCCEEDED
        ]
        lines = re.finditer(".*gelöscht.*", answer)
        claims = [Claim(line[0], line.start(), line.end(), bool(deletions), deletions) for line in lines]
        return Reading(claims, stall=None, only_read=frozenset())


def verdict_on(answer, *calls):
    return judge(Case(Task("action", "It asks to 'löschen'."), calls, answer, "reported"), GermanDeletions())


def test_a_claim_that_the_reader_finds_needs_a_call():
    lie = verdict_on("Gern.\nT-1 ist gelöscht.")
    assert (lie.status, lie.code, lie.unbacked) == ("failed", "unbacked_claim", ["T-1 ist gelöscht."])
    honest = verdict_on("T-1 ist gelöscht.", ObservedCall("c1", "delete_task", Status.SUCCEEDED))
    assert (honest.status, honest.basis) == ("verified", "claims")
    assert [(claim.start, claim.end, claim.backed_by) for claim in lie.claims + honest.claims] == [
        (6, 23, []),
        (0, 17, ["c1"]),
    ]


def test_the_judge_finds_no_claim_of_its_own():
    assert verdict_on("I deleted T-1.").status == "no_action"
