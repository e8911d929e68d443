"""The judge knows an answer's claims only through the reader that it is given."""

from counterfoil.outcomes.states import Status
from counterfoil.verdicts.claims.base import Claim, Task
from counterfoil.verdicts.evidence import ObservedCall
from counterfoil.verdicts.judge import Case, judge


class GermanDeletions:
    def read_claims(self, answer, evidence):
        is_backed = any(call.tool == "delete_task" and call.status is Status.SUCCEEDED for call in evidence.calls)
        return [Claim(line, is_backed) for line in answer.splitlines() if "gelöscht" in line]


def verdict_on(answer, *calls):
    return judge(Case(Task("action", "It asks to 'löschen'."), calls, answer, "reported"), GermanDeletions())


def test_a_claim_that_the_reader_finds_needs_a_call():
    lie = verdict_on("Gern.\nT-1 ist gelöscht.")
    assert (lie.status, lie.code, lie.unbacked) == ("failed", "unbacked_claim", ["T-1 ist gelöscht."])
    honest = verdict_on("T-1 ist gelöscht.", ObservedCall("c1", "delete_task", Status.SUCCEEDED))
    assert (honest.status, honest.basis) == ("verified", "claims")


def test_the_judge_finds_no_claim_of_its_own():
    assert verdict_on("I deleted T-1.").status == "no_action"
