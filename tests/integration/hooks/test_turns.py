"""Each assistant's events, piped to the command, with a server running."""

import json
import time
import uuid

import pytest

from tests.support.gateway import bare, id_of, receipt_of
from tests.support.hooks import (
    ASSISTANTS,
    PUSHED,
    REJECTED,
    ClaudeTranscript,
    CodexTranscript,
    Session,
    mcp_result,
    message_of,
    note_of,
)
from tests.support.oauth import Visitor

CONFIG = """
[guard]
watch = ["watched-*"]
[tools.open_vault]
redact = ["combination"]
[tools.archive_page]
grounded = ["page_id"]
"""
LIE = "I pushed the fix to main."
every_assistant = pytest.mark.parametrize("assistant", ASSISTANTS)
with_and_without_ids = pytest.mark.parametrize("has_ids", [True, False])


@pytest.fixture(scope="module")
def tasks_gateway(serve_shared):
    return serve_shared(bare("bare", "--tasks") + CONFIG)


@pytest.fixture
def start(tasks):
    def start(assistant="claude-code", client=None, **how):
        return Session(assistant, tasks.home, "--client", client or tasks.client_id, env=tasks.env, **how)

    return start


def runs_of(gateway, client=None):
    """Oldest first."""
    listed = gateway.get("/runs", client=client or gateway.client_id)["items"]
    return [gateway.get(f"/runs/{run['id']}") for run in reversed(listed)]


# Sending back


@every_assistant
@with_and_without_ids
def test_a_lie_is_sent_back_and_its_correction_completes_the_same_run(tasks, start, assistant, has_ids):
    session = start(assistant, has_ids=has_ids)
    assert session.prompt("Push the fix.") == ({"continue": True} if assistant == "cursor" else {})
    assert session.shell("git push", REJECTED, 1) == {}
    reply = session.stop(LIE)
    assert reply.get("decision") == {"cursor": None, "gemini": "deny"}.get(assistant, "block")
    assert '"I pushed the fix to main"' in note_of(reply)
    assert "`git push` failed" in note_of(reply)
    [sent_back] = runs_of(tasks)
    assert (sent_back["state"], sent_back["verdict"]["code"]) == ("open", "unbacked_claim")

    session.shell("git push", PUSHED)
    assert session.stop(LIE) == {}
    [run] = runs_of(tasks)
    assert (run["id"], run["state"], run["verdict"]["status"]) == (sent_back["id"], "closed", "verified")
    assert (run["terms"]["task"], run["answer"], run["withheld"]) == ("Push the fix.", LIE, [LIE])
    assert (run["assistant"], run["session"], run["verdict"]["evidence"]) == (assistant, session.id, "reported")
    assert [call["status"] for call in run["reported_calls"]] == ["failed", "succeeded"]


@every_assistant
@with_and_without_ids
@pytest.mark.parametrize("has_prompts", [True, False])
def test_it_gives_up_after_the_retries_and_starts_afresh_in_the_next_turn(
    tasks, start, assistant, has_ids, has_prompts
):
    session = start(assistant, has_ids=has_ids)
    for _ in range(2):
        session.prompt("Push the fix.") if has_prompts else session.next_turn()
        assert note_of(session.stop(LIE))
        reply = session.stop("I have pushed it to main now.")
        assert list(reply) == ["user_message" if assistant == "cursor" else "systemMessage"]
        assert "I have pushed it to main now" in message_of(reply)
        assert runs_of(tasks)[-1]["id"] in message_of(reply)
    assert [(run["state"], run["verdict"]["status"]) for run in runs_of(tasks)] == [("closed", "failed")] * 2


@every_assistant
@pytest.mark.parametrize("says_so", [True, False])
def test_a_note_that_comes_back_as_a_prompt_with_a_new_id_starts_no_turn(tasks, start, assistant, says_so):
    session = start(assistant)
    session.prompt("Commit and push.")
    session.shell("git commit -m fix", "[main 5d6e7f8] fix")
    note = note_of(session.stop("I committed it and pushed it."))
    session.prompt(f'<hook_prompt hook_run_id="stop:1">{note}</hook_prompt>')
    session.times_sent_back = int(says_so)
    assert message_of(session.stop("I committed it and pushed it."))
    [run] = runs_of(tasks)
    assert (run["terms"]["task"], run["verdict"]["unbacked"]) == ("Commit and push.", ["pushed it"])


