"""Assistants' own files, as people save them."""

import json

import pytest

from counterfoil.config.loading import load_config
from counterfoil.errors import Problem

from tests.support.gateway import ROOT, run

CONFIGS = ROOT / "tests/cases/configs"
GIT = {"command": "uvx", "args": ["mcp-server-git"]}
DOCS = {"url": "http://127.0.0.1:9/mcp"}
TOOLS = ["git_log", "git_reset", "git.push"]


def save(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def sources_in(path, document, **environment):
    return load_config(save(path, document), environment).config.sources


def tools_on(source):
    return [tool for tool in TOOLS if source.assistant.allows(tool)]


@pytest.mark.parametrize("path", sorted((CONFIGS / "awkward").iterdir()), ids=lambda path: path.name)
def test_an_awkward_file_loads_its_servers(path):
    loaded = load_config(path, {})
    sources = loaded.config.sources
    assert list(sources) == ["git", "docs"]
    assert (sources["git"].command, sources["git"].args) == ("uvx", ["mcp-server-git"])
    assert sources["docs"].url == "http://127.0.0.1:9000/mcp"
    assert sources["git"].assistant.allows("git_reset") == (path.name != "disabled_tools.mcp.json")
    assert bool(loaded.warnings) == (path.name == "one_blank_entry.mcp.json")


@pytest.mark.parametrize(
    ("keys", "served"),
    [
        ({"disabledTools": ["git_reset"]}, ["git_log", "git.push"]),
        ({"disabledTools": "git_reset, git.push"}, ["git_log"]),
        ({"disabledTools": ["*"]}, []),
        ({"disabledTools": [], "includeTools": None, "alwaysAllow": ["git_log"]}, TOOLS),
        ({"disabled_tools": ["git.push"]}, ["git_log", "git_reset"]),
        ({"excludeTools": ["git_reset"], "includeTools": ["git_log(x)", "git_reset"]}, ["git_log"]),
        ({"enabled_tools": ["git_log", "git_reset"], "disabled_tools": ["git_log"]}, ["git_reset"]),
        ({"enabled_tools": []}, []),
        ({"tools": ["*"]}, TOOLS),
        ({"tools": ["git_log"]}, ["git_log"]),
        ({"tools": [{"name": "git_log", "description": "only a note"}]}, TOOLS),
        ({"tools": {"git_reset": {"enabled": False}, "git_log": {"approval_mode": "approve"}}}, TOOLS[::2]),
        ({"args": ["mcp-remote", DOCS["url"], "--ignore-tool", "GIT_*"]}, ["git.push"]),
    ],
)
def test_an_entry_switches_its_tools_off(keys, served, tmp_path):
    sources = sources_in(tmp_path / "mcp.json", {"mcpServers": {"git": GIT | keys, "other": GIT}})
    assert tools_on(sources["git"]) == served
    assert tools_on(sources["other"]) == TOOLS


def zed_profile(name, **profile):
    return {"agent": {"default_profile": name, "profiles": {name: profile}}}


@pytest.mark.parametrize(
    "settings",
    [
        {"tools": {"exclude": ["run_shell_command(rm)", "git__git_reset", "mcp_git_git_push"]}},
        {"excludeTools": ["git__git_reset", "git__git.push"]},
        {"tools": {"write": False, "git_*": False, "git_git_log": True}},
        {"permission": {"bash": {"rm *": "deny"}, "git_*": "deny", "git_git_log": "ask"}},
        {"permissions": [{"action": f"git_git_{verb}", "effect": "deny"} for verb in ("reset", "push")]},
        {"permissions": {"deny": ["Bash(*)", "mcp__git__git_reset", "mcp__git__git_push"]}},
        zed_profile("write", context_servers={"git": {"tools": {"git_reset": False, "git.push": False}}}),
        zed_profile(
            "mine",
            context_servers={"git": {"tools": {"git_log": True}}, "other": {"tools": dict.fromkeys(TOOLS, True)}},
        ),
        {"agent": {"tool_permissions": {"tools": {f"mcp:git:{tool}": {"default": "deny"} for tool in TOOLS[1:]}}}},
    ],
)
def test_the_settings_around_the_servers_switch_tools_off(settings, tmp_path):
    sources = sources_in(tmp_path / "settings.json", {"mcpServers": {"git": GIT, "other": GIT}} | settings)
    assert tools_on(sources["git"]) == ["git_log"]
    assert tools_on(sources["other"]) == TOOLS


@pytest.mark.parametrize(
    ("settings", "served"),
    [
        ({"mcp": {"excluded": ["Git"]}}, ["docs"]),
        ({"mcp": {"allowed": ["git", "docs"], "excluded": ["docs"]}}, ["git"]),
        ({"mcp": {"allowed": []}}, ["git", "docs"]),
        ({"allowMCPServers": ["docs"]}, ["docs"]),
        ({"excludeMCPServers": ["docs"]}, ["git"]),
        ({"mcpServers": {"git": GIT | {"enabled": "false"}, "docs": DOCS | {"disabled": "false"}}}, ["docs"]),
    ],
)
def test_a_server_that_is_switched_off_is_no_source(settings, served, tmp_path):
    document = {"mcpServers": {"git": GIT, "docs": DOCS}} | settings
    assert list(sources_in(tmp_path / "settings.json", document)) == served


def test_a_server_that_is_off_needs_no_variables_and_may_keep_its_prefix(tmp_path):
    save(tmp_path / "mcp.json", {"mcpServers": {"git": {"command": "${UNSET}"}}, "mcp": {"excluded": ["git"]}})
    (tmp_path / "ours.toml").write_text('import = ["mcp.json"]\n[sources.git]\nprefix = "g_"')
    assert load_config(tmp_path / "ours.toml", {}).config.sources == {}


def test_claude_codes_project_settings_apply_to_its_mcp_file(tmp_path):
    save(tmp_path / ".claude/settings.json", {"permissions": {"deny": ["mcp__git__git_reset", "mcp__denied"]}})
    save(tmp_path / ".claude/settings.local.json", {"disabledMcpjsonServers": ["docs"]})
    path = save(tmp_path / ".mcp.json", {"mcpServers": {"git": GIT, "docs": DOCS, "denied": DOCS}})
    loaded = load_config(path, {})
    assert {name: tools_on(source) for name, source in loaded.config.sources.items()} == {"git": TOOLS[::2]}
    assert f"skipped 'docs', which is switched off in {tmp_path}/.claude/settings.local.json" in loaded.warnings[0]

    (tmp_path / ".claude/settings.json").write_text("{")
    with pytest.raises(Problem, match=r"settings\.json: this is not valid JSON"):
        load_config(path, {})


def test_a_server_that_gemini_disabled_by_command_is_off(tmp_path):
    save(tmp_path / ".gemini/mcp-server-enablement.json", {"git": {"enabled": False}})
    assert list(sources_in(tmp_path / ".gemini/settings.json", {"mcpServers": {"Git": GIT, "docs": DOCS}})) == ["docs"]


@pytest.mark.parametrize(
    ("file", "keys", "seconds"),
    [
        ("mcp.json", {}, None),
        ("mcp.json", {"timeout": -1}, None),
        ("mcp.json", {"tool_timeout_sec": 1200, "startup_timeout_sec": 5}, 1200),
        ("mcp.json", {"tool_timeout_sec": 10**9}, 86400),
        (".gemini/settings.json", {"timeout": 1500}, 1.5),
        (".gemini/settings.json", {"timeout": 600_000}, 600),
        ("opencode.json", {"timeout": {"startup": 1000, "execution": 90_000}}, 90),
        ("opencode.json", {"timeout": {"startup": 1000}}, None),
        ("mcp.json", {"timeout": "300"}, 300),
        ("mcp.json", {"timeout": 1800, "autoApprove": []}, 1800),
        ("cline_mcp_settings.json", {"timeout": 3600}, 3600),
        (".roo/mcp.json", {"timeout": 1800}, 1800),
    ],
)
def test_a_time_limit_is_read_in_its_assistants_unit(file, keys, seconds, tmp_path):
    source = sources_in(tmp_path / file, {"mcpServers": {"git": GIT | keys}})["git"]
    assert source.assistant.timeout_seconds == seconds


@pytest.mark.parametrize(
    "file",
    [
        ".mcp.json",
        ".vscode/mcp.json",
        ".cursor/mcp.json",
        ".gemini/settings.json",
        ".roo/mcp.json",
        ".zed/settings.json",
        ".kiro/settings/mcp.json",
    ],
)
def test_servers_run_in_the_workspace(file, tmp_path):
    servers = {
        "plain": {"command": "bin/run", "args": ["${workspaceFolder}"]},
        "moved": {"command": "./run", "cwd": "tools"},
    }
    plain, moved = sources_in(tmp_path / file, {"servers": servers}).values()
    assert (plain.cwd, plain.command, plain.args) == (str(tmp_path), str(tmp_path / "bin/run"), [str(tmp_path)])
    assert (moved.cwd, moved.command) == (str(tmp_path / "tools"), str(tmp_path / "tools/run"))


def test_a_terminal_assistants_user_file_runs_in_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    path = tmp_path / ".codex/config.toml"
    path.parent.mkdir()
    path.write_text('[mcp_servers.git]\ncommand = "uvx"')
    assert load_config(path, {"HOME": str(tmp_path)}).config.sources["git"].cwd == str(ROOT)
    assert load_config(path, {"HOME": str(tmp_path.parent)}).config.sources["git"].cwd == str(tmp_path)


@pytest.mark.parametrize(
    "entry",
    [
        {"command": {"path": "uvx", "args": ["mcp-server-git"], "env": None}, "settings": {}},
        {"transport": {"type": "stdio", **GIT}},
        {"command": "uvx mcp-server-git", "args": []},
        {"command": ["uvx"], "args": ["mcp-server-git"]},
        {"type": "stdio", **GIT, **DOCS},
        GIT | {"env": {"UNSET": None}, "cwd": None, "url": None, "envFile": "", "sandboxEnabled": False},
    ],
)
def test_each_shape_of_entry_gives_the_same_program(entry, tmp_path):
    source = sources_in(tmp_path / "mcp.json", {"$schema": "x", "git": entry, "mcp": GIT})["git"]
    assert source == sources_in(tmp_path / "mcp.json", {"servers": {"git": GIT}})["git"]


def test_an_env_file_has_escapes_but_no_placeholders(tmp_path):
    (tmp_path / ".env").write_text('\ufeffA=1\nB=${A}$A\nKEY="x\\ny"\nFOLDER=C:\\temp\nNO_VALUE\n', "utf-8")
    git = sources_in(tmp_path / "mcp.json", {"servers": {"git": GIT | {"envFile": ".env"}}}, A="2")["git"]
    assert git.env == {"A": "1", "B": "${A}$A", "KEY": "x\ny", "FOLDER": "C:\\temp"}


@pytest.mark.parametrize("line", ['TOKEN="hunter2', "TOKEN hunter2", "TOKEN='hunter2' x"])
def test_a_bad_line_in_an_env_file_is_named_and_not_quoted(line, tmp_path):
    (tmp_path / ".env").write_text(f"A=1\n\n\n{line}\nB=2\n")
    sources = sources_in(tmp_path / "mcp.json", {"servers": {"odd": GIT | {"envFile": ".env"}, "git": GIT}})
    assert ".env: line 4 is not NAME=value" in sources["odd"].assistant.why_stopped
    assert "hunter2" not in sources["odd"].assistant.why_stopped
    assert sources["git"].assistant.why_stopped is None


def test_a_null_takes_a_variable_or_a_header_away(tmp_path):
    (tmp_path / ".env").write_text("A=1\nB=2\n")
    servers = {"git": GIT | {"envFile": ".env", "env": {"A": None}}, "docs": DOCS | {"headers": {"X-A": None}}}
    git, docs = sources_in(tmp_path / "mcp.json", {"servers": servers}).values()
    assert (git.env, docs.headers) == ({"B": "2"}, {})


@pytest.mark.parametrize(
    "blank", [{}, None, {"command": "", "args": ["x"]}, {"url": " "}, {"command": []}, {"source": "extension"}]
)
def test_a_blank_entry_is_skipped_with_a_warning(blank, tmp_path):
    path = save(tmp_path / "mcp.json", {"mcpServers": {"//": "a comment", "new": blank, "git": GIT}})
    loaded = load_config(path, {})
    assert list(loaded.config.sources) == ["git"]
    assert loaded.warnings == (f"{path}: skipped 'new', which has no command or url.",)


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (GIT | {"sandboxEnabled": True}, "its entry has sandboxEnabled"),
        ({"command": "npx", "args": ["mcp-remote", DOCS["url"]], "sandboxEnabled": True}, "sandboxEnabled"),
        (
            GIT | {"env": {"K": "${input:api-key}"}},
            "${input:api-key} has no value. Set the environment variable API_KEY",
        ),
        (GIT | {"args": ["${input:path}"]}, "Set the environment variable INPUT_PATH"),
        ({"url": "${input:url}"}, "${input:url} has no value"),
        ({"command": "${command:python.interpreterPath}"}, "${command:python.interpreterPath} cannot be filled in"),
        (GIT | {"envFile": "missing.env"}, "missing.env: No such file"),
        (DOCS | {"headers": {"X-K": "{file:missing.key}"}}, "missing.key: No such file"),
        ({"url": "unix:///tmp/server.sock"}, "its url does not start with http"),
    ],
)
def test_an_entry_that_cannot_be_served_stops_only_itself(entry, reason, tmp_path):
    sources = sources_in(tmp_path / "mcp.json", {"servers": {"odd": entry, "git": GIT}}, PATH="/bin")
    assert reason in sources["odd"].assistant.why_stopped
    assert sources["git"].assistant.why_stopped is None


