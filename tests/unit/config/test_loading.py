import json
from datetime import timedelta

import pytest

from counterfoil.config.loading import load_config
from counterfoil.errors import Problem
from counterfoil.sources.kinds import why_unstartable
from counterfoil.util.redaction import mask_echoes

from tests.support.gateway import ROOT

CONFIGS = ROOT / "tests/cases/configs"
OURS = '# café\n[sources.a]\ncommand = "bin/run"\nenv = { KEY = "${KEY}", PORT = 80, RAW = "$${KEY} $KEY" }\n'


def load(folder, text, name="counterfoil.toml", **environment):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(folder / name, environment)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.*")), ids=lambda path: path.name)
def test_an_assistants_file_is_read_as_it_is(path):
    loaded = load_config(path, {"DOCS_TOKEN": "test-token"})
    git, docs = loaded.config.sources.values()
    assert (git.command, git.args, git.env) == ("uvx", ["mcp-server-git"], {"GIT_AUTHOR_NAME": "Test"})
    assert (docs.url, docs.headers) == ("http://127.0.0.1:9000/mcp", {"Authorization": "Bearer test-token"})
    assert "test-token" in loaded.secrets


@pytest.mark.parametrize(
    ("given", "value"), [({"A": "a"}, "a"), ({"B": "${b}"}, "<${b}>"), ({"A": "", "C": "c"}, "<c-c>")]
)
def test_a_default_may_hold_variables(given, value, tmp_path):
    text = '[sources.s]\ncommand = "x"\nargs = ["${A:-<${B:-${C}-${C}}>}"]'
    assert load(tmp_path, text, **given).config.sources["s"].args == [value]
    with pytest.raises(Problem, match="the variable C is not set"):
        load(tmp_path, text)


@pytest.mark.parametrize("data", [OURS.encode(), OURS.encode("utf-8-sig"), OURS.replace("\n", "\r\n").encode()])
def test_our_file_reads_the_same_however_it_was_saved(data, tmp_path):
    source = load(tmp_path, data, KEY='a"b${c}').config.sources["a"]
    assert source.env == {"KEY": 'a"b${c}', "PORT": "80", "RAW": "${KEY} $KEY"}
    assert (source.command, source.cwd) == (str(tmp_path / "bin/run"), str(tmp_path))


def test_an_import_brings_sources_with_paths_relative_to_their_own_file(tmp_path):
    (tmp_path / "my tools").mkdir()
    servers = {"a": {"command": "./run"}, "off": {"command": "${UNSET}", "disabled": True}}
    (tmp_path / "my tools/mcp.json").write_text(json.dumps({"mcpServers": servers}))
    sources = load(tmp_path, 'import = ["my tools/mcp.json"]').config.sources
    assert {name: source.command for name, source in sources.items()} == {"a": str(tmp_path / "my tools/run")}
    with pytest.raises(Problem, match="'a' is defined again"):
        load(tmp_path, 'import = ["my tools/mcp.json"]\n[sources.a]\ncommand = "x"')


