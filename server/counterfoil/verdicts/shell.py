"""The kinds of effect that a shell command could have had, going by the programs that it runs."""

import re
import shlex
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from counterfoil.verdicts.sql import MAX_LENGTH, UNKNOWN, is_sql, sql_kinds

MAX_NESTING = 3  # Of `sh -c` and `$(...)`.
EDIT = "edit"
"""Stands among the kinds for a change to what files hold."""


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NOTHING: frozenset[str] = frozenset()
_ANYTHING = _set(UNKNOWN)

_SUBSTITUTION = r"[$<>]\([^()]*+\)|`[^`]*+`"
_ARITHMETIC = r"\$\(\([^()]*+\)\)"
# shlex alone would not do: it cannot tell the operator > from the quoted ">", and takes any # for a comment.
_TOKEN = re.compile(
    r"(?P<space>[ \t\r]++|\\\r?\n|#[^\n]*+)"
    r"|(?P<redirection>[0-9]*+(?:<<<|<<-?|[<>]&|>>|>\||[<>](?!\())|&>>?)"
    r"|(?P<separator>[\n;|&()])"
    rf"""|(?P<word>(?:{_ARITHMETIC}|{_SUBSTITUTION}|[^ \t\r\n;|&()<>`'"\\]|\\[^\r\n]"""
    r"""|'[^']*+'|"(?:[^"\\]|\\.)*+")++)""",
    re.DOTALL,
)
_EXPANSION = re.compile(rf"\\.|'[^']*+'|{_ARITHMETIC}|(?P<command>{_SUBSTITUTION})")
_HERE_DOCUMENT = re.compile(r"(?<!<)<<-? ?['\"\\]?(\w++)")

_READING_PROGRAMS = _set(
    ": [ [[ awk basename cat cd cmp column cut date df diff dirname du echo exit export false file find grep head "
    "hostname id jq less ls man mypy nl popd printenv printf ps pushd pwd pyright read readlink realpath rg sed seq "
    "set sleep sort stat tail test tr tree true tsc type uname uniq unset wait wc which whoami "
    "bat cloc comm egrep expr fd free lsof md5sum nproc od paste rev sha256sum strings tac uptime whereis "
    "dir Get-ChildItem Get-Content Get-Location Select-Object Select-String Test-Path"
)
_PROGRAM_KINDS = {
    **dict.fromkeys(_set("rm rmdir shred unlink dropdb"), "delete"),
    **dict.fromkeys(_set("kill pkill killall"), "delete update"),
    **dict.fromkeys(_set("cp ln mkdir tar touch unzip zip"), "create"),
    **dict.fromkeys(_set("chmod chown"), "create update"),
    **dict.fromkeys(_set("black eslint gofmt mv prettier ruff tee"), "create update edit"),
    **dict.fromkeys(_set("apply_patch patch"), "create update delete edit"),
    **dict.fromkeys(_set("mail sendmail"), "send"),
    **dict.fromkeys(_set("bats ctest jest mocha nox phpunit pytest rspec tox unittest vitest"), "test"),
}
_SUBCOMMAND_KINDS = {
    **dict.fromkeys(_set("blame describe diff get inspect list log logs ls ls-files ls-remote ps rev-parse"), ""),
    **dict.fromkeys(_set("checks df freeze grep history images outdated plan reflog show status top version view"), ""),
    **dict.fromkeys(_set("add checkout clone fetch init install reset restore stash switch tag"), "create update"),
    **dict.fromkeys(_set("clean delete destroy prune remove rm rmi uninstall"), "delete update"),
    **dict.fromkeys(_set("merge pull rebase cherry-pick"), "merge commit update"),
    **dict.fromkeys(_set("apply deploy publish release rollout upgrade"), "deploy create update"),
    "commit": "commit create update",
    "revert": "commit update delete",
    "push": "push update",
    "test": "test",
}
# Where a subcommand means something else than it usually does.
_OWN_SUBCOMMAND_KINDS = {
    **dict.fromkeys(("docker pull", "go get", "npm ci", "pnpm upgrade", "yarn upgrade"), "create update"),
    **dict.fromkeys(("git apply", "git mv"), "create update edit"),
    "helm install": "deploy create update",
}
_HAS_SUBCOMMANDS = _set("cargo docker dotnet gh git go gradle helm kubectl make mvn npm pip pnpm terraform uv yarn")
_OPTIONS_WITH_VALUES = _set("-C -c -R --context --git-dir --namespace --prefix --repo --work-tree")
_DRY_RUNS = _set("--dry-run --dry-run=client --dry-run=server --dry-run=true --dryrun --help --collect-only")
# Each runs the command that follows it. These of its options take a value.
_WRAPPERS = {
    **dict.fromkeys(_set("! { command do elif else exec if nohup npx then time until uvx while"), _NOTHING),
    "env": _set("-u -C"),
    "nice": _set("-n"),
    "sudo": _set("-u -g --user"),
    "timeout": _set("-s -k"),
    "xargs": _set("-I -L -P -d -n"),
    "run": _set("--extra --group --python --with"),  # After uv or poetry.
}
_KEYWORDS = _set("} done fi for")
_SHELLS = _set("bash sh zsh")
_SQL_CLIENTS = _set("psql mysql sqlite3")


