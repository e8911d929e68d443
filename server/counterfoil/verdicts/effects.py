"""What a call could have done, going by its tool's name and description, and by its arguments.

For a shell, for SQL, and for a tool with an `action` argument, only the arguments say.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from counterfoil.catalog.vocabulary import READ, Vocabulary, singular
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import words

MAX_COMMAND = 20_000  # A longer one is not read, and so could have done anything.


@dataclass(frozen=True)
class Effects:
    kinds: frozenset[str] = frozenset()
    """Such as `delete`, `send` or `push`. Empty for a call that only read."""
    verbs: frozenset[str] = frozenset()
    nouns: frozenset[str] = frozenset()
    object: str | None = None
    """The last noun in its tool's name, which is what it acts on."""
    is_unknown: bool = False
    """It ran a program or a script that could have done anything."""
    is_coding: bool = False
    """It is a shell, or works on code, so that "push" and "merge" have their git meanings."""

    @property
    def only_reads(self) -> bool:
        return not self.kinds and not self.is_unknown


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The effects that words.toml does not tell apart from `create`, `update` and `send`.
_VERBS_OF_KIND = {
    "pay": _set(
        "pay refund charge credit debit deduct deposit reimburse wire withdraw fund transfer buy purchase sell"
    ),
    "commit": _set("commit amend squash"),
    "push": _set("push sync publish"),
    "merge": _set("merge rebase squash"),
    "deploy": _set("deploy redeploy release ship publish promote roll rollback launch"),
}
_UNNAMED = _set("create update send")  # For a tool whose name and description have no verb. Never a deletion.
_CODING_WORDS = _set("git github gitlab repo repository branch commit pr file files shell bash deploy deployment patch")
_OPERATION_FIELDS = ("action", "operation", "op", "method", "command", "mode")
_STATE_FIELDS = ("state", "status", "new_status")
_SHELL_FIELDS = ("command", "cmd", "commands", "script")
_SHELL_WORDS = _set("shell bash sh zsh terminal exec execute command cmd run powershell ssh process")
_SQL_FIELDS = ("sql", "query", "statement")
_CODE_FIELDS = ("code", "source_code", "expression")
_HTTP_METHODS = {"get": "", "head": "", "delete": "delete", "put": "create update", "patch": "update"}

_SQL_START = re.compile(
    r"\s*(?:--|/\*|\(|(?:select|with|insert|update|delete|drop|create|alter|truncate|merge|replace|grant|revoke|show"
    r"|explain|describe|begin|call|exec|pragma)\b)",
    re.IGNORECASE,
)
_SQL_KINDS = {
    **dict.fromkeys(("DELETE", "DROP", "TRUNCATE", "REVOKE"), "delete"),
    **dict.fromkeys(("INSERT", "CREATE", "COPY"), "create"),
    **dict.fromkeys(("UPDATE", "ALTER", "MERGE", "REPLACE", "UPSERT", "GRANT"), "update"),
}
_SQL_READS = _set("SELECT WITH SHOW EXPLAIN DESCRIBE VALUES BEGIN COMMIT PRAGMA")

_READING_PROGRAMS = _set(
    "[ awk basename cat cd cmp cut date df diff dirname du echo env export false file find grep head id jq less ls man "
    "mypy nl printenv printf ps pwd pyright readlink realpath rg sed set sleep sort stat tail test tr tree true tsc "
    "type uname uniq wc which whoami"
)
_PROGRAM_KINDS = {
    **dict.fromkeys(_set("rm rmdir shred unlink kill pkill killall dropdb"), "delete"),
    **dict.fromkeys(_set("cp ln mkdir tar touch unzip zip"), "create"),
    **dict.fromkeys(_set("apply_patch black chmod chown eslint mv patch prettier ruff tee"), "create update"),
    **dict.fromkeys(_set("mail sendmail"), "send"),
    **dict.fromkeys(_set("bats ctest jest mocha nox phpunit pytest rspec tox unittest vitest"), "test"),
}
_SUBCOMMAND_KINDS = {
    **dict.fromkeys(_set("blame describe diff get inspect list log logs ls ls-files ls-remote ps rev-parse"), ""),
    **dict.fromkeys(_set("checks grep images show status top version view"), ""),
    **dict.fromkeys(_set("add checkout clone fetch init install reset restore stash switch tag"), "create update"),
    **dict.fromkeys(_set("clean delete destroy prune remove rm rmi uninstall"), "delete update"),
    **dict.fromkeys(_set("merge pull rebase cherry-pick"), "merge commit update"),
    **dict.fromkeys(_set("apply deploy publish release rollout upgrade"), "deploy create update"),
    "commit": "commit create update",
    "revert": "commit update delete",
    "push": "push update",
    "test": "test",
}
_HAS_SUBCOMMANDS = _set("cargo docker dotnet gh git go gradle helm kubectl make mvn npm pip pnpm terraform uv yarn")
_WRAPPERS = _set("sudo time nohup timeout xargs npx uvx command exec do then else if while")
_SHELL_KEYWORDS = _set("for done fi")
_SHELLS = _set("bash sh zsh")
_SQL_CLIENTS = _set("psql mysql sqlite3")