def test_conveniences(tmp_path):
    text = '[tools.t]\nrename = { filter.code = "state" }\n[traces]\nmax_body = "1 MiB"\nkeep_bodies = 7\n'
    config = load(tmp_path, text + '[sources.s]\nurl = "http://127.0.0.1:${PORT:-9}/sse"').config
    assert config.policies == {"t": {"rename": {"filter.code": "state"}}}
    assert (config.traces.max_body, config.traces.keep_bodies) == (1024**2, timedelta(days=7))
    assert (config.sources["s"].url, config.sources["s"].kind) == ("http://127.0.0.1:9/sse", "sse")


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("c.toml", '[source.a]\ncommand = "x"', "unknown key 'source'. Did you mean 'sources'?"),
        ("c.toml", '[sources.a]\ncomand = "x"', "sources.a: unknown key 'comand'. Did you mean 'command'?"),
        ("c.toml", "[tools.t]\nenable = false", "tools.t: unknown key 'enable'. Did you mean 'enabled'?"),
        ("c.toml", '[sources.a]\nargs = ["x"]', "exactly one of command, url, openapi or python"),
        ("c.toml", '[sources.a]\ncommand = "x"\nheaders = { a = "b" }', "'headers' goes with 'url'"),
        ("c.toml", '[sources.a]\nurl = "localhost:9/mcp"', "starts with http://"),
        (
            "c.toml",
            '[sources.a]\ncommand = "x"\nenv = { K = "${NOPE}" }',
            "sources.a.env.K: the variable NOPE is not set",
        ),
        ("c.toml", '[sources.a]\nurl = "http://h"\nheaders = { a = "b\\nc: d" }', "one line of ASCII"),
        ("c.toml", '[tools."git.commit"]\nenabled = false', "no tool is ever advertised as 'git.commit'"),
        ("c.toml", '[tools.t]\neffect = "delet"', "Did you mean 'delete'"),
        ("c.toml", '[tools.t]\nconfirm = { that = "check", tool = "t" }', "t requires a receipt"),
        ("c.toml", '[guard]\nerror_patterns = ["("]', "not a regular expression"),
        ("c.toml", "\n[sources.a", "not valid TOML"),
        ("c.toml", "# caf\xe9".encode("latin-1"), "line 1 is not UTF-8"),
        ("c.toml", OURS.encode("utf-16"), "line 1 is not UTF-8. Save the file as UTF-8"),
        ("c.json", '{\n"mcpServers": {"a": }}', "not valid JSON: line 2"),
        ("c.json", '{"servers": {"a":\n{"command": "C:\\Users\\new"}}}', r"line 2 has \U, which is not an escape"),
        ("c.json", r'{"servers": {"a": {"command": "C:\users"}}}', r"line 1 has \u,"),
        ("c.json", '{"servers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "'a' is defined twice"),
        ("c.json", '{/**/"servers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "'a' is defined twice"),
        ("c.json", '{"mcpServers": {"a": {"command": "x"}}, "servers": {"a": {}}}', "defined again under servers"),
        ("c.json", "", "not valid JSON"),
        ("c.json", "[]", "must hold one object"),
        ("c.json", '{"mcpServers": {"a": "x"}}', "a server must be an object"),
        ("c.json", '{"mcpServers": {"a": {"command": "x", "args": "y"}}}', "a.args: write a list"),
        ("c.json", '{"mcpServers": {"a": {"command": "x", "env": {"K": []}}}}', "a: env.K: Input should be"),
        ("c.json", '{"a": {"command": "x", "disabledTools": {"t": 1}}}', "a.disabledTools: write a list of names"),
        ("c.json", '{"a": {"command": "x", "enabled": "maybe"}}', "a.enabled: write true or false"),
        ("c.json", '{"a": {"command": "x", "timeout": "soon"}}', "a.timeout: write a number"),
        ("c.toml", '[sources.a]\ncommand = "${input:key}"', "${input:key} cannot be filled in"),
        ("c.json", '{"mcpservers": {}}', "unknown key 'mcpservers'"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(name, text, says, tmp_path):
    with pytest.raises(Problem) as caught:
        load(tmp_path, text, name)
    assert name in caught.value.message
    assert says in caught.value.message


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "x", "args": ["--header", "Authorization: Bearer s3cr3t"]},
        {"command": "x", "args": ["--api-key", "s3cr3t"], "cwd": "~no-such-user/x"},
        {"command": "x", "env": {"HEADERS": '{"Authorization":"Bearer s3cr3t"}'}},
        {"command": "x", "env": {"DB": "Host=h;Password=s3cr3t;Port=1"}},
        {"command": "x", "args": ["postgres://me:s3cr3t@h/db"]},
        {"url": "https://s3cr3t@h/mcp"},
        {"url": "https://h/mcp?v=1&api_key=s3cr3t%2B"},
    ],
)
def test_secrets_are_found_wherever_people_put_them(entry, tmp_path):
    loaded = load(tmp_path, json.dumps({"mcpServers": {"a": entry}}), "mcp.json")
    assert "s3cr3t" not in json.dumps(mask_echoes(entry, loaded.secrets))


@pytest.mark.parametrize("url_key", ["url", "serverUrl", "httpUrl"])
@pytest.mark.parametrize("placeholder", ["${K}", "${env:K}", "$K", "{env:K}", "${UNSET:-é}"])
def test_every_assistants_spelling_reads_alike(url_key, placeholder, tmp_path):
    servers = {
        "a": {"type": "local", "command": ["run", "é"], "environment": {"K": placeholder}, "autoApprove": []},
        "b": {"type": "streamableHttp", url_key: "http://127.0.0.1:1//mcp"},
    }
    text = f"// a comment\r\n{json.dumps({'mcp': {'servers': servers}}, ensure_ascii=False)[:-1]}, /* and */ }}"
    a, b = load(tmp_path, text.encode("utf-8-sig"), "my café.jsonc", K="é").config.sources.values()
    assert (a.command, a.args, a.env, b.url) == ("run", ["é"], {"K": "é"}, "http://127.0.0.1:1//mcp")


def test_an_env_file_and_inherited_variables_reach_the_source(tmp_path):
    (tmp_path / ".env").write_text('# note\r\nexport A = "x # y"\r\nB=two words # why\r\nC=lost\r\nEMPTY=\r\n')
    entry = {"command": "x", "envFile": "${workspaceFolder}${/}.env", "env": {"C": "3"}, "env_vars": ["D", "UNSET"]}
    source = load(tmp_path, json.dumps({"servers": {"a": entry}}), "mcp.json", D="4").config.sources["a"]
    assert source.env == {"A": "x # y", "B": "two words", "C": "3", "D": "4", "EMPTY": ""}


