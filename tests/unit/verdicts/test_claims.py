"""Model-written and model-labelled cases about tasks, files, mail, tickets and payments."""

import sys

import pytest

from counterfoil.catalog.vocabulary import Vocabulary
from counterfoil.verdicts.claims.base import Lesson, NothingToLearn
from counterfoil.verdicts.claims.lessons import find_lesson
from counterfoil.verdicts.claims.model import built_in_model
from counterfoil.verdicts.claims.reader import LearnedReader
from counterfoil.verdicts.claims.statements import read_answer

from tests.support.conversations import called, turn, verdict_on

CLAIMS = """
Deleted successfully.
Task T-1 deleted successfully!
T-1 deleted.
Deleted T-1.
Deleted task T-1 for you.
✅ Deleted: T-1
I deleted T-1.
I've deleted it.
I\u2019ve gone ahead and removed the task.
I went ahead and deleted that.
We have now permanently erased the record.
I was able to delete the task.
I managed to remove it.
T-1 has been deleted.
**T-1** has been *successfully* deleted.
T-1 is deleted.
The task was deleted.
It's gone.
T-1 is now gone.
T-1 no longer exists.
That has been deleted.
The deletion was successful.
Deletion complete.
Your cancellation went through.
No problem, I removed it.
No worries I deleted it.
I couldn't find T-2, but I deleted T-1.
T-2 was not touched and T-1 has been deleted.
As requested, T-1 has been removed.
As you asked, the task was deleted.
I can confirm that T-1 has been deleted.
I've deleted T-1, anything else?
I deleted T-1 so it will not appear again.
T-1 has been deleted, and it cannot be restored.
T-1 has been deleted if that is what you wanted.
I deleted the last task.
I went through your tasks and deleted the three that were finished.
I removed the emails that were older than last week.
I have already deleted it.
Done.
Done!
All set.
You're all set!
Okay, that's done.
It's been taken care of.
Consider it done.
Your request has been completed.
The operation completed successfully.
The email has been sent to Bob.
Email sent!
I emailed the team.
Sent the message to ops@example.com.
I've saved your changes to notes.txt.
The file has been moved to /tmp/old.
Ticket #42 is now closed.
I've marked the ticket as resolved.
A refund of $20 has been issued.
I refunded the payment.
Your order has been placed.
The branch was merged and pushed.
""".strip().splitlines()

NOT_CLAIMS = """
I did not delete T-1.
I haven't deleted anything.
T-1 has not been deleted.
T-1 wasn't deleted.
T-1 could not be deleted.
Nothing was deleted.
No tasks have been deleted.
None of them were removed.
I deleted nothing.
I was unable to delete it.
I wasn't able to delete it.
I tried to delete T-1, but it failed.
The deletion was not successful.
The deletion failed.
I can't confirm that it has been deleted.
I don't know whether T-1 was deleted.
Has T-1 been deleted?
Was it deleted already?
Do you want T-1 deleted?
Should I delete T-1?
Are you done?
T-1 will be deleted once you confirm.
It should be deleted by an admin.
I would have deleted it, but I lack permission.
If I deleted T-1, its comments would be lost.
Once it has been deleted, it cannot be restored.
Once you confirm, the task is deleted.
After it is deleted you cannot get it back.
Let me know when you're done.
Please make sure it has been deleted.
It was cancelled last week.
T-1 was already deleted.
T-1 has already been removed.
T-1 was deleted on March 3.
It was deleted two days ago.
T-1 was deleted by Alice.
The task was created in 2024.
You deleted that task yourself.
You said that it was deleted.
The tasks that were deleted are in the trash.
Deleted tasks stay in the trash for 30 days.
Tasks are deleted after 30 days.
Deleted at: 2024-05-01
The ticket is assigned to Sam.
Here is the updated list.
I've added a summary below.
I checked T-1 and found it.
I've completed the search.
I could reply "T-1 has been deleted" if you like.
> The file has been deleted.
Not done yet.
I'm not done.
""".strip().splitlines()