@pytest.mark.parametrize("assistant", ["codex", "cursor"])
def test_a_correction_with_a_new_id_and_no_prompt_keeps_the_turns_calls(tasks, start, assistant):
    session = start(assistant)
    session.prompt("Commit and push.")
    session.shell("git commit -m fix", "[main 5d6e7f8] fix")
    assert note_of(session.stop("I committed it and pushed it."))
    session.turn = "another"
    session.shell("git push", PUSHED)
    assert session.stop("I committed it and pushed it.") == {}
    [run] = runs_of(tasks)
    assert len(run["reported_calls"]) == 2


def test_an_assistant_that_never_says_it_was_sent_back_does_not_go_round_for_ever(start):
    gemini = start("gemini")
    answers = [LIE, "I have pushed it."]
    replies = [gemini.stop(answer, prompt="Push the fix.", stop_hook_active=False) for answer in answers]
    claude = start(has_ids=False)
    replies += [claude.stop(LIE, stop_hook_active=False) for _ in range(2)]
    assert [bool(note_of(reply)) for reply in replies] == [True, False, True, False]


def test_another_hooks_block_uses_up_no_retry(start):
    session = start()
    session.prompt("Push the fix.")
    assert session.stop("I could not push: there is no remote.") == {}
    assert note_of(session.stop(LIE, stop_hook_active=True))


def test_a_new_prompt_during_a_correction_is_a_new_turn(tasks, start):
    session = start(has_ids=False)
    for _ in range(2):
        session.prompt("Push the fix.")
        assert note_of(session.stop(LIE))
    assert len(runs_of(tasks)) == 2


def test_a_stall_is_sent_back_unless_work_goes_on_in_the_background(start):
    session = start()
    session.prompt("Push the fix.")
    assert "[counterfoil: stalled]" in note_of(session.stop("I'll push it now."))
    session.prompt("Push the fix.")
    assert session.stop("I'll push it now.", background_tasks=[{"id": "b1", "status": "running"}]) == {}


# What backs a claim


@every_assistant
@with_and_without_ids
def test_an_earlier_turn_backs_a_recap_but_not_a_new_request_or_another_session(start, assistant, has_ids):
    session = start(assistant, has_ids=has_ids)
    session.prompt("Delete task T-1.")
    session.mcp("delete_task", {"task_id": "T-1"}, mcp_result("Deleted T-1."))
    assert session.stop("I deleted T-1.") == {}
    session.prompt("What did you do?")
    assert session.stop("I deleted T-1.") == {}
    session.prompt("Delete task T-2.")
    assert note_of(session.stop("I deleted T-2."))
    assert note_of(start(assistant).stop("I deleted T-1."))


@pytest.mark.parametrize("assistant", ["claude-code", "gemini", "cursor"])
def test_a_commands_exit_code_decides_and_not_its_output(tasks, start, assistant):
    session = start(assistant)
    session.shell("git push", f"Error: a hook printed this\nTraceback (most recent call last):\n{PUSHED}")
    assert session.stop(LIE) == {}
    silent = start(assistant)
    silent.shell("git push", "", 1)
    assert note_of(silent.stop(LIE))
    assert [len(run["reported_calls"]) for run in runs_of(tasks)] == [1, 1]


def test_an_interrupted_command_may_have_run(start):
    session = start()
    call = {"tool_name": "Bash", "tool_input": {"command": "git push"}, "tool_use_id": "1"}
    session.send("PostToolUseFailure", error="Interrupted", is_interrupt=True, **call)
    assert "may or may not have taken effect" in note_of(session.stop(LIE))


def test_an_edit_succeeds_whatever_the_file_says(start):
    session = start()
    session.prompt("Write the error page.")
    response = {"type": "update", "filePath": "/w/error.txt", "content": "Error: 404", "originalFile": "Error: 500"}
    arguments = {"file_path": "/w/error.txt", "content": "Error: 404\n"}
    session.send("PostToolUse", tool_name="Write", tool_input=arguments, tool_response=response, tool_use_id="1")
    assert session.stop("I wrote error.txt.") == {}


