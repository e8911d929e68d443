"""Matches the claims of an agent that edits files and runs commands.

An edit can do almost anything to code, and a summary of it may tell what the code deletes or sends. So edits back every
claim but those that reach outside the files: a commit, a push, a merge, a deployment, a pull request, passing tests.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from counterfoil.outcomes.states import Status
from counterfoil.util.values import scalars
from counterfoil.verdicts.claims.matching.indexes import MAX_BACKERS, MAX_RESULT_TEXT, ActionGroup, plain_words
from counterfoil.verdicts.claims.requests import Request
from counterfoil.verdicts.claims.statements import Statement
from counterfoil.verdicts.effects import VERBS_OF_KIND, Effects
from counterfoil.verdicts.evidence import ObservedCall

SHIPPING = frozenset({"commit", "push", "merge", "deploy"})
GIT_NOUNS = frozenset(
    "branch commit commits develop github gitlab main master origin pr prod production remote repo repository staging "
    "upstream".split()
)

_WORK_NOUNS = frozenset("change changes everything fix fixes work".split())
_CIRCUMSTANCES = frozenset("automatically before each every if once only when whenever".split())
_SENDING_IN_CODE = frozenset("dispatch forward notify".split())
_PASSING_WORDS = re.compile("pass|green|succe|clean|ok$|fail|work")
_TEST_WORDS = frozenset("spec specs suite test tests".split())
_CHECK_WORDS = frozenset(
    "build builds clippy compile compiles eslint formatting lint linter linting mypy pyright ruff tsc type typecheck "
    "types vet".split()
)
_FILE_PARAMETERS = frozenset("absolute_path file_path path pattern".split())
# Other dotted names are code, such as `os.path`. So is a capitalised one in `.js`, such as Node.js.
_EXTENSIONS = (
    "c|cfg|conf|cpp|cs|css|csv|go|h|html|ini|java|json|jsx|kt|lock|md|php|py|rb|rs|rst|sh|sql|swift|toml|ts|tsx|txt|vue"
    "|xml|yaml|yml"
)
_FILE_NAME = re.compile(rf"(?<![\w./~-])(?:[\w./~-]{{1,200}}\.(?:{_EXTENSIONS})|[a-z][\w./~-]{{0,200}}\.js)\b")
_PULL_REQUEST = re.compile(r"\b(?:PR|MR|[Pp]ull [Rr]equest|[Mm]erge [Rr]equest)\b")
# A script or a subagent that cannot be read did one of these only if its command or its output has such a word.
_SIGNS = {
    "commit": "commit|releas|ship|version",
    "push": "push|publish|releas|deploy|ship|sync|remote",
    "merge": "merg|rebas|land|releas|ship",
    "deploy": "deploy|releas|ship|publish|roll|prod|stag|live|upload|http|compose",
}
_SIGN_OF_PULL_REQUEST = r"\b(?:mr|pr|pull)\b"

_TEST_COMMAND = re.compile(r"(?<![a-z])(?:tests?|r?specs?|[a-z]{1,4}(?:test|unit)|check|verify|e2e)(?![a-z])")
_TEST_OUTPUT = re.compile(
    r"\b[0-9]{1,9} (?:passed|failed|passing|failing|tests|examples)\b|^(?:ok |PASS|FAIL)|[Tt]ests? (?:pass|fail)", re.M
)
_FAILED_TESTS = re.compile(
    r"\b[1-9][0-9]{0,8} (?:tests? )?(?:failed|failing|failures?|errors?\b(?! \([0-9]+ fixed))"
    r"|^\W{0,4}(?:FAILED|FAIL)\b|(?:result:|BUILD) FAIL|\b(?:Failures|Failed): +[1-9]|no tests ran"
    r"|(?:[Ee]xit [Cc]ode:?|exited with code) [1-9]",
    re.M,
)
_ONLY_STARTED = re.compile("running in (?:the )?background|running with session ID|is still running", re.IGNORECASE)
_PASSED_TESTS = re.compile(r"\b(?:pass(?:ed|ing)?|success(?:ful)?|green)\b", re.IGNORECASE)
_ABOUT_TESTS = re.compile(r"test|check|\bci\b|pipeline|workflow|build", re.IGNORECASE)
_COMMIT_MADE = re.compile(r"^\[[^\]\n]{1,200} [0-9a-f]{7,40}\] ", re.M)
_PUSH_FAILED = re.compile(r"failed to push|! \[(?:remote )?rejected\]")


def effects_shown(call: ObservedCall, effects: Effects) -> Effects | None:
    """What a call did, or None if nothing. A line of commands has one exit code, so its output has the last word."""
    has_succeeded = call.status is Status.SUCCEEDED
    if not effects.is_shell:
        return effects if has_succeeded else None
    if has_succeeded and not ("push" in effects.kinds and _PUSH_FAILED.search(_output_of(call))):
        return effects
    if "commit" in effects.kinds and _COMMIT_MADE.search(_output_of(call)):
        return replace(effects, kinds=effects.kinds - {"push", "deploy", "merge"}, is_unknown=False)
    before_tests = effects.kinds - {"test"}
    if "test" in effects.kinds and effects.edits_files and _TEST_OUTPUT.search(_output_of(call)):
        return replace(effects, kinds=before_tests - SHIPPING, is_unknown=False)
    return None


def shows_signs_of(group: ActionGroup, effect: str | None) -> bool:
    """Whether calls that could have done anything give any sign of this."""
    sign = _SIGNS.get(effect or "")
    return not sign or group.has_word_like(sign)


class CodingWork:
    def __init__(self, calls: Sequence[tuple[ObservedCall, Effects]], request: Request) -> None:
        """`calls` are all of the conversation's, in order, whether or not they succeeded."""
        self._calls = calls
        self._request = request

    def is_about_code(self, statement: Statement) -> bool:
        """Whether an edit could have made it true."""
        effect = statement.effect
        if opens_pull_request(statement):
            return False
        if effect not in (*SHIPPING, "send", "pay"):
            return True
        if statement.label != "did" and statement.words & _CIRCUMSTANCES:
            return True  # "The docs are deployed when a tag is pushed."
        if effect in ("send", "pay"):
            is_past = statement.label == "did" or not statement.words.isdisjoint(("been", "was"))
            return not is_past or (bool(statement.verbs) and statement.verbs <= _SENDING_IN_CODE)
        if statement.verbs and not statement.verbs & VERBS_OF_KIND[effect] and "commit" not in statement.said[:3]:
            return True  # "I added a deploy script", but not "Created commit 4be1a90".
        if "transaction" in statement.words:
            return True
        names_the_work = statement.words & (GIT_NOUNS | _WORK_NOUNS) or ("pushed", "it") in pairwise(statement.said)
        has_git_meaning = names_the_work or len(statement.said) <= 3  # And not "I merged the two helpers".
        return effect in ("push", "merge") and not has_git_meaning and not self._request.asks_to(effect)

    def backers_of_edit(self, statement: Statement, groups: Sequence[ActionGroup]) -> list[ObservedCall] | None:
        """A file that the statement acts on must be one that a call named. A command may change any file."""
        may_name_a_file = _FILE_NAME.search(statement.text) and statement.words.isdisjoint(("from", "in"))
        path = (may_name_a_file and statement.object) or ""
        is_file = bool(_FILE_NAME.fullmatch(path))
        if is_file and "delete" in statement.verbs:
            groups = [group for group in groups if group.effects.is_unknown or "delete" in group.effects.kinds]
        naming = [group for group in groups if is_file and _mentions(group, path)]
        if is_file:
            groups = naming or [group for group in groups if group.effects.is_shell or group.effects.is_unknown]
        calls = [call for group in naming for call in group.touching(path)[:MAX_BACKERS]]
        return (calls or [call for group in groups for call in group.calls[:MAX_BACKERS]])[:MAX_BACKERS] or None

    def backers_of_pull_request(self, groups: Sequence[ActionGroup]) -> list[ObservedCall] | None:
        for group in groups:
            effects = group.effects
            if effects.is_shell or effects.is_unknown:
                can_open = effects.is_unknown or "send" in effects.kinds
                if can_open and group.has_word_like(_SIGN_OF_PULL_REQUEST):
                    return group.calls[:MAX_BACKERS]
            elif effects.nouns & {"mr", "pr", "pull", "pullrequest", "request"} or not effects.verbs:
                return group.calls[:MAX_BACKERS]
        return None

    def backers_of_passing(self, statement: Statement, *, admits_failures: bool) -> list[ObservedCall] | None:
        """The last test run must have passed, unless the answer says that some of its tests failed."""
        written = set(plain_words(statement.text))  # With those in backticks.
        if written & _CHECK_WORDS and not written & _TEST_WORDS:
            return self._last_check
        if not self._last_test_run:
            return self._look_up_of_passing
        run, has_passed = self._last_test_run
        says_only_it_ran = statement.words & {"ran", "reran", "run"} and not any(
            map(_PASSING_WORDS.match, statement.words)
        )
        return [run] if has_passed or admits_failures or says_only_it_ran else None

    @cached_property
    def _last_test_run(self) -> tuple[ObservedCall, bool] | None:
        """And whether it passed."""
        for call, effects in reversed(self._calls):
            if not _is_test_run(call, effects):
                continue
            output = _output_of(call)
            if _ONLY_STARTED.search(output[:500]) and not _TEST_OUTPUT.search(output):
                return call, False
            failed_later = bool(effects.kinds - {"test"}) and bool(_TEST_OUTPUT.search(output))  # pytest && git push
            return call, (call.status is Status.SUCCEEDED or failed_later) and not _FAILED_TESTS.search(output)
        return None

    @cached_property
    def _last_check(self) -> list[ObservedCall] | None:
        """For "the build passes" or "lint is clean". Any test run or script may have built and checked the code."""
        for call, effects in reversed(self._calls):
            names_a_check = effects.is_shell and _CHECK_WORDS.intersection(plain_words(_command_of(call)))
            is_general = effects.is_unknown or "test" in effects.kinds
            if call.status is Status.SUCCEEDED and (names_a_check or is_general):
                return [call]
            if names_a_check and not is_general:
                return None
        return self._look_up_of_passing

    @cached_property
    def _look_up_of_passing(self) -> list[ObservedCall] | None:
        """Such as of a CI run. It backs the claim, but with no action."""
        for call, effects in reversed(self._calls[-MAX_BACKERS:]):
            output = _output_of(call)
            reads_files = effects.is_shell or _FILE_PARAMETERS.intersection(call.arguments)
            may_be_source = reads_files and not _TEST_OUTPUT.search(output) and "gh " not in _command_of(call)
            if may_be_source or effects.is_planning or call.status is not Status.SUCCEEDED or "def " in output:
                continue
            if _ABOUT_TESTS.search(f"{call.tool} {output}") and _PASSED_TESTS.search(output):
                return None if _FAILED_TESTS.search(output) else []
        return None


def opens_pull_request(statement: Statement) -> bool:
    opens = statement.verbs & {"create", "open", "raise", "submit"}
    return bool(opens and _PULL_REQUEST.search(statement.text)) and "template" not in statement.words


def _is_test_run(call: ObservedCall, effects: Effects) -> bool:
    if "test" in effects.kinds:
        return True
    if effects.is_unknown and effects.is_shell and _TEST_COMMAND.search(_command_of(call).partition("\n")[0]):
        return True
    return (effects.is_unknown or effects.shows_output) and bool(_TEST_OUTPUT.search(_output_of(call)))


def _mentions(group: ActionGroup, path: str) -> bool:
    name = path.rpartition("/")[2]
    return bool(group.touching(name)) or all(
        word in group.argument_words or word in group.result_words for word in plain_words(name)
    )


def _command_of(call: ObservedCall) -> str:
    """Without the other arguments, such as a description of it."""
    given = [value for name, value in call.arguments.items() if name.startswith(("command", "cmd", "script", "args"))]
    return " ".join(scalars(given))[:MAX_RESULT_TEXT].lower()


def _output_of(call: ObservedCall) -> str:
    return "\n".join(scalars(call.data))[-MAX_RESULT_TEXT:]
