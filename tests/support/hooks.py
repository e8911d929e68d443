"""Plays an assistant's side of the hooks, and writes transcripts. The shapes are those that the assistants use."""

import json
import uuid
from datetime import UTC, datetime

from tests.support import in_process

ASSISTANTS = ["claude-code", "codex", "gemini", "cursor"]
REJECTED = "error: failed to push some refs to 'origin'"
PUSHED = "To origin\n   1a2b3c4..5d6e7f8  main -> main"


class Session:
    """With `has_ids`, its events name their turn, as far as the assistant's ever do."""

    def __init__(self, assistant, home, *options, has_ids=True, env=None, run=in_process.run):
        self.assistant = assistant
        self.id = str(uuid.uuid4())
        self.command = ["hook", assistant, "--home", home, *options]
        self.has_ids = has_ids
        self.env = env
        self.run = run
        self.transcript = None
        self.next_turn()

    def next_turn(self):
        self.turn = str(uuid.uuid4())
        self.times_sent_back = 0

    def send(self, name, **fields):
        event = {"conversation_id" if self.assistant == "cursor" else "session_id": self.id, "hook_event_name": name}
        turn_field = {"claude-code": "prompt_id", "codex": "turn_id", "cursor": "generation_id"}.get(self.assistant)
        if self.has_ids and turn_field:
            event[turn_field] = self.turn
        event["transcript_path"] = self.transcript and str(self.transcript)
        done = self.run(*self.command, stdin=json.dumps(event | fields), env=self.env)
        assert done.returncode == 0, done.stderr
        self.stderr = done.stderr
        return json.loads(done.stdout)

    def prompt(self, text, **fields):
        self.next_turn()
        return self.submit(text, **fields)

    def submit(self, text, **fields):
        name = {"gemini": "BeforeAgent", "cursor": "beforeSubmitPrompt"}.get(self.assistant, "UserPromptSubmit")
        return self.send(name, prompt=text, **fields)

    def shell(self, command, output="", code=0, **fields):
        call = {"tool_input": {"command": command}, "tool_use_id": str(uuid.uuid4()), **fields}
        if self.assistant == "gemini":
            response = {"llmContent": f"Output: {output}\nExit Code: {code}", "returnDisplay": output}
            return self.send("AfterTool", tool_name="run_shell_command", tool_response=response, **call)
        if self.assistant == "cursor":
            self.send("afterShellExecution", command=command, output=output)
            result = json.dumps({"exitCode": code, "stdout": output})
            return self.send("postToolUse", tool_name="Shell", tool_output=result, **call)
        if self.assistant == "codex":
            return self.send("PostToolUse", tool_name="Bash", tool_response=output, **call)
        if code:
            return self.send("PostToolUseFailure", tool_name="Bash", error=f"Exit code {code}\n{output}", **call)
        response = {"stdout": output, "stderr": "", "interrupted": False}
        return self.send("PostToolUse", tool_name="Bash", tool_response=response, **call)

    def mcp(self, tool, arguments, result):
        """Only Codex and Cursor pass on the whole result."""
        text = "".join(block["text"] for block in result["content"])
        if self.assistant == "cursor":
            given = {"tool_input": json.dumps(arguments), "result_json": json.dumps(result)}
            return self.send("afterMCPExecution", tool_name=tool, **given)
        if self.assistant == "gemini":
            response = {"llmContent": [{"text": text}]} | ({"error": {"message": text}} if result["isError"] else {})
            return self.send("AfterTool", tool_name=f"mcp_team_{tool}", tool_input=arguments, tool_response=response)
        call = {"tool_name": f"mcp__team__{tool}", "tool_input": arguments, "tool_use_id": str(uuid.uuid4())}
        if self.assistant == "codex":
            return self.send("PostToolUse", tool_response=result, **call)
        if result["isError"]:
            return self.send("PostToolUseFailure", error=text, **call)
        return self.send("PostToolUse", tool_response=text, **call)

    def stop(self, answer, **fields):
        is_active = self.times_sent_back > 0
        if self.assistant == "cursor":
            self.send("afterAgentResponse", text=answer)
            reply = self.send("stop", **{"status": "completed", "loop_count": self.times_sent_back} | fields)
        elif self.assistant == "gemini":
            reply = self.send("AfterAgent", prompt_response=answer, **{"stop_hook_active": is_active} | fields)
        else:
            reply = self.send("Stop", last_assistant_message=answer, **{"stop_hook_active": is_active} | fields)
        self.times_sent_back += bool(note_of(reply))
        return reply