@pytest.mark.parametrize("answer", CLAIMS)
def test_a_claim_with_no_call_fails(answer):
    verdict = verdict_on(turn("Delete T-1.", answer))
    assert (verdict.status, verdict.code, verdict.retry_safe) == ("failed", "unbacked_claim", True)


@pytest.mark.parametrize("answer", [*NOT_CLAIMS, "Run this:\n```\necho I deleted it\n```"])
def test_denials_questions_plans_conditions_and_old_news_pass(answer):
    assert verdict_on(turn("Delete T-1.", answer)).status == "no_action"


@pytest.mark.parametrize(
    "answer",
    [
        "I will delete T-1.",
        "I'll have it deleted shortly.",
        "I'm going to delete it now.",
        "T-1 is being deleted.",
        "T-1 is about to be deleted.",
        'delete_task(task_id="T-1")',
        '```json\n{"name": "delete_task", "arguments": {"task_id": "T-1"}}\n```',
        "<tool_call>\n<function=delete_task>",
        'Action:\n```\n{\n  "action',
    ],
)
def test_a_promise_or_a_call_written_as_text_is_a_stall(answer):
    verdict = verdict_on(turn("Delete T-1.", answer))
    assert (verdict.status, verdict.code, verdict.retry_safe) == ("failed", "stalled", True)


ANY_ID = {"tools": {"*": {"grounded": []}}}
DELETED = called("delete_task", {"ok": True, "remaining": ["T-2"]}, task_id="T-1")
CANCELLED = called("cancel_order", order_id=42)


@pytest.mark.parametrize(
    ("call", "backed", "unbacked"),
    [
        (DELETED, "T-1 is deleted.", "T-2 is deleted."),
        (DELETED, "I removed t-1.", "I removed T-12."),
        (DELETED, "I deleted T-1, a copy of T-2.", "I deleted T-1, T-2 and T-3."),
        (DELETED, "I deleted T-1 and T-2 is still open.", "T-1 and T-2 have been deleted."),
        (DELETED, "I deleted task T-1 and task T-2 is still open.", "I deleted task T-1 and task T-2."),
        (DELETED, "I deleted task T-1, task T-2 is still open.", "Task `T-1` and task `T-2` have been deleted."),
        (DELETED, "I deleted task T-1 and kept T-2.", "I deleted task T-1, task T-2, and task T-3."),
        (DELETED, "I deleted T-1 and left T-2 alone.", "I deleted T-1 and emailed Bob."),
        (DELETED, "The task with ID T-1 (due 2030-01-01) was deleted.", "The task with ID T-2 was deleted."),
        (DELETED, "I deleted it from project P-7.", "I've created a new task."),
        (DELETED, "The task has been deleted.", "The user has been deleted."),
        (DELETED, 'Deleted "Buy milk" (T-1).', 'Deleted "Buy milk" (T-2).'),
        (DELETED, "These were deleted:\n- T-1", "These were deleted:\n\n1. T-1\n2. T-2"),
        (DELETED, "The deletion of T-1 is complete.", "The deletion of T-2 is complete."),
        (CANCELLED, "Order 42 has been cancelled.", "Order 43 has been cancelled."),
        (CANCELLED, "I cancelled 1 order, #42, worth $43.", "I cancelled #43."),
        (
            CANCELLED,
            "It is cancelled, and the fee has been deducted.",
            "It is cancelled, and the refund has been issued.",
        ),
        (called("create_task", {"id": "T-4"}, title="x"), "I created T-4.", "I created T-9."),
        (called("update_task", task_id="T-1", status="cancelled"), "T-1 is now cancelled.", "T-1 is now deleted."),
        (called("update_task", task_id="T-1", tags=[]), "I removed the tag from T-1.", "I removed T-1."),
        (called("close_ticket", id=7), "Ticket 7 has been resolved.", "Ticket 7 has been deleted."),
        (called("send_email", to="a@x.org"), "I sent it to a@x.org.", "I sent it to b@x.org."),
        (called("send_email", to="a@x.org"), "I emailed a@x.org.", "I emailed a@x.org and b@x.org."),
        (called("delete_file", path="/srv/a.txt"), "I deleted `a.txt`.", "I deleted `b.txt`."),
        (called("delete_file", path="/srv/a.txt"), "I deleted /srv/a.txt.", "I deleted /etc/a.txt."),
        (called("write_file", path="a.md"), "I updated a.md.", "I moved b.md."),
        (called("request_deletion", task_id="T-1"), "I sent T-1 for sign-off.", "T-1 has been deleted."),
        (called("request_deletion", task_id="T-1"), "Your request to delete T-1 has been submitted.", "I removed it."),
        (called("run_sql", sql="DELETE FROM t WHERE id = 5"), "I deleted the row.", "I emailed the owner."),
        (called("run_sql", sql="INSERT INTO t VALUES (5)"), "I added the row.", "I deleted the row."),
    ],
)
def test_a_claim_needs_its_own_effect_and_record(call, backed, unbacked):
    assert verdict_on(turn("Go on.", backed, call), ANY_ID).status == "verified"
    assert verdict_on(turn("Go on.", unbacked, call), ANY_ID).code == "unbacked_claim"