@lru_cache(maxsize=256)
def shell_kinds(command: str, nesting: int = 0) -> frozenset[str]:
    """Empty if it only reads."""
    if len(command) > MAX_LENGTH or nesting > MAX_NESTING:
        return _ANYTHING
    kinds: set[str] = set()
    argv: list[str] = []
    redirection = ""
    try:
        for role, text in _tokens(_without_here_documents(command) + "\n"):
            if role == "redirection":
                redirection = text
            elif role == "separator":
                kinds |= _command_kinds(argv, nesting)
                argv = []
            elif role == "substitution":
                kinds |= shell_kinds(text, nesting + 1)
            elif redirection:
                kinds |= _redirection_kinds(redirection, text)
                redirection = ""
            else:
                argv.append(text)
    except ValueError:
        kinds.add(UNKNOWN)
    return frozenset(kinds)


def _without_here_documents(command: str) -> str:
    lines = command.split("\n")
    last_line_with = {line.strip(): number for number, line in enumerate(lines)}
    kept = []
    delimiter = None
    for number, line in enumerate(lines):
        if delimiter:
            delimiter = None if line.strip() == delimiter else delimiter
            continue
        kept.append(line)
        opening = _HERE_DOCUMENT.search(line)
        if opening and last_line_with.get(opening[1], 0) > number:
            delimiter = opening[1]
    return "\n".join(kept)


def _tokens(command: str) -> Iterator[tuple[str, str]]:
    """Each token's role and text. A word is unquoted, and comes after the commands that are substituted into it."""
    position = 0
    while position < len(command):
        token = _TOKEN.match(command, position)
        if not token or not token.lastgroup:
            raise ValueError("a quotation is not closed")
        position = token.end()
        if token.lastgroup == "word":
            for expansion in _EXPANSION.finditer(token[0]):
                if expansion["command"]:
                    yield "substitution", expansion["command"].lstrip("$<>")[1:-1]
            word = _EXPANSION.sub(lambda expansion: "$" if expansion["command"] else expansion[0], token[0])
            yield "word", "".join(shlex.split(word))
        elif token.lastgroup != "space":
            yield token.lastgroup, token[0]


def _redirection_kinds(operator: str, target: str) -> frozenset[str]:
    is_descriptor = operator.endswith("&") and (target.isdigit() or target == "-")
    if ">" not in operator or is_descriptor or target.startswith("/dev/"):
        return _NOTHING
    return _set("create update edit")


def _unwrapped(argv: list[str]) -> list[str]:
    """Without what comes before the program, as in `sudo -u app env A=1 uv run python -m pytest`."""
    takes_value = _NOTHING
    for position, (before, word) in enumerate(pairwise(["", *argv])):
        name = word.rpartition("/")[2]
        following = argv[position + 1 : position + 2]
        is_runner = (name in ("uv", "poetry") and following == ["run"]) or (
            name.startswith("python") and following == ["-m"]
        )
        if before == "command" and word in ("-v", "-V"):  # It only says where a program is.
            return []
        if is_runner or before in takes_value or re.match(r"-|\w++=|[0-9.]++[smh]?$", word):
            continue
        if name not in _WRAPPERS or (name == "run" and before not in ("uv", "poetry")):
            return argv[position:]
        takes_value = _WRAPPERS[name]
    return []


def _command_kinds(argv: list[str], nesting: int) -> frozenset[str]:
    argv = _unwrapped(argv)
    if not argv or argv[0] in _KEYWORDS or argv[1:] in (["--version"], ["-V"]) or _DRY_RUNS.intersection(argv):
        return _NOTHING
    program = argv[0].rpartition("/")[2]
    options = [word for word in argv[1:] if word.startswith("-")]
    operands = [word for word in argv[1:] if not word.startswith("-")]
    if program in _SHELLS:
        scripts = [word for before, word in pairwise(argv) if before.startswith("-") and _has_flag([before], "c")]
        return shell_kinds(scripts[0], nesting + 1) if scripts else _ANYTHING
    if program in _SQL_CLIENTS:
        statements = [operand for operand in operands if is_sql(operand) and " " in operand]
        return sql_kinds("\n;".join(statements)) if statements else _ANYTHING
    if program == "curl":
        return _curl_kinds(argv, options)
    if program == "sed" and (_has_flag(options, "i") or any(option.startswith("--in-place") for option in options)):
        return _set("update edit")
    if program == "find":
        return _find_kinds(argv, nesting)
    if program in _READING_PROGRAMS:
        return _NOTHING
    if program in _HAS_SUBCOMMANDS:
        return _subcommand_kinds(program, argv[1:], options)
    return _set(_PROGRAM_KINDS.get(program, UNKNOWN))


