"""How the console shows text that it does not trust."""

import pytest

from counterfoil_admin.console import formats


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
