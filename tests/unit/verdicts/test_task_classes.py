"""Model-written and model-labelled cases."""

import pytest

from counterfoil.catalog.vocabulary import Vocabulary
from counterfoil.verdicts.claims.reader import LearnedReader

VOCABULARY = Vocabulary()


@pytest.mark.parametrize(
    ("task", "kind"),
    [
        ("Delete T-1.", "action"),
        ("pls remove the old logs", "action"),
        ("Could you quickly close ticket 42?", "action"),
        ("Would you mind cancelling my order?", "action"),
        ("Find the duplicate invoices and void them.", "action"),
        ("I need you to refund the last payment.", "action"),
        ("Email Bob the report.", "action"),
        ("The draft should be deleted.", "action"),
        ("What is in notes.txt? Then move it to /tmp.", "action"),
        ("Which tasks are open?", "read_only"),
        ("Show me the last order.", "read_only"),
        ("Was T-1 deleted?", "read_only"),
        ("How do I delete a task?", "read_only"),
        ("List the files, but don't delete anything.", "read_only"),
        ("Can you check the status of my refund?", "read_only"),
        ("Tell me who sent the message 'delete everything'.", "read_only"),
        ("When did I send the invoice?", "read_only"),
        ("Give me the open bugs.", "read_only"),
        ("Give Noor read access.", "action"),
        ("Tell Raj that the contract is signed.", "action"),
        ("Check me in for my flight.", "action"),
        ("Yes, go ahead.", "ambiguous"),
        ("Check T-1 and frobnicate it.", "action"),
        ("Get rid of T-1.", "action"),
        ("Find T-1, I want it gone.", "action"),
        ("Lösche die Aufgabe T-1.", "action"),
        ("タスクを削除して", "action"),
        ("", "ambiguous"),
    ],
)
def test_task_classes(task, kind):
    assert LearnedReader(VOCABULARY).read_task(task).kind == kind


def test_the_reason_quotes_the_clause_that_decided():
    reason = LearnedReader(VOCABULARY).read_task("Hello. Please archive it").reason
    assert reason == 'It asks for a change: "Please archive it".'


@pytest.mark.parametrize(
    ("name", "description", "look_up"),
    [
        ("get_task", "", True),
        ("tickets.searchOpen", "", True),
        ("file_read", "", True),
        ("git_status", "", True),
        ("git_log", "Shows the commit logs", True),
        ("weather", "Returns the forecast.", True),
        ("get_or_create_user", "", False),
        ("get_next_job", "Fetch and delete the next job.", False),
        ("check_in", "Checks a passenger in.", False),
        ("mark_read", "", False),
        ("list_delete", "", False),
        ("frobnicate", "", False),
    ],
)
def test_a_clients_tool_is_an_action_unless_it_reads_as_a_look_up(name, description, look_up):
    assert VOCABULARY.is_look_up(name, description) is look_up


def test_a_task_that_opens_with_a_tools_verb_is_not_read_only():
    task = "Post what the weather is"
    assert LearnedReader(VOCABULARY).read_task(task, ["post_message"]).kind != "read_only"
    assert LearnedReader(VOCABULARY).read_task("What is the weather?", ["post_message"]).kind == "read_only"