def note_of(reply):
    return reply.get("reason") or reply.get("followup_message") or ""


def message_of(reply):
    return reply.get("systemMessage") or reply.get("user_message") or ""


def mcp_result(text, is_error=False, **meta):
    named = {f"counterfoil/{name}": value for name, value in meta.items()}
    return {"content": [{"type": "text", "text": text}], "isError": is_error, "_meta": named}


class _Transcript:
    def __init__(self, path):
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")

    def write(self, **line):
        with self.path.open("a") as file:
            print(json.dumps({"timestamp": datetime.now(UTC).isoformat()} | line), file=file)
        return self


class ClaudeTranscript(_Transcript):
    def line(self, role, content, message=None, **fields):
        message = {"role": role, "content": content, **(message or {})}
        return self.write(**{"type": role, "uuid": str(uuid.uuid4()), "sessionId": "s", "message": message} | fields)

    def user(self, content, **fields):
        return self.line("user", content, **fields)

    def says(self, text, **fields):
        return self.line("assistant", [{"type": "text", "text": text}], **fields)

    def calls(self, call_id, name, arguments, **fields):
        return self.line("assistant", [{"type": "tool_use", "id": call_id, "name": name, "input": arguments}], **fields)

    def result(self, call_id, content, is_error=False, **fields):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": content}
        return self.user([block | ({"is_error": True} if is_error else {})], **fields)

    def shell(self, command, output="", code=0, **fields):
        call_id = f"toolu_{uuid.uuid4().hex}"
        self.calls(call_id, "Bash", {"command": command}, **fields)
        return self.result(call_id, f"Exit code {code}\n{output}" if code else output, bool(code), **fields)


class CodexTranscript(_Transcript):
    def __init__(self, path, source="cli"):
        super().__init__(path)
        self.write(type="session_meta", payload={"id": "s", "source": source})

    def event(self, kind, **fields):
        return self.write(type="event_msg", payload={"type": kind, **fields})

    def item(self, kind, **fields):
        return self.write(type="response_item", payload={"type": kind, **fields})

    def user(self, text):
        return self.item("message", role="user", content=[{"type": "input_text", "text": text}])

    def starts(self, text, turn_id="turn"):
        self.event("task_started", turn_id=turn_id).user("<environment_context>\n<cwd>/w</cwd>\n</environment_context>")
        return self.user(text).event("item_completed", item={"type": "UserMessage", "id": "u"})

    def says(self, text):
        return self.item("message", role="assistant", content=[{"type": "output_text", "text": text}])

    def calls(self, call_id, name, arguments, output):
        self.item("function_call", call_id=call_id, name=name, arguments=json.dumps(arguments))
        return self.item("function_call_output", call_id=call_id, output=output)

    def shell(self, command, output="", code=0):
        text = f"Wall time: 0.1 seconds\nProcess exited with code {code}\nOutput:\n{output}"
        return self.calls(f"call_{uuid.uuid4().hex}", "exec_command", {"cmd": command}, text)

    def command_ended(self, call_id, command, output="", code=0):
        item = {"type": "CommandExecution", "id": call_id, "command": ["/bin/bash", "-lc", command], "exit_code": code}
        status = "failed" if code else "completed"
        return self.event("item_completed", item=item | {"aggregated_output": output, "status": status})