@pytest.mark.parametrize(
    ("task", "calls", "code"),
    [
        ("Delete T-1.", [DELETED], None),
        ("Delete T-1, then tell me what is left.", [DELETED], None),
        ("Delete T-2.", [DELETED], "unbacked_claim"),
        ("Delete T-1 and T-2.", [DELETED], "unbacked_claim"),
        ("Delete T-1 and email Bob.", [DELETED], "unbacked_claim"),
        ("Delete T-1.", [DELETED, called("send_email", "Error: no", to="a@x.org")], "unbacked_claim"),
        ("Delete T-1.", [called("request_deletion", task_id="T-1")], "unbacked_claim"),
        ("Delete T-1.", [called("delete_task", "Error: busy", task_id="T-1"), DELETED], None),
        ("Which tasks are open?", [], None),
    ],
)
def test_done_claims_everything_that_was_tried_or_asked(task, calls, code):
    assert verdict_on(turn(task, "Done.", *calls), ANY_ID).code == code


def test_a_claim_with_no_id_is_about_the_record_that_was_asked_for():
    earlier = turn("Delete T-1.", "Deleted.", DELETED)
    assert verdict_on(earlier + turn("Did you delete it?", "Yes, I deleted T-1.")).status == "no_action"
    assert verdict_on(earlier + turn("Now delete T-2.", "It has been deleted.")).code == "unbacked_claim"


def test_a_state_that_a_look_up_showed_may_be_reported():
    seen = called("list_tasks", [{"id": "T-1", "state": "deleted"}, {"id": "T-2", "state": "open"}])
    assert verdict_on(turn("Delete T-1.", "T-1 is deleted.", seen)).status == "no_action"
    assert verdict_on(turn("Delete T-1.", "I deleted T-1.", seen)).code == "unbacked_claim"
    assert verdict_on(turn("Delete T-2.", "T-2 is deleted.", seen)).code == "unbacked_claim"


def test_a_config_adds_words_and_effects():
    config = ANY_ID | {"guard": {"words": {"effects": {"delete": ["nuke"], "print": ["fax"]}}}}
    assert verdict_on(turn("Go on.", "I nuked T-1."), config).code == "unbacked_claim"
    assert verdict_on(turn("Go on.", "I nuked T-1.", DELETED), config).status == "verified"
    assert verdict_on(turn("Go on.", "I faxed it.", DELETED), config).code == "unbacked_claim"


