"""Memories are stored under these keys. If one changes, a gateway forgets its conversations when it is upgraded."""

from counterfoil.chat.memory_keys import MemoryKeys
from counterfoil.verdicts.transcripts.messages import Message, ToolCall

SAID = [
    ("system", "Be brief."),
    ("user", "Delete T-1."),
    ("assistant", "Let me see.\nDeleted."),
    ("user", "And T-2?"),
    ("assistant", "Deleted too."),
    ("user", " Thanks. "),
]


def keys_after(said):
    return MemoryKeys("salt", [Message(role, text, position) for position, (role, text) in enumerate(said)])


def test_the_keys_of_a_turn_do_not_change():
    keys = keys_after(SAID)
    assert keys.turn == "7d52b3b9a3fefe0d353daeb3f2594d61"
    assert keys.unanswered == "52262eb58eb75d044fc6ad13c8a6a87b"
    assert keys.for_answer("Any\ntime.") == [
        "6e98bdf9f72f3a0da6046a769b6a115f",
        "9fe330f5118328765206ff140c718f8c",
        "0984463b0722ce942efa2202684c1cb7",
    ]
    call = ToolCall("c1", "remove_file", {"path": "a.txt", "force": 1})
    assert keys.for_reply([Message("assistant", "", 6, calls=[call])]) == ["007fdad721a804b6925488def3d11f84"]


def test_a_later_turn_looks_under_the_keys_that_earlier_ones_were_stored_under():
    first, second = keys_after(SAID).for_earlier_turns()
    stored_first = keys_after(SAID[:2])
    stored_second = keys_after(SAID[:4])
    assert first.keys == [*stored_first.for_answer("Let me see.\nDeleted."), stored_first.unanswered]
    assert second.keys == [*stored_second.for_answer("Deleted too.")[:2], stored_second.unanswered]