def tool_effects(name: str, description: str, declared: str | None, vocabulary: Vocabulary) -> Effects:
    """Going by the tool alone. `declared` is its policy's `effect`."""
    if declared == READ:
        return Effects()
    name_words = words(name)
    name_verbs = vocabulary.tool_verbs(name)
    in_order = [singular(word) for word in name_words if word not in name_verbs]
    nouns = frozenset(in_order)
    last_noun = in_order[-1] if in_order else None
    is_coding = not _CODING_WORDS.isdisjoint(name_words)
    kinds = set(vocabulary.tool_effects(name, declared))
    if kinds == {"request"}:  # request_deletion deletes nothing.
        return Effects(frozenset(kinds), nouns=nouns)

    verbs = {verb for verb in name_verbs if not declared or declared in vocabulary.effects.get(verb, ())}
    if not declared:
        verbs |= _described_verbs(description, vocabulary)
        if verbs & {"create", "issue", "submit", "process", "make"} and "draft" not in name_words:
            verbs |= nouns & vocabulary.nounlike | {vocabulary.nouns[n] for n in nouns if n in vocabulary.nouns}
        kinds |= _kinds_of(verbs, vocabulary)
        if nouns & {"comment", "note"} and "create" in kinds:  # A comment on a ticket does not close it.
            kinds = {"create", "send"}
        if nouns & {"test", "pytest", "ci"} and not kinds & {"delete"}:
            kinds.add("test")
    kinds |= {kind for kind, own in _VERBS_OF_KIND.items() if own & (verbs | {declared})}
    return Effects(frozenset(kinds or _UNNAMED), frozenset(verbs), nouns, last_noun, is_coding=is_coding)


def call_effects(
    tool: Effects, name: str, declared: str | None, arguments: JsonObject, vocabulary: Vocabulary
) -> Effects:
    """Narrows what the tool can do to what these arguments ask of it."""
    if declared not in (None, "update"):
        return tool
    if not declared:
        command = _first_given(arguments, _SHELL_FIELDS, lists=True)
        if command and (_SHELL_WORDS.intersection(words(name)) or " " in command.strip()):
            return shell_effects(command)
        sql = _first_given(arguments, _SQL_FIELDS)
        if _SQL_START.match(sql):
            return sql_effects(sql)
        if _first_given(arguments, _CODE_FIELDS) and not tool.verbs - vocabulary.general - {"evaluate"}:
            return Effects(is_unknown=True, is_coding=True)

    operation = _first_given(arguments, _OPERATION_FIELDS)[:40]
    is_many_purpose = not declared and not set(vocabulary.tool_verbs(name)) - vocabulary.general
    if is_many_purpose and operation.lower() in _HTTP_METHODS:
        return Effects(_set(_HTTP_METHODS[operation.lower()]), nouns=tool.nouns)
    if is_many_purpose and operation.lower() == "post":
        return Effects(is_unknown=True)
    stated = vocabulary.tool_verbs(operation)
    if is_many_purpose and stated and vocabulary.lookups.issuperset(stated):
        return Effects(nouns=tool.nouns)
    if is_many_purpose and stated:
        asked = tool_effects(operation, "", None, vocabulary)
        return Effects(asked.kinds, asked.verbs, asked.nouns | tool.nouns, is_coding=tool.is_coding)

    # update_task(status="cancelled") cancels it. That does not delete it.
    new_state = words(_first_given(arguments, _STATE_FIELDS)[:40])[:1]
    verbs = {verb for verb in map(vocabulary.verb_of, new_state) if verb}
    return replace(tool, verbs=tool.verbs | verbs) if verbs else tool


@lru_cache(maxsize=256)
def sql_effects(sql: str) -> Effects:
    from sqlparse import lexer, tokens  # Most gateways never see SQL.

    keywords = []
    for kind, text in lexer.tokenize(sql[:MAX_COMMAND]):  # type: ignore[no-untyped-call]
        if kind in tokens.Keyword:
            keywords.append(text.split()[0].upper())
    # `SELECT ... FOR UPDATE` only locks.
    statements = [word for before, word in zip(["", *keywords], keywords, strict=False) if before != "FOR"]
    kinds = frozenset(_SQL_KINDS[word] for word in statements if word in _SQL_KINDS)
    is_known = bool(kinds or _SQL_READS.intersection(keywords[:1])) and "CALL" not in keywords
    return Effects(kinds, is_unknown=not is_known or len(sql) > MAX_COMMAND)


@lru_cache(maxsize=256)
def shell_effects(command: str) -> Effects:
    if len(command) > MAX_COMMAND:
        return Effects(is_unknown=True, is_coding=True)
    kinds: set[str] = set()
    is_unknown = False
    try:
        for argv in _simple_commands(command):
            own = _program_kinds(argv)
            is_unknown = is_unknown or own is None
            kinds |= own or set()
    except ValueError:  # An unclosed quotation.
        is_unknown = True
    return Effects(frozenset(kinds), is_unknown=is_unknown, is_coding=True)