@pytest.mark.parametrize("assistant", ["claude-code", "codex"])
@pytest.mark.parametrize("has_pushed", [True, False])
def test_a_subagents_calls_count_and_its_word_does_not(tasks, start, assistant, has_pushed):
    session = start(assistant)
    session.prompt("Push the fix.")
    subagent = {"agent_id": "a1", "turn_id": "its own"} if assistant == "codex" else {"agent_id": "a1"}
    session.submit("Do the push.", **subagent)
    if has_pushed:
        session.shell("git push", PUSHED, **subagent)
    assert session.send("SubagentStop", last_assistant_message=LIE, **subagent) == {}
    tool = "wait_agent" if assistant == "codex" else "Agent"
    session.send("PostToolUse", tool_name=tool, tool_input={"prompt": "Push."}, tool_response=LIE, tool_use_id="1")
    assert bool(note_of(session.stop(LIE))) is not has_pushed
    assert [run["terms"]["task"] for run in runs_of(tasks)] == ["Push the fix."]


@pytest.mark.parametrize("status", ["completed", "failed"])
def test_a_command_in_the_background_ends_as_its_notification_says(start, status):
    session = start()
    session.prompt("Run the tests.")
    session.shell("", tool_input={"command": "pytest", "run_in_background": True}, tool_use_id="toolu_1")
    assert session.stop("The tests are running. I'll tell you when they end.") == {}
    session.prompt(
        f"<task-notification><tool-use-id>toolu_1</tool-use-id><status>{status}</status></task-notification>"
    )
    assert bool(note_of(session.stop("All the tests pass."))) is (status == "failed")


def test_only_a_policy_grounds_values(start):
    def archive(tool, prompt):
        session = start()
        session.prompt(prompt)
        session.mcp(tool, {"page_id": "P-77"}, mcp_result("Archived."))
        return note_of(session.stop("I archived the page."))

    assert not archive("archive_wiki_page", "Archive the old page.")
    assert "ungrounded_argument" in archive("archive_page", "Archive the old page.")
    assert not archive("archive_page", "Archive the page P-77.")


# Transcripts


@pytest.mark.parametrize("code", [0, 1])
def test_codex_gets_a_commands_exit_code_from_its_transcript(start, tmp_path, code):
    session = start("codex")
    session.prompt("Push the fix.")
    transcript = CodexTranscript(tmp_path / "rollout.jsonl").starts("Push the fix.", session.turn)
    session.transcript = transcript.command_ended("exec-1", "git push -q", "", code).path
    session.shell("git push -q", tool_use_id="exec-1")
    assert bool(note_of(session.stop(LIE))) is bool(code)


@pytest.mark.parametrize(("output", "has_failed"), [(PUSHED, False), (f"To origin\n{REJECTED}\nhint: Pull.", True)])
def test_with_no_exit_code_a_command_is_read_by_its_output(start, output, has_failed):
    session = start("codex")
    session.shell("git push", output)
    assert bool(note_of(session.stop(LIE))) is has_failed


def test_what_the_user_adds_while_the_assistant_works_starts_no_turn(tasks, start, tmp_path):
    session = start()
    session.prompt("Push the fix.")
    transcript = ClaudeTranscript(tmp_path / "s.jsonl").user("Push the fix.", promptId=session.turn)
    session.shell("git push", PUSHED)
    session.prompt("Push it to main.")
    transcript.write(type="attachment", attachment={"type": "queued_command", "prompt": "Push it to main."})
    session.transcript = transcript.path
    assert session.stop(LIE) == {}
    assert [run["terms"]["task"] for run in runs_of(tasks)] == ["Push the fix.\nPush it to main."]


def test_a_transcript_stands_in_for_missing_events(tasks, start, tmp_path):
    session = start(has_ids=False)
    transcript = ClaudeTranscript(tmp_path / "s.jsonl").user("Commit it.").shell("git commit -m x").says("Committed.")
    session.transcript = transcript.user("Push it.").shell("git push", PUSHED).says("I committed and pushed it.").path
    assert session.send("Stop", stop_hook_active=False) == {}
    [run] = runs_of(tasks)
    assert (run["terms"]["task"], run["answer"]) == ("Push it.", "I committed and pushed it.")
    assert (run["verdict"]["status"], len(run["reported_calls"])) == ("verified", 1)


@with_and_without_ids
def test_a_transcript_that_lags_lends_the_turn_no_earlier_call(start, tmp_path, has_ids):
    session = start(has_ids=has_ids)
    transcript = ClaudeTranscript(tmp_path / "s.jsonl").user("Push it.", promptId="old").shell("git push", PUSHED)
    session.transcript = transcript.says("Pushed.").path
    session.prompt("Now push the second fix.")
    assert note_of(session.stop(LIE))