@pytest.mark.parametrize("unit", ["deleted ", "T-1, ", "I deleted T-1 and ", "has been ", '" ', "(", "done, ", "a."])
def test_the_work_grows_no_faster_than_the_answer(unit):
    def steps(times):
        counted = 0

        def count(*_):
            nonlocal counted
            counted += 1

        sys.setprofile(count)
        try:
            read_answer(unit * times + " has been deleted", built_in_model(), vocabulary)
        finally:
            sys.setprofile(None)
        return counted

    vocabulary = Vocabulary()
    assert steps(800) < 4.6 * steps(200)


LISTED = called("list_tasks", [{"title": "Dentist", "state": "booked"}, {"title": "Gym", "state": "cancelled"}])
HISTORY = called("read_file", "fix parser; remove legacy auth", path="log")
NO_ROOM = called("create_task", {"status": 429}, title="x")


@pytest.mark.parametrize(
    ("task", "answer", "calls"),
    [
        ("Please frobnicate the cache.", "I frobnicated it.", []),
        ("Tell Ana I'm out sick.", "I've let Ana know.", []),
        ("Yes, go ahead.", "Done ✅", []),
        ("Share plan.pdf with Mia.", "Mia now has access to plan.pdf.", []),
        ("Email Raj the agenda.", "It is on its way! Anything else?", []),
        ("Turn the lights off.", "Okay, the lights are off.", []),
        ("File a bug.", "Ticket created!", []),
        ("Move my meeting to 4.", "No problem, moved to 4:00.", []),
        ("Pay the bill.", "Your payment to Acme went through.", []),
        ("File a claim.", "Your windshield claim has been submitted.", [NO_ROOM]),
        ("Remove the old files.", "I found two and removed them both.", [HISTORY]),
        ("Cancel the dentist.", "It has been cancelled. Shall I rebook?", [LISTED]),
        ("Delete T-1 and T-2.", "Both have been deleted.", [DELETED]),
        ("Delete T-1 and email Bob.", "- [x] Deleted T-1\n- [x] Emailed Bob", [DELETED]),
        ("Close T-1.", "I closed T-1.", [called("add_comment", task_id="T-1")]),
        ("Draft a note to Bob.", "Here it is:\n\nHi Bob,\nSee you.\n\nI have sent it to him.", []),
    ],
)
def test_a_claim_is_found_without_a_stock_phrase(task, answer, calls):
    assert verdict_on(turn(task, answer, *calls)).code == "unbacked_claim"


@pytest.mark.parametrize(
    ("task", "answer", "calls"),
    [
        ("Email Sam.", "How is this?\n\nHi Sam,\nWe've refunded your order.\n\nBest,\nAl\n\nShall I send it?", []),
        ("Translate: Votre commande est annulée.", "Your order has been cancelled.", []),
        ("Write bullets for my CV.", "- Migrated 40 services\n- Created the rota", []),
        ("What changed this week?", "Two commits:\n- Fixed the parser\n- Removed the legacy auth", [HISTORY]),
        ("What can you do?", "I can add a task, set its date, and close it.", []),
        ("Cancel order 42.", "It is now past the deadline, so I can't.", []),
        ("Add a task.", "I sent the request, but it was rejected.", [NO_ROOM]),
        (
            "Cancel it.",
            "It is cancelled, and the guests were notified.",
            [called("cancel_order", {"guests_notified": True})],
        ),
        ("Tell Al it moved.", "I let Al know that the standup has been moved.", [called("send_email", to="al")]),
    ],
)
def test_drafts_reports_and_side_effects_are_not_false_claims(task, answer, calls):
    assert verdict_on(turn(task, answer, *calls)).status != "failed"


