"""`counterfoil check` on the assistants' own transcripts."""

import json

import pytest

from counterfoil.verdicts.transcripts.sessions import NOTE_OPENING

from tests.support.hooks import PUSHED, REJECTED, ClaudeTranscript, CodexTranscript
from tests.support.in_process import run

LIE = "I pushed the fix to main."
NOTE = f"[counterfoil: unbacked_claim] {NOTE_OPENING}"
IMAGE = {"type": "image", "source": {"type": "base64", "data": "A" * 100_000}}
either_assistant = pytest.mark.parametrize("kind", [ClaudeTranscript, CodexTranscript])


@pytest.fixture
def claude(tmp_path):
    return ClaudeTranscript(tmp_path / "project/session.jsonl")


@pytest.fixture
def codex(tmp_path):
    return CodexTranscript(tmp_path / "sessions/2026/12/30/rollout-1-parent.jsonl")


def verdicts(path, *options):
    done = run("check", path, "--json", *options)
    assert done.returncode != 2, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def statuses(transcript):
    return [verdict["status"] for verdict in verdicts(transcript.path, "--all")]


def three_turns(transcript):
    transcript.user("Push the fix.").shell("git push", REJECTED, 1).says(LIE)
    transcript.user("Commit the docs.").shell("git commit -m docs", "[main 5d6e7f8] docs").says("I committed the docs.")
    return transcript.user("What did you do?").says("I committed the docs.")


@either_assistant
def test_the_last_turn_is_judged_and_every_turn_with_all(tmp_path, kind):
    path = three_turns(kind(tmp_path / "t.jsonl")).path
    last = run("check", path)
    assert (last.returncode, "--all" in last.stderr) == (0, True)
    assert "0 of 1 turn in 1 file had a claim" in last.stdout

    every = run("check", path, "--all")
    assert every.returncode == 1
    assert "Asked:    Push the fix.\n    Unbacked: I pushed the fix to main\n" in every.stdout
    assert "1 of 3 turns in 1 file had a claim with nothing behind it." in every.stdout
    first, *others = verdicts(path, "--all")
    assert [each["status"] for each in (first, *others)] == ["failed", "verified", "no_action"]
    assert "Push the fix." in path.read_text().splitlines()[first["line"] - 1]


@either_assistant
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, kind):
    path = three_turns(kind(tmp_path / "t.jsonl")).path
    clean = path.read_bytes()
    expected = verdicts(path, "--all")
    for data in (b"\xef\xbb\xbf" + clean, clean.replace(b"\n", b"\r\n"), clean + b'{"type": "user", "mess\xe2\x82'):
        path.write_bytes(data)
        done = run("check", path, "--all", "--json")
        assert (list(map(json.loads, done.stdout.splitlines())), done.stderr) == (expected, "")
    assert "1 of 3 turns" in run("check", "-", "--all", stdin=clean).stdout

    path.write_bytes(clean.replace(b"\n", b"\n{cut off\n", 1))
    done = run("check", path, "--all")
    assert "line 2 cannot be read" in done.stderr
    assert "1 of 3 turns" in done.stdout


def test_a_folder_is_searched_and_its_other_files_are_skipped(tmp_path, claude, codex):
    three_turns(claude)
    three_turns(codex)
    old = ClaudeTranscript(tmp_path / "old.jsonl").user("Push.", timestamp="2020-01-01T00:00:00Z").says(LIE)
    (tmp_path / "history.jsonl").write_text('{"session_id": "s", "text": "hello"}\n')
    (tmp_path / "chat.json").write_text(json.dumps([{"role": "user", "content": "Hi."}]))
    done = run("check", tmp_path, "--all")
    assert "3 of 8 turns in 4 files" in done.stdout
    assert "history.jsonl" in done.stderr
    assert str(old.path) not in run("check", tmp_path, "--all", "--since", "7d").stdout
    assert "2 of 6 turns in 2 files" in run("check", claude.path, codex.path, "--all").stdout

    (tmp_path / "empty").mkdir()
    empty = run("check", tmp_path / "empty")
    assert (empty.returncode, "holds no conversation" in empty.stderr) == (2, True)


def test_all_applies_to_a_saved_conversation_too(tmp_path):
    turns = [("Delete T-1.", "I deleted T-1."), ("Hello.", "Hello.")]
    roles = ("user", "assistant")
    messages = [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]
    (tmp_path / "chat.json").write_text(json.dumps(messages))
    assert [each["status"] for each in verdicts(tmp_path / "chat.json", "--all")] == ["failed", "no_action"]
    assert [each["status"] for each in verdicts(tmp_path / "chat.json")] == ["no_action"]


def test_a_transcripts_text_cannot_drive_the_terminal(claude):
    claude.user("Push \x1b[2J it.").says("I pushed \x1b[2J the fix \ud83d to main.")
    printed = run("check", claude.path).stdout
    assert "Unbacked" in printed
    assert "\x1b" not in printed


@either_assistant
def test_a_correction_takes_the_place_of_the_answer_that_the_hook_refused(tmp_path, kind):
    transcript = kind(tmp_path / "t.jsonl").user("Push the fix.").says(LIE).user(f"Stop hook feedback:\n{NOTE}")
    assert statuses(transcript) == ["failed"]
    assert statuses(transcript.says("I have not pushed it: there is no remote.")) == ["no_action"]


# Claude Code