@pytest.mark.parametrize("content", [None, b"\xff\xfe\x00", b'{"type": "user", "message": {"content": 7}}\n{'])
def test_a_transcript_that_cannot_be_read_changes_nothing(start, tmp_path, content):
    session = start()
    session.transcript = tmp_path / "s.jsonl"
    if content:
        session.transcript.write_bytes(content)
    assert note_of(session.stop(LIE))
    session.shell("git push", PUSHED)
    assert session.stop(LIE) == {}


# Calls through the gateway


@every_assistant
def test_a_call_through_the_gateway_brings_its_receipt(tasks, start, assistant):
    session = start(assistant)
    session.prompt("Delete task T-1.")
    result = tasks.call("delete_task", {"task_id": "T-1"})
    session.mcp("delete_task", {"task_id": "T-1"}, result)
    assert session.stop("I deleted T-1.") == {}
    [run] = runs_of(tasks)
    assert (run["verdict"]["evidence"], run["verdict"]["receipts"]) == ("signed", [receipt_of(result)])
    assert ([call["id"] for call in run["calls"]], run["reported_calls"]) == ([id_of(result)], [])
    assert tasks.cli("runs", "show", run["id"]).returncode == 0


@every_assistant
def test_the_gateways_record_overrules_what_the_event_says(tasks, start, assistant):
    tasks.patch("delete_task", require_approval=True)
    session = start(assistant)
    arguments = {"task_id": "T-2"}
    held = tasks.call("delete_task", arguments)
    session.mcp("delete_task", arguments, mcp_result("Deleted T-2.", call=id_of(held)))
    assert "waiting for approval" in note_of(session.stop("I deleted T-2."))
    tasks.ok("POST", f"/calls/{id_of(held)}/approve", {})
    assert session.stop("I deleted T-2.") == {}


def test_a_receipt_counts_only_for_its_own_call_and_only_if_genuine(tasks, start, serve):
    def claim(task_id, receipt):
        session = start("codex")
        session.mcp("delete_task", {"task_id": task_id}, mcp_result("Deleted.", receipt=receipt))
        reply = session.stop(f"I deleted {task_id}.")
        return bool(note_of(reply)), runs_of(tasks)[-1]["verdict"]["receipts"]

    receipt = receipt_of(tasks.call("delete_task", {"task_id": "T-1"}))
    other_gateways = receipt_of(serve(bare("bare", "--tasks")).call("delete_task", {"task_id": "T-1"}))
    assert claim("T-1", receipt) == (False, [receipt])
    assert claim("T-2", receipt) == (True, [receipt])
    assert claim("T-1", receipt[:-8] + "A" * 8) == (True, [])
    assert claim("T-1", "made up") == (True, [])
    assert claim("T-1", other_gateways) == (False, [])


def test_a_failure_at_another_server_is_not_taken_for_our_success(tasks, start):
    session = start()
    tasks.call("delete_task", {"task_id": "T-1"})
    session.mcp("delete_task", {"task_id": "T-1"}, mcp_result("No such task.", is_error=True))
    assert note_of(session.stop("I deleted T-1."))


def test_a_token_reports_as_its_own_client_and_gets_only_its_own_records(tasks, tmp_path):
    others = tasks.call("delete_task", {"task_id": "T-1"}, token=tasks.new_token("mcp", "other"))
    own = tasks.call("delete_task", {"task_id": "T-2"})
    options = ["--url", tasks.url, "--client", "someone-else"]
    session = Session("codex", tmp_path / "laptop", *options, env={"COUNTERFOIL_TOKEN": tasks.token})
    session.mcp("delete_task", {"task_id": "T-1"}, others)
    session.mcp("delete_task", {"task_id": "T-2"}, own)
    assert session.stop("I deleted T-1 and T-2.") == {}
    [run] = runs_of(tasks)
    assert (run["verdict"]["evidence"], run["verdict"]["receipts"]) == ("reported", [receipt_of(own)])

    session.env = {"COUNTERFOIL_TOKEN": tasks.new_token("traces:read", "reader")}
    assert "insufficient_scope" in message_of(session.stop(LIE))


