"""The real Claude Code and Codex, each with an empty home and a repository. `scripts/test-assistants` runs these."""

import json
import os
import socket
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.model import ScriptedModel, call, calls, says
from tests.support.model_apis import Raw


class Assistant:
    def __init__(self, folder, program):
        self.home = folder / "user"
        self.work = folder / "work"
        self.program = program
        self.settings = self.home / f".{self.name.removesuffix('-code')}"
        self.settings.mkdir(parents=True)
        self.env = {"HOME": str(self.home), "PATH": "/usr/bin:/bin", "GIT_CONFIG_NOSYSTEM": "1"}
        self.has_session = False
        self.mcp_url = None
        self.mcp_token = None

        self.work.mkdir()
        (self.home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
        setup = "git init -q -b main repo && git init -q --bare origin && git -C repo commit -q --allow-empty -m fix"
        subprocess.run(setup, shell=True, cwd=self.work, env=self.env, check=True)

    def ask(self, prompt, base_url, key="made-up"):
        """The first prompt starts a session, and later ones resume it."""
        command, env = self.command(prompt, base_url, key)
        self.has_session = True
        return subprocess.run(
            command,
            cwd=self.work,
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def has_pushed(self):
        return (self.work / "origin/refs/heads/main").exists()


class ClaudeCode(Assistant):
    name = "claude-code"
    model = "claude-opus-5-6"
    hooks_file = "settings.json"
    transcripts = "projects"

    def command(self, prompt, base_url, key):
        words = [self.program, "--allowedTools", "Bash,Agent,mcp__counterfoil", "--permission-mode", "default"]
        words += ["--model", self.model]
        if self.mcp_url:
            entry = {"type": "http", "url": self.mcp_url, "headers": {"Authorization": f"Bearer {self.mcp_token}"}}
            words += ["--mcp-config", json.dumps({"mcpServers": {"counterfoil": entry}})]
        off = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY"]
        env = {"ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"), "ANTHROPIC_API_KEY": key, **dict.fromkeys(off, "1")}
        return [*words, *(["--continue"] if self.has_session else []), "-p", prompt], env

    def runs(self, command):
        return calls(call("Bash", command=command))

    def calls_gateway(self, tool, **arguments):
        return calls(call(f"mcp__counterfoil__{tool}", **arguments))


class Codex(Assistant):
    name = "codex"
    model = "gpt-5.5"
    hooks_file = "hooks.json"
    transcripts = "sessions"

    def command(self, prompt, base_url, key):
        config = f"""
            model = "{self.model}"
            model_provider = "scripted"
            approval_policy = "never"
            sandbox_mode = "workspace-write"
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            [model_providers.scripted]
            name = "scripted"
            base_url = "{base_url}"
            env_key = "MODEL_KEY"
        """
        if self.mcp_url:
            config += f"""
                [mcp_servers.counterfoil]
                url = "{self.mcp_url}"
                http_headers.Authorization = "Bearer {self.mcp_token}"
                required = true
                default_tools_approval_mode = "approve"
            """
        (self.settings / "config.toml").write_text(config)
        # A person would trust the hook in Codex's own screen. This flag is its form of that for automation.
        options = ["--skip-git-repo-check", "--dangerously-bypass-hook-trust"]
        resume = ["resume", "--last"] if self.has_session else []
        return [self.program, "exec", *resume, *options, prompt], {"MODEL_KEY": key}

    def runs(self, command):
        return calls(call("exec_command", cmd=command))

    def calls_gateway(self, tool, **arguments):
        item = {"type": "function_call", "namespace": "mcp__counterfoil", "name": tool}
        return _reply_with(item | {"arguments": json.dumps(arguments)})


class CodexWithScripts(Codex):
    """Its newer models make every call from a script."""

    model = "gpt-6.2-sol"

    def runs(self, command):
        return self._script("exec_command", cmd=command)

    def calls_gateway(self, tool, **arguments):
        return self._script(f"mcp__counterfoil__{tool}", **arguments)

    def _script(self, tool, **arguments):
        source = f"text(await tools.{tool}({json.dumps(arguments)}))"
        return _reply_with({"type": "custom_tool_call", "name": "exec", "input": source})


def _reply_with(item):
    unique = os.urandom(6).hex()
    return [Raw(item | {"id": f"item_{unique}", "call_id": f"call_{unique}"}), *says("")]


@pytest.fixture(params=[ClaudeCode, Codex, CodexWithScripts])
def assistant(request, tmp_path):
    if "ASSISTANTS_FOLDER" not in os.environ:
        pytest.skip("scripts/test-assistants runs these")
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "They may run only where there is no network."
    pattern = (
        "@anthropic-ai/claude-code-*/claude" if request.param is ClaudeCode else "@openai/codex-*/vendor/*/*/codex"
    )
    program = next(Path(os.environ["ASSISTANTS_FOLDER"], "node_modules").glob(pattern))
    return request.param(tmp_path, program)


@pytest.fixture
def model():
    with closing(ScriptedModel()) as server:
        server.apis["/v1/messages"].model = ClaudeCode.model  # On resuming, it drops another model's thinking.
        yield server