def test_backslashes_in_comments_and_proper_escapes_pass(tmp_path):
    text = '// it\'s in "C:\\Users"\n' + r'{"//": "a", "//": "b", "servers": {"a": {"command": "C:\\Users\u00e9"}}}'
    assert load(tmp_path, text, "mcp.json").config.sources["a"].command == r"C:\Usersé"


def test_servers_are_read_from_every_root(tmp_path):
    a = {"command": "x"}
    document = {"mcpServers": {}, "servers": {"a": a}, "mcp.servers": {"a": a, "b": a}, "mcp": {"excluded": ["c"]}}
    assert list(load(tmp_path, json.dumps(document), "mcp.json").config.sources) == ["a", "b"]


@pytest.mark.parametrize(
    ("line", "is_served"),
    [
        ("uv --directory /home/me/counterfoil run s.py --transport stdio", True),
        ("not-counterfoil stdio", True),
        ("uv --directory /home/me/counterfoil run counterfoil stdio", False),
        ("uvx counterfoil@latest stdio", False),
        ("python -m counterfoil_admin stdio --client c", False),
    ],
)
def test_only_our_own_bridge_is_skipped(line, is_served, tmp_path):
    text = json.dumps({"mcp": {"a": {"command": line.split()}}})
    assert bool(load(tmp_path, text, "mcp.json").config.sources) == is_served


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mcp.json", '{"servers": {"a": {"command": "${input:KEY}"}, "b": {"command": "x"}}}'),
        ("more.toml", '[sources.a]\ncommand = "${UNSET}"\n[sources.b]\ncommand = "x"'),
    ],
)
def test_an_imported_source_can_be_switched_off_or_given_a_prefix(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    ours = f'import = ["{name}"]\n[sources.a]\nenabled = false\n'
    sources = load(tmp_path, f'{ours}[sources.b]\nprefix = "b_"').config.sources
    assert {name: source.prefix for name, source in sources.items()} == {"b": "b_"}
    with pytest.raises(Problem, match=r"sources\.bb has no command.* Did you mean 'b'"):
        load(tmp_path, f'{ours}[sources.bb]\nprefix = "b_"')


def test_a_python_file_that_is_missing_is_named_before_the_start(tmp_path):
    source = load(tmp_path, '[sources.a]\npython = "tools.py"').config.sources["a"]
    assert "tools.py does not exist" in why_unstartable(source)
    (tmp_path / "tools.py").touch()
    assert why_unstartable(source) is None


def test_a_disabled_source_needs_no_variables(tmp_path):
    off = '[sources.a]\nurl = "${UNSET}"\nenabled = false'
    assert load(tmp_path, off).config.sources == {}
    (tmp_path / "mcp.json").write_text('{"servers": {"a": {"command": "x"}}}')
    with pytest.raises(Problem, match="'a' is defined again"):
        load(tmp_path, f'import = ["mcp.json"]\n{off}')


def entry_as_read(folder, entry, **environment):
    return load(folder, json.dumps({"mcpServers": {"a": entry}}), "mcp.json", **environment).config.sources["a"]


@pytest.mark.parametrize("name", ["TOKEN", "my_token"])
@pytest.mark.parametrize(
    "entry",
    [
        '{"httpUrl": "http://127.0.0.1:9/mcp?team=%s"}',
        '{"url": "http://127.0.0.1:9/mcp", "headers": {"X-T": "Bearer %s"}}',
        '{"command": "docker", "args": ["run", "-e", "T=%s"]}',
        '{"command": "python", "args": ["s.py", "-c", "%s"]}',
        '{"command": "sh", "args": ["-c", "run $1", "sh", "%s"]}',
        '{"command": "x", "cwd": "/%s", "env": {"T": "%s"}}',
    ],
)
def test_a_bare_variable_is_filled_in_or_named(entry, name, tmp_path):
    written, meant = (json.loads(entry.replace("%s", text)) for text in (f"${name}", "value"))
    assert entry_as_read(tmp_path, written, **{name: "value"}) == entry_as_read(tmp_path, meant)
    with pytest.raises(Problem, match=f"the variable {name} is not set"):
        entry_as_read(tmp_path, written)


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "x", "env": {"A": "Pa$SW0RD", "B": "Pa$$HOME", "C": "$2b$10$abc", "D": "5$"}},
        {"command": "sh", "args": ["-c", 'X=1; run "$1" $X $HOME']},
        {"command": "docker", "args": ["run", "image", "/bin/bash", "-o", "pipefail", "-lc", "run $HOME $X"]},
        {"command": "node", "args": ["-e", "const $x = 1"]},
        {"url": "http://127.0.0.1:9/mcp?$filter=a&$top=1"},
    ],
)
def test_a_dollar_that_is_no_placeholder_stays(entry, tmp_path):
    assert entry_as_read(tmp_path, entry, HOME="/home/me").model_dump(include=set(entry)) == entry


def test_an_argument_can_use_its_entrys_env(tmp_path):
    assert entry_as_read(tmp_path, {"command": "x", "args": ["$PORT"], "env": {"PORT": 80}}).args == ["80"]
