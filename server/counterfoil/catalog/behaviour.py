"""What a tool's name, description and parameters say that it does. Its hints alone are not enough to go by."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from counterfoil.catalog import schemas
from counterfoil.catalog.vocabulary import built_in_vocabulary, singular
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import words

# The vocabulary's other look-up verbs can also act: git_pull, report_spam, verify_email.
_READING_VERBS = frozenset(
    "browse calculate cat compare compute count describe diff display estimate explain fetch find get grep inspect "
    "list look lookup ls peek preview query read retrieve search show stat summarise summarize view".split()
)
# Verbs that look-ups use too: open_nodes, resolve_library_id, generate_chart.
_HARMLESS_VERBS = frozenset(
    "authenticate build complete connect correct export generate give login make open resolve return snapshot solve "
    "start".split()
)
# These can be nouns, but seldom are at the start of a name.
_NOUNLIKE_CHANGES = frozenset(
    "archive book charge commit invite mark merge place post refund reply set transfer update".split()
)
# For a name that is not split into words, such as deleteall.
_RUN_TOGETHER = re.compile(r"(?:delete|remove)(?!d)|destroy|flush|purge|rmdir|shutdown|truncate(?!d)")
_READ_NOUNS = frozenset("details diffs history info log logs options policy stats status tree".split())
_SHOWN_TO_OTHERS = frozenset("alert dialog message notification popup toast".split())
_SIDE_EFFECT = re.compile(
    r"^\W*(?:pop|dequeue|consume|claim|acquire)s?\b|\bfor sale\b|\bside[ -]effects?:"
    r"|\b(?:is|will be) (?:\w+ly )?(?:created|changed|deleted|removed|marked)\b(?! (?:by|at|on|in|after|before)\b)",
    re.IGNORECASE,
)
_QUESTION_WORDS = frozenset("can dry has how is plan should simulate".split())
_DETERMINERS = frozenset("a an the it them its this that all each one new".split())
_JOINING_WORDS = frozenset("and or then also will automatically".split())
_STATEMENT_WORDS = frozenset("sql cypher graphql statement stmt command cmd script".split())
_STATEMENT_TOOL = re.compile(r"sql\b|\b(?:cypher|graphql|shell|bash)\b", re.IGNORECASE)
_DATABASE = re.compile(r"\b(?:db|database|query)\b")
_FREE_TEXT_PARAMETERS = frozenset("args code input q queries query text".split())
_READING_STATEMENT = re.compile(r"\s*(?:select|show|describe|explain|ls|cat|grep|pwd)\b[^;&|>]*;?\s*", re.IGNORECASE)
OPERATION_PARAMETERS = frozenset({"action", "http_method", "method", "op", "operation"})
REST_KEY = "counterfoil/rest"


@dataclass(frozen=True)
class RestFacts:
    """What a REST source notes in a tool's definition about its operation. Policies are drafted from it."""

    method: str
    path: str
    """With the tool's arguments between braces."""
    deleted_if: dict[str, Any] = field(default_factory=dict)
    """For a GET: each field that marks the record as deleted, with the value that does so. None stands for any."""
    may_stay: bool = False
    """For a DELETE: the record may still be there afterwards, because the work goes on or only archives it."""

    def as_json(self) -> JsonObject:
        return {name: value for name, value in vars(self).items() if value}


def rest_facts(definition: JsonObject) -> RestFacts | None:
    """None for a tool of another kind of source. One behind another gateway has them too."""
    noted = definition.get("_meta", {}).get(REST_KEY)
    if not isinstance(noted, dict) or not all(isinstance(noted.get(name), str) for name in ("method", "path")):
        return None
    deleted_if = noted.get("deleted_if")
    deleted_if = deleted_if if isinstance(deleted_if, dict) else {}
    return RestFacts(noted["method"], noted["path"], deleted_if, bool(noted.get("may_stay")))


def may_be_read_only(definition: JsonObject) -> bool:
    """Whether a `readOnlyHint` can be believed."""
    is_destructive = definition.get("annotations", {}).get("destructiveHint") is True
    return not is_destructive and not _name_says_it_changes(definition["name"])


def _name_says_it_changes(name: str) -> bool:
    vocabulary = built_in_vocabulary()
    name_words = words(name)
    if not name_words or name_words == ["add"] or name_words[0] in _QUESTION_WORDS:
        return False
    verbs = vocabulary.tool_verbs(name)
    if not verbs:
        return bool(_RUN_TOGETHER.match(name_words[0]))

    last_word = name_words[-1]
    is_about_reading = last_word in _READ_NOUNS | (_READING_VERBS - {"read"})
    for verb in verbs:
        effects = vocabulary.effects.get(verb, ())
        if "delete" in effects or (verb in ("set", "update") and last_word == "status"):
            return True
        is_a_verb = verb in _NOUNLIKE_CHANGES or verb not in vocabulary.nounlike | _HARMLESS_VERBS
        if effects and is_a_verb and (verb in ("create", "send", "write") or not is_about_reading):
            return True
    return False