def _has_flag(options: list[str], letters: str) -> bool:
    """Whether one of these one-letter options is given, alone or with others, as `n` is in `-fn`."""
    groups = [option.partition(".")[0] for option in options if not option.startswith("--")]
    return any(letter in group for group in groups if group[1:].isalpha() for letter in letters)


def _curl_kinds(argv: list[str], options: list[str]) -> frozenset[str]:
    method = re.search(r" (?:-[a-zA-Z]{0,8}X ?|--request[ =])(\w+)", " ".join(argv))
    if method and method[1].upper() == "DELETE":
        return _set("delete")
    has_body = any(re.match(r"-[a-zA-Z]{0,8}[dFT]|--(?:data|json|form|upload)", option) for option in options)
    if has_body or (method and method[1].upper() not in ("GET", "HEAD")):
        return _ANYTHING
    saves = _has_flag(options, "oO") or "--output" in options
    return _set("create") if saves and "/dev/null" not in argv else _NOTHING


def _find_kinds(argv: list[str], nesting: int) -> frozenset[str]:
    if "-delete" in argv:
        return _set("delete")
    starts = [position + 1 for position, word in enumerate(argv) if word in ("-exec", "-execdir")]
    if len(starts) > 1:
        return _ANYTHING
    return _command_kinds(argv[starts[0] :], nesting) if starts else _NOTHING


def _subcommand_kinds(program: str, arguments: list[str], options: list[str]) -> frozenset[str]:
    takes_value = _OPTIONS_WITH_VALUES | {"-n"} if program in ("kubectl", "helm") else _OPTIONS_WITH_VALUES
    pairs = pairwise(["", *arguments])
    operands = [word for before, word in pairs if not word.startswith("-") and before not in takes_value]
    if not operands:
        return _ANYTHING
    if program == "make" and "-n" in options:
        return _NOTHING
    if program in ("make", "mvn", "gradle"):  # Every operand is a target.
        targets = [operand.partition(":")[0] for operand in operands if "=" not in operand]
        return _set(" ".join(_SUBCOMMAND_KINDS.get(target, UNKNOWN) for target in targets) if targets else UNKNOWN)
    own = _OWN_SUBCOMMAND_KINDS.get(f"{program} {operands[0]}")
    if own:
        return _set(own)
    if program == "git":
        return _git_kinds(operands[0], operands[1:], options)
    if program == "gh" and operands[:2] == ["release", "create"]:
        return _set("create deploy")
    if program == "gh" and operands[:2] == ["pr", "merge"] and ("--delete-branch" in options or "-d" in options):
        return _set("merge commit update delete")
    if program in ("npm", "pnpm", "uv", "yarn") and operands[0] == "version" and operands[1:]:
        return _set("update edit")
    if program == "gh" and operands[1:2] in (["create"], ["comment"], ["edit"], ["close"]):
        return _set("create update send")
    candidates = operands[:2]  # Two, as in `npm run test` and `gh pr merge`.
    if operands[0] in ("release", "rollout"):  # As in `gh release list` and `kubectl rollout status`.
        candidates.reverse()
    for operand in candidates:
        subcommand = operand.partition(":")[0]
        if subcommand in _SUBCOMMAND_KINDS:
            return _set(_SUBCOMMAND_KINDS[subcommand])
    return _ANYTHING


def _git_kinds(subcommand: str, operands: list[str], options: list[str]) -> frozenset[str]:
    deletes = _has_flag(options, "dD") or "--delete" in options
    if subcommand in ("add", "clean", "push", "rm") and _has_flag(options, "n"):  # Short for --dry-run.
        return _NOTHING
    if "--abort" in options:
        return _set("update")
    if subcommand == "push" and (deletes or any(operand.startswith(":") for operand in operands)):
        return _set("push delete")
    if subcommand in ("branch", "config", "remote", "stash", "tag", "worktree"):
        first = operands[0] if operands else ""
        if deletes or first in ("clear", "drop", "prune", "remove", "rm"):
            return _set("delete")
        lists = first in ("get-url", "list", "show") or {"-l", "--list", "--contains", "--merged"}.intersection(options)
        needed = {"stash": 0, "config": 2}.get(subcommand, 1)  # With fewer operands, it only prints.
        return _NOTHING if lists or len(operands) < needed else _set("create update")
    return _set(_SUBCOMMAND_KINDS.get(subcommand, UNKNOWN))