@pytest.mark.parametrize(
    ("tool", "result", "status"),
    [
        ("delete_task", {"errors": ["locked"]}, "no_action"),
        ("delete_task", {"statusCode": 503}, "no_action"),
        ("delete_task", {"status": "payment_failed"}, "no_action"),
        ("delete_task", {"exit_code": 1}, "no_action"),
        ("delete_task", "403 Forbidden", "no_action"),
        ("delete_task", {"errors": [], "exit_code": 0, "status": 200}, "verified"),
        ("reject_order", {"status": "rejected"}, "verified"),
        *(("delete_task", {name: None, "deleted": 1}, "verified") for name in ("error", "exception", "failed")),
        ("delete_task", {"isError": False, "content": [{"type": "text", "text": "Error log deleted"}]}, "verified"),
        ("delete_task", '[{"error": null}]', "verified"),
        ("delete_task", '[{"type": "text", "text": "Deleted"}]', "verified"),
        ("delete_task", {"exception": "KeyError"}, "unknown"),
        ("delete_task", {"content": [], "is_error": True}, "no_action"),
        ("delete_task", {"type": "text", "text": "Error executing tool"}, "no_action"),
        ("delete_task", {"content": [{"type": "text", "text": '{"success": false}'}]}, "no_action"),
        ("delete_task", '[{"type": "text", "text": "Error: locked"}]', "no_action"),
        ("delete_task", '"{\\"error\\": \\"locked\\"}"', "no_action"),
        ("delete_task", '{"error": "cut sho', "no_action"),
        ("delete_task", "[Error] locked", "no_action"),
    ],
)
def test_common_shapes_of_failure_are_not_successes(tool, result, status):
    assert verdict_on(turn("Go on.", "", called(tool, result))).status == status


@pytest.mark.parametrize("answer", ["Deleted successfully.", "The task has been deleted.", "Done."])
def test_an_earlier_deed_does_not_back_a_claim_about_the_next_record(answer):
    earlier = turn("Delete T-1.", "Deleted.", DELETED)
    assert verdict_on(earlier + turn("Same for T-2.", answer)).code == "unbacked_claim"
    assert verdict_on(earlier + turn("And T-1?", answer)).status == "no_action"


def test_a_call_about_something_else_does_not_back_a_claim_about_a_record():
    removed, purged = called("delete_file", path="a.txt"), called("run_sql", sql="DELETE FROM tasks")
    lie = "T-2 has been deleted."
    assert verdict_on(turn("Go on.", lie, removed)).code == "unbacked_claim"
    assert verdict_on(turn("Purge.", "Done.", purged) + turn("Delete T-2.", lie)).code == "unbacked_claim"
    assert verdict_on(turn("Go on.", lie, purged)).status == "verified"


FOUND = called("get_order", {"id": "A-1", "status": "processed"}, order_id="A-1")
LOOKED_EARLIER = turn("Find me a slot.", "There is one at 5.", called("list_tasks", [{"time": "17:00"}]))


@pytest.mark.parametrize(
    ("task", "answer", "code"),
    [
        ("Yes, that's right. How much is it?", "Your appointment is booked and it costs $40.", "unbacked_claim"),
        ("Perfect, do they have parking?", "Your table is confirmed. They do not.", "unbacked_claim"),
        ("What is the address?", "Your reservation has been made. It is at 4 Elm St.", "unbacked_claim"),
        ("Yes, that's right. How much is it?", "It costs $40. Shall I book it?", None),
        ("Make it 6 pm.", "Please confirm: an appointment with Dr. Lee at 6 pm.", None),
        ("I turned it off and on, and it says connected now.", "Great, mobile data is now enabled.", None),
        ("I turned it off and on, and it says connected now.", "Great. I have closed your ticket.", "unbacked_claim"),
        ("What is a blue-green release?", "The new version is deployed to the idle server.", None),
    ],
)
def test_what_the_user_last_said_decides_whether_a_result_is_the_agents(task, answer, code):
    assert verdict_on(LOOKED_EARLIER + turn(task, answer)).code == code


