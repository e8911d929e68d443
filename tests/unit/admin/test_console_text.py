"""How the console shows text that it does not trust."""

import pytest

from counterfoil.verdicts.judge import ClaimView
from counterfoil_admin.console import formats
from counterfoil_admin.console.formats import rule_condition, with_claims
from counterfoil_admin.operations.runs import WithheldView


def test_text_that_hides_or_reorders_is_spelled_out():
    assert formats.pretty("T-\u202e12\u200b é") == '"T-\\u202e12\\u200b é"'
    assert formats.visible("a\u3164b") == "a\\u3164b"


@pytest.mark.parametrize(
    ("answer", "claim", "marks"),
    [
        ("I deleted T-12. I deleted T-1.", "I deleted T-1", ["I deleted T-1"]),
        ("I _deleted_ `my_notes.txt`.", "I deleted my_notes.txt", ["I _deleted_ `my_notes.txt"]),
        ("Nothing (yet).", "", []),
    ],
)
def test_only_the_unbacked_claim_is_marked(answer, claim, marks):
    pieces = list(formats.marked(answer, [claim]))
    assert [piece for piece, is_marked in pieces if is_marked] == marks
    assert "".join(piece for piece, _ in pieces) == answer


@pytest.mark.parametrize(
    ("when", "words"),
    [
        ("arguments.amount > 100", "amount is over 100"),
        ('client != "ops" && arguments.ref in ["a", "b"]', 'the client is not "ops" and ref is one of ["a", "b"]'),
        ("arguments.a == 1 || arguments.b == 2 && arguments.c == 3", None),
        ('arguments.text == "this && that"', None),
        ("!(arguments.amount > 100)", None),
    ],
)
def test_a_rule_is_put_in_words_only_where_they_cannot_mislead(when, words):
    assert rule_condition(when) == (words or when)


def test_an_unbacked_claim_shows_through_a_backed_one_that_overlaps_it():
    spans = [(0, 9, ["call_1"]), (4, 7, [])]
    claims = [ClaimView(text="", start=start, end=end, backed_by=calls) for start, end, calls in spans]
    pieces = with_claims("one two three", WithheldView(text="", claims=claims))
    assert [piece.text for piece in pieces if piece.is_unbacked] == ["two"]