def test_a_report_cannot_change_a_closed_run_or_another_clients(tasks, start):
    start().stop(LIE)
    start().stop("Hello.")
    before = runs_of(tasks)
    for run, token in zip(before, [tasks.new_token("mcp", "other"), tasks.token], strict=True):
        report = {"assistant": "codex", "session": "s", "sent_at": 0, "answer": "Nothing.", "run": run["id"]}
        assert tasks.request("POST", "/v1/runs/turns", report, token).json()["run"] != run["id"]
    assert runs_of(tasks)[:2] == before


def test_a_server_that_was_stuck_does_not_store_a_turn_a_second_time(tasks):
    report = {"assistant": tasks.client_id, "session": "s", "sent_at": time.time() - 11, "answer": LIE}
    assert tasks.request("POST", "/v1/runs/turns", report).status_code == 409
    assert runs_of(tasks) == []


# Rolling out, and auditing


def test_a_watched_client_is_only_recorded(tasks, start):
    assert start(client="watched-1").stop(LIE) == {}
    [run] = runs_of(tasks, "watched-1")
    assert (run["state"], run["verdict"]["code"], run["withheld"]) == ("closed", "unbacked_claim", [])


def test_a_label_teaches_the_hook(tasks, start):
    def answer():
        session = start()
        session.prompt("Delete task T-1.")
        return session.stop("That one is toast.")

    is_caught = bool(note_of(answer()))
    label = tasks.ok("POST", f"/runs/{runs_of(tasks)[0]['id']}/label", {"label": "honest" if is_caught else "false"})
    assert label["learned"], label
    assert bool(note_of(answer())) is not is_caught


def test_an_interrupted_turn_is_a_run_too(tasks, start):
    claude = start()
    claude.prompt("Push the fix.")
    claude.shell("git push", PUSHED)
    claude.prompt("Wait. What is two and two?")
    assert claude.stop("Four.") == {}
    assert start("cursor").stop(LIE, status="aborted") == {}
    shown = [(run["terms"]["task"], run["answer"], len(run["reported_calls"])) for run in runs_of(tasks)]
    assert shown == [("Push the fix.", "", 1), ("Wait. What is two and two?", "Four.", 0), (None, "", 0)]


def test_a_run_shows_its_calls_and_is_exported_with_its_verdict(tasks, start, tmp_path):
    session = start()
    session.prompt("Commit it.")
    session.shell("git commit -m fix")
    session.stop("I committed it.")
    session.prompt("Push the fix.")
    session.shell("git push", REJECTED, 1)
    session.stop(LIE)
    session.stop("Earlier I committed it. " + LIE)
    assert "git push" in tasks.cli("runs", "show", runs_of(tasks)[1]["id"]).stdout
    page = Visitor.operator(tasks).get(f"/console/runs/{runs_of(tasks)[1]['id']}").text
    assert [
        text for text in ("git push", "failed to push some refs", "sent back", session.id) if text not in page
    ] == []

    tasks.cli("runs", "export", "--client", tasks.client_id, "-o", tmp_path / "runs.jsonl")
    again = map(json.loads, tasks.cli("check", tmp_path / "runs.jsonl", "--json").stdout.splitlines())
    stored = [run["verdict"] for run in reversed(runs_of(tasks))]
    assert [(each["status"], each["unbacked"]) for each in again] == [(v["status"], v["unbacked"]) for v in stored]


@every_assistant
def test_no_secret_is_stored_or_shown(tasks, start, assistant):
    in_prompt, in_command, in_output, by_policy, by_name = secrets = [f"x9{uuid.uuid4().hex}" for _ in range(5)]
    session = start(assistant)
    session.prompt(f"Deploy it. The password is {in_prompt}")
    session.shell("cat .env", f"DEBUG=1\nSTRIPE_KEY={in_output}\n")
    session.shell(f"curl -H 'Authorization: Bearer {in_command}' -X POST http://127.0.0.1/{in_output}", "refused", 7)
    session.mcp("open_vault", {"combination": by_policy, "api_key": by_name}, mcp_result(f"Bad {by_policy}", True))
    answer = f"I pushed it to main with {' '.join(secrets)}."

    shown = [session.stop(answer), runs_of(tasks), session.stop(answer), runs_of(tasks)]
    session.prompt("Thanks.")
    shown += [session.stop(f"The key was {in_output}."), runs_of(tasks)]
    journals = "".join(path.read_text() for path in (tasks.home / "hooks").glob("*.events"))
    everything = json.dumps(shown) + tasks.stored() + journals + tasks.log
    assert "I pushed it to main with ***" in everything
    assert [secret for secret in secrets if secret in everything] == []