def reads_as_look_up(name: str, description: str, schema: JsonObject) -> bool:
    """Whether an action only reads. That loosens its guards, so its name, description and parameters must all agree."""
    vocabulary = built_in_vocabulary()
    if not vocabulary.is_look_up(name, description) or _describes_a_change(description):
        return False
    if _takes_a_statement(name, description, schema) or _takes_an_operation(schema):
        return False

    name_words = words(name)
    verbs = vocabulary.tool_verbs(name)
    shows_to_others = {"show", "display"}.intersection(verbs) and _SHOWN_TO_OTHERS.intersection(name_words)
    if "return" in verbs or shows_to_others:
        return False
    if verbs and _READING_VERBS.issuperset(verbs):
        return True
    is_described_so = _opens_with_reading_verb(description)
    if not verbs and vocabulary.lookup_nouns.intersection(name_words[-1:]):
        return is_described_so or len(name_words) <= 2  # git_status
    return is_described_so and not _name_says_it_changes(name)


def _opens_with_reading_verb(description: str) -> bool:
    """As in "Lists the files", or "Use this tool to search"."""
    for word in words(description[:100]):
        if word not in ("to", "this", "tool", "use"):
            forms = {word, singular(word), word.removesuffix("es")}
            return "return" in forms or not forms.isdisjoint(_READING_VERBS)
    return False


def _describes_a_change(description: str) -> bool:
    """As in "Book a cab", "Reads a message and marks it as seen", or "Gets a folder, creating it if need be"."""
    vocabulary = built_in_vocabulary()
    if _SIDE_EFFECT.search(description[:500]):
        return True
    first, *later = description[:500].split(". ")[:2]
    # A sentence such as "Use this before you delete one" is advice.
    later = [sentence for sentence in later if not sentence.startswith(("Use", "Call", "Filter"))]
    # Punctuation becomes "and", so that a verb which starts a clause always follows a joining word.
    text = re.sub(r"[.,;(] ?", " and ", ". ".join(["", first, *later]))
    said = words(text.replace(" it ", " and it "))
    for index, (before, word) in enumerate(pairwise(said), start=1):
        verb = vocabulary.verb_of(word)
        is_past = word in vocabulary.participles and word != verb  # "open and closed issues"
        if before not in _JOINING_WORDS or not verb or is_past or verb in _HARMLESS_VERBS | _READING_VERBS:
            continue
        following = said[index + 1 : index + 3]
        if following[:1] != ["and"]:  # That "and" may be the one that was put before "it".
            following = following[:1]
        has_object = not _DETERMINERS.isdisjoint(following)
        is_noun = verb in vocabulary.nounlike or word in vocabulary.nouns
        if has_object or not is_noun:
            return True
    return False


def _takes_a_statement(name: str, description: str, schema: JsonObject) -> bool:
    for parameter, node in schemas.properties(schema).items():
        if _names_a_statement(parameter):
            return True
        own_description = node.get("description", "") if isinstance(node, dict) else ""
        about = f"{' '.join(words(name))} {description[:500]} {own_description}"
        if parameter.lower() not in _FREE_TEXT_PARAMETERS:
            continue
        if _STATEMENT_TOOL.search(about) or _DATABASE.search(" ".join(words(name))):
            return True
        if "quer" in parameter.lower() and re.search("(?i)database|postgres|statement", about):
            return True
    return False


def _takes_an_operation(schema: JsonObject) -> bool:
    """A parameter that chooses what the tool does, unless all its choices only read."""
    for parameter, node in schemas.properties(schema).items():
        if parameter.lower() in OPERATION_PARAMETERS:
            choices = node.get("enum") if isinstance(node, dict) else None
            if not isinstance(choices, list) or not _all_read(choices):
                return True
    return False


def _all_read(operations: Iterable[Any]) -> bool:
    return all(_READING_VERBS.intersection(words(str(operation))[:1]) for operation in operations)


def _names_a_statement(parameter: str) -> bool:
    parameter_words = words(parameter)
    if "sql" in parameter_words or parameter_words == ["command", "line"]:
        return True
    return bool(_STATEMENT_WORDS.intersection(map(singular, parameter_words[-1:])))


def runs_a_change(arguments: JsonObject) -> bool:
    """Whether a reported call passes SQL or a command that may do more than read."""
    for parameter, value in arguments.items():
        if not isinstance(value, str):
            continue
        if _names_a_statement(parameter) and not _READING_STATEMENT.fullmatch(value):
            return True
        if parameter == "query" and re.match(r"(?i)\s*(?:insert into|delete from|drop table|update \S+ set)\b", value):
            return True
    return False