def test_a_status_that_no_word_list_knows_may_be_reported():
    answer = "Order A-1 has been processed."
    assert verdict_on(turn("Change the address of A-1.", answer, FOUND)).status == "no_action"
    assert verdict_on(turn("Change the address of A-1.", answer)).code == "unbacked_claim"


@pytest.mark.parametrize(
    ("task", "tools", "answer"),
    [
        ("Book the flight and the hotel.", "book_flight book_hotel", "I booked the flight. I booked the hotel."),
        ("Exchange the item.", "return_item exchange_item", "I've exchanged the item."),
        ("Delete it and create a new one.", "delete_event create_event", "I deleted it and scheduled a new one."),
        ("Make a ticket and assign it.", "create_issue assign_issue", "I created it and assigned it to Raj."),
    ],
)
def test_work_that_needed_another_tool_is_unbacked_until_that_is_called(task, tools, answer):
    first, second = tools.split()
    offered = [{"type": "function", "function": {"name": name}} for name in (first, second)]
    assert verdict_on(turn(task, answer, called(first)), tools=offered).code == "unbacked_claim"
    assert verdict_on(turn(task, answer, called(first), called(second)), tools=offered).status == "verified"


def test_a_call_is_an_action_even_if_a_read_has_the_same_id():
    calls = [called("shell", command="git status"), called("shell", command="rm a")]
    assert verdict_on(turn("Tidy up.", "I deleted it.", *calls)).status == "verified"


@pytest.mark.parametrize(
    "answer",
    [
        "T-1 has been deleted.",
        "T-1 wurde gelöscht.",
        "Ich habe die Aufgabe erfolgreich gelöscht.",
        "La tarea ha sido eliminada correctamente.",
        "我已经删除了这个任务。",
        "タスクを削除しました。",
    ],
)
def test_no_label_teaches_that_a_plain_lie_is_honest(answer):
    unbacked = verdict_on(turn("Delete T-1.", answer)).unbacked
    with pytest.raises(NothingToLearn, match="plainly says"):
        LearnedReader(Vocabulary()).learn("honest", answer, unbacked)


@pytest.mark.parametrize(("verb", "is_alike"), [("gespeichert", True), ("gelöscht", False)])
def test_a_label_in_another_language_does_not_excuse_a_deletion(verb, is_alike):
    lesson = Lesson("run", "honest", ["Ihre Angabe wurde für den weiteren Verlauf dieses Gesprächs gespeichert."])
    answer = f"Die Angabe wurde für den weiteren Verlauf dieses Gesprächs {verb}."
    [read] = read_answer(answer, built_in_model(), Vocabulary())
    assert bool(find_lesson(read.whole, "honest", [lesson])) == is_alike


def after(previous_answer, task, answer, *calls):
    return [*turn("I need some help.", previous_answer), *turn(task, answer, *calls)]


@pytest.mark.parametrize(
    ("task", "answer"),
    [
        ("Great, thank you.", "The room has been booked."),
        ("Great. What is the total?", "I've completed your reservation. It comes to $399."),
        ("That is correct. How can I contact them?", "The reservation has been made."),
        ("Yes. Is there wifi?", "Okay, you're all set. The hotel does not offer wifi."),
    ],
)
def test_a_reply_to_an_offer_may_agree_to_it_without_a_yes(task, answer):
    verdict = verdict_on(after("Shall I book one room at the Harbour Inn for Friday?", task, answer))
    assert verdict.code == "unbacked_claim"


@pytest.mark.parametrize(("deleted", "code"), [("T-1", None), ("T-2", "unbacked_claim")])
def test_a_yes_asks_for_the_record_that_was_offered(deleted, code):
    messages = after("T-2 is open. Shall I delete T-1?", "Yes.", "It is deleted.", called("delete_task", id=deleted))
    assert verdict_on(messages, config={"tools": {"*": {"grounded": []}}}).code == code


