"""A rule's `when`, in CEL. It is checked when it is set, and gives true, false or an error that holds no value."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from counterfoil.errors import suggest
from counterfoil.util.jsontext import JsonObject

if TYPE_CHECKING:
    import cel

logging.getLogger("cel").disabled = True  # It quotes the value on which a function fails.

MAX_LENGTH = 2000
VARIABLES = ("arguments", "client", "subject", "tool")

ArgumentPath = tuple[str, ...]

_TYPE_NAMES = "bool bytes double int list map null_type string type uint".split()
_BUILT_IN_FUNCTIONS = """
    bytes contains double duration dyn endsWith int matches size startsWith string timestamp type uint
    getDate getDayOfMonth getDayOfWeek getDayOfYear getFullYear getHours getMilliseconds getMinutes getMonth getSeconds
""".split()

# The library lists an expression's variables and functions, but gives no syntax tree. These find the rest in its text.
_STRING = r"""(?:[rR](?:"{3}.*?"{3}|'{3}.*?'{3}|"[^"]*"|'[^']*')|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
_STEP = r"""\s*(?:\.\s*(\w+)\b(?!\s*\()|\[\s*(?:"([^"\\]*)"|'([^'\\]*)')\s*\])"""
_LITERAL = rf"""(?:{_STRING}|-?\d+(?:\.\d+)?|true|false)(?![\w.'"])"""
_COMPARED = rf"""\s*(?:[=!]=|in\b)\s*(?P<compared>{_LITERAL}|\[(?:\s*{_LITERAL}\s*,?)+\s*\])"""
_TOKEN = re.compile(
    rf"""//[^\n]*
    |(?:"(?P<in_double>[^"\\]*)"|'(?P<in_single>[^'\\]*)')\s+in\s+arguments\b(?!\s*[.\[])
    |\.\s*matches\(\s*(?P<pattern>{_STRING})\s*\)
    |{_STRING}
    |(?<![\w.])(?P<arguments>arguments)\b(?P<steps>(?:{_STEP})*)(?=(?:{_COMPARED})?)
    |\.\s*(?:all|exists|exists_one|filter|map)\(\s*(?P<item>\w+)
    |\b(?P<null>null)\b""",
    re.VERBOSE | re.DOTALL,
)


class Undecidable(Exception):
    """The condition cannot be worked out for this call. Its text says why, in a phrase."""

    def __init__(self, reason: str, missing: str | None = None) -> None:
        super().__init__(reason)
        self.missing = missing
        """The last step of the path that the call lacks, if that is the cause."""


@dataclass(frozen=True)
class Condition:
    program: "cel.Program"
    paths: tuple[ArgumentPath, ...]
    """The arguments that it reads by name."""
    reads_all_arguments: bool
    """It also reads them in some other way, as in `size(arguments)`."""
    names_null: bool
    compared: tuple[tuple[ArgumentPath, Any], ...]
    """Each argument and literal that it tests for equality."""

    def holds(self, variables: JsonObject) -> bool:
        """Raises Undecidable."""
        if not self.names_null:  # Many models send null for each optional argument that they do not use.
            variables = variables | {"arguments": _without_nulls(variables["arguments"])}
        result = self._evaluate(variables)
        # In CEL, "7" == 7 is just false. But a source may well read the one as the other.
        for path, retyped in self._retyped(variables["arguments"]):
            try:
                depends_on_type = self._evaluate(variables | {"arguments": retyped}) != result
            except Undecidable:  # The condition needs the type that was sent.
                continue
            if depends_on_type:
                raise Undecidable(f"{'.'.join(path)} has the wrong type for it")
        return result

    def _retyped(self, arguments: JsonObject) -> Iterator[tuple[ArgumentPath, JsonObject]]:
        """The arguments, with one replaced by a literal that it matches in all but type."""
        for path, literal in self.compared:
            value = value_at(arguments, path)
            is_named = any(other == path and _is_same(value, each) for other, each in self.compared)
            if not is_named and _looks_like(value, literal):
                yield path, _with_value(arguments, path, literal)

    def _evaluate(self, variables: JsonObject) -> bool:
        import cel

        try:
            value = self.program.execute(cel.Context(variables, _more_functions()))
        except KeyError as error:
            raise self._missing(str(error.args[0])) from None
        except Exception:  # The library's message may quote a value, which may be a secret.
            raise Undecidable("a value has the wrong type or form for it") from None
        if not isinstance(value, bool):
            raise Undecidable("it gives neither true nor false")
        return value

    def _missing(self, key: str) -> Undecidable:
        for path in self.paths:
            if key in path:
                return Undecidable(f"the call has no {'.'.join(path[: path.index(key) + 1])}", key)
        return Undecidable("a value that it reads is missing")


@lru_cache(4096)
def compile_condition(text: str) -> Condition:
    """Raises ValueError, which says where the fault is."""
    import cel  # It takes 30 MB, which a config with no rules never needs.

    if len(text) > MAX_LENGTH:
        raise ValueError(f"a condition may have at most {MAX_LENGTH} characters")
    try:
        program = cel.compile(text)
    except ValueError as error:
        raise ValueError(_syntax_fault(text, str(error))) from None

    tokens = list(_TOKEN.finditer(text))
    _check_names(program, items=[token["item"] for token in tokens if token["item"]])
    for token in tokens:
        if token["pattern"]:
            _check_pattern(token["pattern"])
    paths = [path for path in map(_path_in, tokens) if path is not None]
    named = tuple(dict.fromkeys(filter(None, paths)))
    names_null = any(token["null"] for token in tokens)
    compared = tuple(pair for token in tokens for pair in _compared_in(token))
    condition = Condition(program, named, () in paths, names_null, compared)
    if not paths:  # Every other variable is text, so one try shows whether the types fit.
        _check_types(program)
    return condition


def _syntax_fault(text: str, message: str) -> str:
    place = re.search(r"ERROR: <input>:(\d+):(\d+): (?:Syntax error: )?(.*?)(?: expecting .*)?$", message, re.MULTILINE)
    lines = text.split("\n")
    if not place or not 0 < int(place[1]) <= len(lines):
        return "this is not valid CEL"
    line, column = int(place[1]), int(place[2])
    rest = lines[line - 1][max(column - 1, 0) :].strip()
    where = f"column {column}" if len(lines) == 1 else f"line {line}, column {column}"
    found = f"at {rest[:30]!r}" if rest else "where it ends too soon"
    is_python = re.match(r"=(?!=)|(?:and|or|not)\b|[\u2018\u201c]", rest)
    advice = ". CEL has ==, &&, || and !, and straight quotes" if is_python else ""
    return f"this is not valid CEL: see {where}, {found}{advice}"


def _check_names(program: "cel.Program", items: list[str]) -> None:
    """The library finds an unknown name only when a call reaches it."""
    for name in program.variables():
        if name not in (*VARIABLES, *items, *_TYPE_NAMES):
            hint = suggest(name, (*VARIABLES, "true", "false"))
            raise ValueError(f"there is no '{name}' to read.{hint} Start from {', '.join(VARIABLES)}, and quote text")
    known = [*_BUILT_IN_FUNCTIONS, *_more_functions()]
    for name in program.functions():
        if name[0].isalpha() and name not in known:
            raise ValueError(f"there is no function '{name}'.{suggest(name, known)}")


def _check_pattern(literal: str) -> None:
    import cel

    try:
        cel.evaluate(f"''.matches({literal})")
    except RuntimeError:
        raise ValueError(f"{literal[:100]} is not a valid regular expression") from None


def _check_types(program: "cel.Program") -> None:
    import cel

    try:
        value = program.execute(cel.Context(dict.fromkeys(VARIABLES, "1"), _more_functions()))
    except TypeError:
        raise ValueError("its types do not fit; client, subject and tool are text") from None
    except Exception:  # As for an index past the end, which a real value may have.
        return
    if not isinstance(value, bool):
        raise ValueError("it must give true or false")


def _path_in(token: re.Match[str]) -> ArgumentPath | None:
    """Empty for `arguments` as a whole, and None for any other token."""
    asked_for = token["in_double"] or token["in_single"]
    if asked_for:
        return (asked_for,)
    if not token["arguments"]:
        return None
    return tuple("".join(step) for step in re.findall(_STEP, token["steps"]))


def _compared_in(token: re.Match[str]) -> list[tuple[ArgumentPath, Any]]:
    import cel

    path = _path_in(token)
    if not path or not token["compared"]:
        return []
    literal = cel.evaluate(token["compared"])
    return [(path, each) for each in (literal if isinstance(literal, list) else [literal])]


def _is_same(value: Any, literal: Any) -> bool:
    """In Python, though not in CEL, True == 1."""
    return bool(value == literal) and isinstance(value, bool) == isinstance(literal, bool)


def _looks_like(value: Any, literal: Any) -> bool:
    """As "7" does like 7, 1 like true, and ["main"] like "main"."""
    if isinstance(value, list):
        return any(_looks_like(item, literal) for item in value)
    if isinstance(value, str) and isinstance(literal, str):
        return value == literal
    return value is not None and (value == literal or str(value).strip().lower() == str(literal).lower())


def value_at(arguments: Any, path: ArgumentPath) -> Any:
    """None if there is none. Where the path meets something other than an object, that is its value."""
    for name in path:
        if not isinstance(arguments, dict):
            break
        arguments = arguments.get(name)
    return arguments


def _with_value(holder: Any, path: ArgumentPath, value: Any) -> Any:
    if not path or not isinstance(holder, dict):
        return value
    return holder | {path[0]: _with_value(holder[path[0]], path[1:], value)}


@cache
def _more_functions() -> dict[str, Any]:
    from cel.stdlib import EXTENSIONS

    functions = {**EXTENSIONS["core"], **EXTENSIONS["strings"]}
    return functions | {name: _for_text_only(functions[name]) for name in ("lowerAscii", "upperAscii")}


def _for_text_only(function: Callable[[str], str]) -> Callable[[Any], str]:
    """The library's would join a list's items, or an object's keys."""

    def checked(value: Any) -> str:
        if not isinstance(value, str):
            raise TypeError("it takes text")
        return function(value)

    return checked


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