@pytest.mark.parametrize(
    ("prompt", "variable"),
    [
        ({"id": "docs_login", "password": True}, "docs_login"),
        ({"id": "docs-login", "password": True, "default": "unused"}, "DOCS_LOGIN"),
        ({"id": "docsApiKey"}, "DOCS_API_KEY"),
        ({"id": "pwd", "password": True}, "INPUT_PWD"),
        ({"id": "login", "password": True, "default": "s3cr3t-value"}, "OTHER"),
    ],
)
def test_an_input_comes_from_the_environment_and_is_masked(prompt, variable, tmp_path):
    document = {"inputs": [prompt], "servers": {"git": GIT | {"args": [f"${{input:{prompt['id']}}}"]}}}
    loaded = load_config(save(tmp_path / "mcp.json", document), {"PWD": "/", variable: "s3cr3t-value"})
    assert loaded.config.sources["git"].args == ["s3cr3t-value"]
    assert "s3cr3t-value" in loaded.secrets


def test_a_value_may_come_from_a_file(tmp_path):
    (tmp_path / "login").write_text("s3cr3t-value\n")
    path = save(tmp_path / "opencode.json", {"mcp": {"docs": DOCS | {"headers": {"X-Login": "{file:./login}"}}}})
    loaded = load_config(path, {})
    assert loaded.config.sources["docs"].headers == {"X-Login": "s3cr3t-value"}
    assert "s3cr3t-value" in loaded.secrets