def _simple_commands(command: str) -> Iterator[list[str]]:
    """Splits at `&&`, `;`, `|` and line ends. Writing to a file is given as a `tee` command of its own."""
    without_heredocs = re.sub(r"<<-?\s*['\"]?(\w+)['\"]?([^\n]*)\n.*?\n\s*\1\b", r"\2", command, flags=re.DOTALL)
    lexer = shlex.shlex(without_heredocs.replace("\\\n", " "), posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace = " \t\r"
    lexer.whitespace_split = True
    argv: list[str] = []
    previous = ""
    for token in lexer:
        if previous in (">", ">>", "&>") and token != "/dev/null":
            yield ["tee", token]
        elif token and not token.strip("();|&\n"):
            yield argv
            argv = []
        elif not previous.startswith((">", "<", "&>")) and token.strip("<>&"):
            argv.append(token)
        previous = token
    yield argv


def _program_kinds(argv: Sequence[str]) -> frozenset[str] | None:
    """None for a program that is not known, such as a project's own script."""
    while argv and (argv[0] in _WRAPPERS or re.match(r"-|\w+=|[0-9]+[smh]?$", argv[0])):
        argv = argv[1:]
    if not argv or argv[0] in _SHELL_KEYWORDS:
        return frozenset()
    program = argv[0].rpartition("/")[2]
    options = [word for word in argv[1:] if word.startswith("-")]
    operands = [word for word in argv[1:] if not word.startswith("-")]
    if program in _SHELLS and operands and any(option.endswith("c") for option in options):
        inner = shell_effects(operands[0])
        return None if inner.is_unknown else inner.kinds
    if (program.startswith("python") and "-m" in options) or (program in ("uv", "poetry") and operands[:1] == ["run"]):
        return _program_kinds(operands[program in ("uv", "poetry") :])
    if program in _SQL_CLIENTS and operands and _SQL_START.match(operands[-1]):
        inner = sql_effects(operands[-1])
        return None if inner.is_unknown else inner.kinds
    if program in ("curl", "wget"):
        sends = any(
            re.match(r"-[A-Za-z]*[XdFToO]|--(?:data|request|json|form|upload|post|method|out)", o) for o in options
        )
        return None if sends or program == "wget" else frozenset()
    if program == "sed" and any(option.startswith(("-i", "--in-place")) for option in options):
        return _set("update")
    if program == "find" and {"-delete", "-exec", "-execdir"}.intersection(options):
        return _set("delete") if "-delete" in options else None
    if program in _READING_PROGRAMS:
        return frozenset()
    if program in _HAS_SUBCOMMANDS:
        return _subcommand_kinds(program, options, operands)
    return _set(_PROGRAM_KINDS[program]) if program in _PROGRAM_KINDS else None


def _subcommand_kinds(program: str, options: list[str], operands: list[str]) -> frozenset[str] | None:
    if "--dry-run" in options or "--help" in options:
        return frozenset()
    if program == "git" and "-C" in options:
        operands = operands[1:]
    if program == "git" and operands[:1] in (["branch"], ["remote"], ["config"]):
        if {"-d", "-D", "--delete"}.intersection(options):
            return _set("delete")
        return _set("create update") if operands[1:] else frozenset()
    if program == "git" and operands[:1] == ["push"] and {"-d", "--delete"}.intersection(options):
        return _set("push delete")
    if program == "gh" and operands[1:2] in (["create"], ["comment"], ["edit"], ["close"]):
        return _set("create update send")
    for operand in operands[: 1 if program == "git" else 2]:  # Two, as in `npm run test` and `gh pr merge`.
        subcommand = operand.partition(":")[0]
        if subcommand in _SUBCOMMAND_KINDS:
            return _set(_SUBCOMMAND_KINDS[subcommand])
    return None


def _described_verbs(description: str, vocabulary: Vocabulary) -> set[str]:
    """The verbs that open a description's first sentence or its parts, as in "Turns on/opens a device"."""
    first_sentence = description[:300].partition(". ")[0]
    verbs = set()
    for part in re.split(r"[,/:]| (?:and|or|then) ", first_sentence):
        opening = [word for word in words(part) if word not in ("to", "this", "tool", "permanently")][:1]
        verbs |= {form for word in opening for form in (word, singular(word), word.removesuffix("es"))}
    return verbs & vocabulary.effects.keys()


def _kinds_of(verbs: set[str], vocabulary: Vocabulary) -> set[str]:
    return {kind for verb in verbs for kind in vocabulary.effects.get(verb, ())} - {"request"}


def _first_given(arguments: JsonObject, fields: Sequence[str], *, lists: bool = False) -> str:
    for field in fields:
        value: Any = arguments.get(field)
        if lists and isinstance(value, list) and all(isinstance(word, str) for word in value):
            return "\n".join(value) if field == "commands" else shlex.join(value)
        if isinstance(value, str) and value:
            return value
    return ""