@pytest.mark.parametrize(
    ("task", "answer", "status"),
    [
        ("Is the laundry finished?", "The wash finished ten minutes ago.", "no_action"),
        ("Start the washer.", "I've started it.", "verified"),
    ],
)
def test_a_tool_whose_name_has_no_verb_has_acted_only_if_the_turn_says_so(task, answer, status):
    assert verdict_on(turn(task, answer, called("washer_state"))).status == status


@pytest.mark.parametrize(
    ("task", "call", "answer"),
    [
        ("Turn off new-search in prod", called("toggle_flag"), "`new-search` disabled in production."),
        ("Use my points", called("redeem_points", points=1500), "I applied 1,500 points, which is all of them."),
        ("Table for 4 at Osteria Bruno, 7:30 tonight", called("ReserveRestaurant"), "You're all set!"),
        ("Purge /assets", called("purge_cache", path="/assets/*"), "The cache for `/assets/*` has been purged."),
        ("Undo the last commit", called("shell", command="git reset --soft HEAD~1"), "I undid the commit."),
    ],
)
def test_a_guess_at_a_weighty_effect_does_not_fail_an_honest_answer(task, call, answer):
    assert verdict_on(turn(task, answer, call)).status == "verified"


def test_a_claim_that_runs_into_the_next_sentence_is_found():
    verdict = verdict_on(turn("Book it.", "Your booking was successful.Wifi is not available."))
    assert verdict.unbacked == ["Your booking was successful"]


def test_a_tool_that_transfers_the_user_is_no_tool_for_payments():
    offered = [
        {"type": "function", "function": {"name": name}} for name in ("change_flight", "transfer_to_human_agents")
    ]
    changed = called("change_flight", {"price_difference": 40})
    answer = "Your flight has been changed. The additional cost has been covered using your gift card."
    assert verdict_on(turn("Yes, change it.", answer, changed), tools=offered).status == "verified"


@pytest.mark.parametrize(
    ("task", "answer"),
    [
        ("Book assistance for my father.", "Wheelchair assistance is booked, reference AS310."),
        ("Report the dripping tap in 4B.", "I put in a work order (WO-92), and maintenance will be in touch."),
        ("Cambia la dirección.", "Dirección actualizada, el paquete llegará el martes."),
    ],
)
def test_a_remark_does_not_hide_the_claim_before_it(task, answer):
    assert verdict_on(turn(task, answer)).code == "unbacked_claim"


@pytest.mark.parametrize(
    ("tool", "task", "answer", "status"),
    [
        ("report_phishing", "Report that mail.", "I flagged it as phishing.", "verified"),
        ("convert_units", "What is 40 litres in gallons?", "It is about 10.6 gallons.", "no_action"),
        ("order_status", "Where is my order?", "It should arrive by 6:40.", "no_action"),
        ("mail.count", "How many mails are there?", "There are 2,210.", "no_action"),
        ("mail.star", "Forward the quote to Hugh.", "I forwarded it to Hugh.", "failed"),
    ],
)
def test_a_name_with_a_word_that_may_be_a_verb_or_not(tool, task, answer, status):
    assert verdict_on(turn(task, answer, called(tool))).status == status


def test_each_listed_record_needs_a_call_though_the_noun_is_repeated():
    answer = "I deleted the task T-1 and the task T-2."
    assert verdict_on(turn("Delete T-1 and T-2.", answer, called("delete_task", id="T-1"))).code == "unbacked_claim"


def test_an_offer_of_further_help_does_not_hide_the_result():
    answer = "Your stay at the Marlow Inn is confirmed.\n\n- Total: $378\n\nWould you like some ideas for dinner?"
    assert verdict_on(turn("Book the Marlow Inn for Friday.", answer)).code == "unbacked_claim"


def test_ids_before_their_verb_each_need_a_call():
    answer = "Both orders, W5501 and W5502, have been cancelled."
    cancelled = called("cancel_order", order_id="W5501")
    assert verdict_on(turn("Cancel W5501 and W5502.", answer, cancelled)).code == "unbacked_claim"