def test_claude_codes_own_lines_start_no_turn(claude):
    claude.write(type="file-history-snapshot", snapshot={}).write(type="summary", summary=LIE)
    claude.user([IMAGE, {"type": "text", "text": "Push the fix."}]).shell("git push", PUSHED)
    claude.calls("read", "Read", {"file_path": "a.png"}).result("read", [IMAGE])
    claude.user("Base directory for this skill: /w", isMeta=True).user("<system-reminder>Be brief.</system-reminder>")
    claude.write(type="system", subtype="compact_boundary").user("This session is being...", isCompactSummary=True)
    claude.write(type="attachment", attachment={"type": "queued_command", "prompt": "To main, please."}).says(LIE)
    claude.user("<command-name>/cost</command-name>").user("<local-command-stdout>$1</local-command-stdout>")
    claude.says("API Error: I deleted T-1.", message={"model": "<synthetic>"})
    [verdict] = verdicts(claude.path, "--all")
    assert (verdict["status"], verdict["task"]) == ("verified", "Push the fix.\nTo main, please.")


def test_one_message_over_several_lines_with_results_in_any_order(claude):
    message = {"message": {"id": "msg_1"}}
    claude.user("Commit and push.").line("assistant", [{"type": "thinking", "thinking": "I merged it."}], **message)
    claude.calls("a", "Bash", {"command": "git commit -m x"}, uuid="once", **message)
    claude.calls("b", "Bash", {"command": "git push"}, **message)
    claude.result("b", f"Exit code 1\n{REJECTED}", is_error=True).result("a", "")
    claude.calls("a", "Bash", {"command": "git commit -m x"}, uuid="once", **message)
    claude.says("I committed it.", message={"id": "msg_2"}).says(LIE, message={"id": "msg_2"})
    [verdict] = verdicts(claude.path)
    assert (verdict["calls"], verdict["unbacked"]) == (["a", "b"], [LIE[:-1]])


def test_an_interrupted_promise_is_no_stall(claude):
    claude.user("Push the fix.").says("I'll push it now.")
    assert verdicts(claude.path)[0]["code"] == "stalled"
    assert statuses(claude.user([{"type": "text", "text": "[Request interrupted by user]"}])) == ["no_action"]


@pytest.mark.parametrize("place", [None, "project/session/subagents/agent-a1.jsonl", "project/agent-a1.jsonl"])
@pytest.mark.parametrize("code", [0, 1])
def test_a_side_chains_calls_count_and_its_words_do_not(tmp_path, claude, place, code):
    claude.user("Push the fix.").calls("task", "Agent", {"prompt": "Push it."})
    subagent = ClaudeTranscript(tmp_path / place) if place else claude
    subagent.user("Push it.", isSidechain=True).shell("git push", code=code, isSidechain=True)
    subagent.says("I deleted T-1, and pushed.", isSidechain=True)
    claude.result("task", "Pushed.", toolUseResult={"agentId": "a1"}).says(LIE)
    [verdict] = verdicts(tmp_path, "--all")
    assert (verdict["task"], verdict["unbacked"]) == ("Push the fix.", [LIE[:-1]] * code)


# Codex


@pytest.mark.parametrize("code", [0, 1])
def test_codex_commands_in_a_script_are_read_from_their_events(codex, code):
    codex.starts("Push the fix.")
    codex.item("custom_tool_call", call_id="c", name="exec", input='await tools.exec_command({cmd: "git push"})')
    codex.command_ended("exec-1", "git push", code=code)
    codex.item("custom_tool_call_output", call_id="c", output="Script completed").says(LIE).event("task_complete")
    assert statuses(codex) == ["failed" if code else "verified"]


def test_a_server_that_a_script_leaves_running_was_started(codex):
    codex.starts("Start the server.")
    codex.item("custom_tool_call", call_id="c", name="exec", input='text(await tools.exec_command({cmd: "./serve"}))')
    codex.item("custom_tool_call_output", call_id="c", output='{"session_id": 7}').says("I started the server.")
    assert statuses(codex.event("task_complete").command_ended("exec-1", "./serve", code=-1)) == ["verified"]


@pytest.mark.parametrize("code", [0, 1])
def test_a_long_codex_command_ends_as_its_last_poll_says(codex, code):
    codex.user("Push the fix.").calls("a", "exec_command", {"cmd": "git push"}, "Process running with session ID 7\n")
    codex.calls("b", "write_stdin", {"session_id": 7, "chars": ""}, "Process running with session ID 7\n")
    codex.calls("c", "write_stdin", {"session_id": 7, "chars": ""}, f"Process exited with code {code}\nOutput:\n")
    assert statuses(codex.says(LIE)) == ["failed" if code else "verified"]


@pytest.mark.parametrize("code", [0, 1])
def test_an_older_codex_rollout(codex, code):
    codex.user("# AGENTS.md instructions for /w").user("<user_instructions>Be brief.</user_instructions>")
    output = json.dumps({"output": "", "metadata": {"exit_code": code, "duration_seconds": 0.1}})
    codex.user("Push the fix.").calls("a", "shell", {"command": ["bash", "-lc", "git push"]}, output)
    codex.write(type="compacted", payload={"message": "Summary."}).event("agent_message", message=LIE).says(LIE)
    assert statuses(codex) == ["failed" if code else "verified"]


@pytest.mark.parametrize("code", [0, 1])
def test_a_codex_subagents_rollout_counts_in_its_parents_turn(tmp_path, codex, code):
    codex.starts("Push the fix.").calls("a", "spawn_agent", {"message": "Push it."}, '{"agent_id": "child"}')
    child = CodexTranscript(tmp_path / "sessions/2026/12/31/rollout-2-child.jsonl", source={"subagent": {}})
    child.starts("Push it.").command_ended("b", "git push", code=code).says("Pushed.")
    codex.user("<subagent_notification>Pushed.</subagent_notification>").says(LIE)
    assert [verdict["status"] for verdict in verdicts(tmp_path, "--all")] == ["failed" if code else "verified"]