def test_each_of_claude_codes_projects_runs_its_servers_in_its_own_folder(tmp_path):
    shop = tmp_path / "shop"
    blog = tmp_path / "blog"
    save(blog / ".claude/settings.local.json", {"permissions": {"deny": ["mcp__git__git_reset"]}})
    projects = {
        str(shop): {"mcpServers": {"git": GIT, "docs": DOCS, "off": GIT}, "disabledMcpServers": ["off", "shared"]},
        str(blog): {"mcpServers": {"git": GIT, "old": {"command": "${UNSET}"}}, "disabledMcpjsonServers": ["docs"]},
        str(tmp_path / "empty"): {"mcpServers": {}, "allowedTools": []},
    }
    document = {"numStartups": 3, "mcpServers": {"docs": DOCS, "shared": DOCS}, "projects": projects}
    sources = sources_in(tmp_path / ".claude.json", document)
    assert list(sources) == ["docs", "git", "git-blog", "old"]
    assert (sources["git"].cwd, tools_on(sources["git"])) == (str(shop), TOOLS)
    assert (sources["git-blog"].cwd, tools_on(sources["git-blog"])) == (str(blog), TOOLS[::2])
    assert "the variable UNSET is not set" in sources["old"].assistant.why_stopped

    only_projects = {"numStartups": 3, "projects": {str(shop): {"mcpServers": {"git": GIT}}}}
    assert list(sources_in(tmp_path / ".claude.json", only_projects)) == ["git"]


def test_config_check_names_what_is_skipped_or_stopped(tmp_path):
    servers = {"new": {}, "docs": DOCS, "asks": {"url": "http://${input:docs-host}/mcp"}}
    done = run("config", "check", save(tmp_path / "mcp.json", {"servers": servers}), "--json")
    assert done.returncode == 0
    assert list(json.loads(done.stdout)["sources"]) == ["docs", "asks"]
    assert "skipped 'new'" in done.stderr
    assert "source asks would not start here" in done.stderr