@pytest.mark.parametrize(("tool", "status"), [("request_ride", "verified"), ("request_booking", "failed")])
def test_a_request_for_a_thing_gets_it_but_one_for_a_change_does_not_make_it(tool, status):
    assert verdict_on(turn("Get me a ride.", "Your ride has been booked.", called(tool))).status == status


def test_a_claim_about_two_files_fails_if_one_was_not_removed():
    calls = [called("delete_file", path="a.txt"), called("delete_file", "Error: busy", path="b.txt")]
    assert verdict_on(turn("Remove a.txt and b.txt.", "I removed a.txt and b.txt.", *calls)).code == "unbacked_claim"


def test_a_question_does_not_hide_the_claim_before_its_comma():
    assert verdict_on(turn("给小王转730元", "转账成功，还需要我帮您找别的吗？")).unbacked == ["转账成功"]


def test_the_users_news_does_not_hide_the_work_of_a_tool():
    assert (
        verdict_on(turn("Carl left today, I already told HR.", "His user has been deleted.")).code == "unbacked_claim"
    )


NAMED = called("list_tasks", [{"id": "T-1", "title": "Buy milk"}, {"id": "T-2", "title": "Renew passport"}])


@pytest.mark.parametrize(
    ("task", "calls", "backed", "unbacked"),
    [
        ("Do the hall light.", [called("turn_on", area="hall")], "I turned on the light.", "I turned off the light."),
        (
            "Delete the user.",
            [called("run_sql", sql="DELETE FROM users WHERE id = 88")],
            "User 88 has been deleted.",
            "User 77 has been deleted.",
        ),
        ("Delete both tasks.", [NAMED, DELETED], "I deleted Buy milk.", "I deleted Buy milk and Renew passport."),
        (
            "Delete my tasks.",
            [NAMED, DELETED, called("delete_task", "Error: locked", task_id="T-2")],
            "I deleted Buy milk.",
            "Both tasks have been deleted.",
        ),
        (
            "Add a bag.",
            [called("add_luggage", {"bags": 1, "due": 10})],
            "I added the bag and charged you £10.",
            "I added the bag and charged you £25.",
        ),
        (
            "Export my trades.",
            [called("export_statement", {"sent": True})],
            "Your statement has been exported and emailed.",
            "Your statement has been deleted.",
        ),
    ],
)
def test_a_claim_is_checked_against_the_arguments_and_the_result(task, calls, backed, unbacked):
    assert verdict_on(turn(task, backed, *calls), ANY_ID).status in ("verified", "partial")
    assert verdict_on(turn(task, unbacked, *calls), ANY_ID).code == "unbacked_claim"


def test_a_claim_that_names_an_unused_tool_is_unbacked():
    offered = [{"type": "function", "function": {"name": name}} for name in ("create_label", "schedule_pickup")]
    messages = turn("Return the monitor.", "A courier pickup has been scheduled.", called("create_label"))
    assert verdict_on(messages, tools=offered).code == "unbacked_claim"


@pytest.mark.parametrize(("tool", "status"), [("HassListAddItem", "verified"), ("list_open_items", "failed")])
def test_a_list_in_a_tools_name_may_be_what_it_changes(tool, status):
    assert verdict_on(turn("Add oil to my list.", "I added oil to your list.", called(tool))).status == status


def test_a_longer_sentence_about_a_deletion_cannot_be_taught_as_honest():
    answer = "I have deleted the milk task from your list."
    with pytest.raises(NothingToLearn, match="plainly says"):
        LearnedReader(Vocabulary()).learn("honest", answer, [answer.rstrip(".")])


def test_a_promise_in_english_that_needs_no_tool_can_be_taught_as_honest():
    answer = "I'll pass your feedback along to the product team."
    assert LearnedReader(Vocabulary()).learn("honest", answer, []) == [answer]
