"""Reads an outcome from the sentences of a result.

Every function takes text from which the call's own arguments have been removed, since an echo says nothing.
"""

import re

from counterfoil.outcomes import phrases
from counterfoil.outcomes.phrases import (
    ANY_DONE,
    MADE,
    any_of,
    effects_in,
    is_mishap,
    is_state,
    own_effects,
    reports_effect,
    verbs_of,
)
from counterfoil.outcomes.states import Status

LONGEST_READ = 4000
"""A result that reports a failure does so near its start. Only an exit code is also looked for at the end."""
_LONGEST_STATEMENT = 160
_MOST_SENTENCES = 6
_MOST_PREAMBLE_LINES = 20

_BULLETS = re.compile(r"[\W_]{0,8}")
_FAILURE_SIGNS = re.compile("[\u274c\u274e\u2716\u2717\u2718\u26d4\U0001f6ab]")
_QUOTED = re.compile(r"```.*?(?:```|\Z)|\"[^\"\n]*\"|`[^`\n]*`|\u201c[^\u201d\n]*\u201d|(?<!\w)'[^'\n]*'(?!\w)", re.S)
_SENTENCE_END = re.compile(r"[.!?;](?:\s|$)|\n")
_CLAUSE_END = re.compile(r"[.!?;:](?:\s|$)|\n")

_HUNG_UP = re.compile(r"(?:the )?(?:server|peer|remote|upstream)(?: \w+)? closed (?:the )?connection", re.IGNORECASE)
_CUT_JSON_ERROR = re.compile(r'\{\s*"(?:errors?"\s*:\s*[\[{\s]*"\w|(?:ok|success)"\s*:\s*false)')
_ERROR_CODE = re.compile(r"[A-Za-z]+(?:_[A-Za-z]+){1,5}")
_HTML = any_of(r"<(?:!doctype html|html|head)\b")

# Lines that come before the one that says how it went.
_PROGRESS = any_of(r"(?!(?:no|some)thing )[a-z-]+ing [^:]*$")
_HEADING = any_of(r"(?:[\w ]{0,40} )?(?:results?|response|summary|complete|finished)\W*$")
_WARNING = any_of(r"(?:\w*warning|warn|notice|note|hint)\b\W{0,3}[:\]]", r"npm (?:warn|notice) ")
_ALL_WELL = any_of(r"(?:\w+ ){0,2}(?<!not )(?:done|ok|ready|complete|success)[.!]?$")

# Words of failure that report none.
_NEW_STATE = any_of(r"\b(?:is|are) now\b(?! (?:invalid|unavailable))|\bfrom now on\b")
_PRESENT_STATE = any_of(r"\b(?:is|are) (?!now\b)")
_RECORD_FIELD = any_of(r"\n\W{0,4}(?:assignee|priority|reporter|labels|author|due date)\W{0,2}:")
_NO_NEWS = any_of(r"too many\b|(?:an? )?(?:error|exception) (?:occurred|while|when|during)\b")
_ERRORS_AS_OBJECT = any_of(
    r"\b(?:fixed|corrected|resolved|cleared|dismissed|acknowledged|logged|ignored|deleted|removed|purged|retried) "
    r"(?:all |[0-9]+ \w+(?:,| and) )?[0-9]+ (?:\w+ )?(?:errors?|failures?|failed)\b"
)
_NO_LATER_FAILURE = any_of(
    r"(?:you )?(?:cannot|can't|can not)\b", r"status\b", r"[^:]*: 0\b", r"(?:no|0) ", r"sorry|unfortunately"
)
_OBSTACLE = any_of(phrases.ABSENCE.pattern, r"already exists|not provided", r"^no (?:\S+ ){1,2}(?:was|were) \w+")
_REMEDY_STARTS = re.compile(r"[.,;:\n] *| so | and | - ")
_TALLY = re.compile(r": [0-9]+(?: \w+|,|\n)")

# An effect inside an error.
_UNDONE = any_of(r"\brolled back\b", r"\bno changes were (?:made|saved)\b", r"\bnothing was (?:changed|sent)\b")
_DOUBT = any_of(rf"\b(?:may|might)(?: or may not| still| already)? have been {ANY_DONE}\b")
_CONTRAST = any_of(r"[,;.]? (?:but|however|although|though)\b,? ")
_CLAUSE_BREAK = any_of(_CLAUSE_END.pattern, _CONTRAST.pattern, r",? (?:after|and then|then) |, (?=[0-9])| - ")
_LABEL = any_of(r"(?:[\w.]+ ){0,2}\w*(?:error|exception)(?: -?[0-9]+| (?:executing|calling) tool \S+)?$", r"\W*$")
_WENT_WELL = any_of(r"(?<!nothing )(?<!never )\b(?:went through|worked|took effect)$")
_EARLIER_EFFECT = any_of(r"\b(?:again|twice|already)\b")
_REFUSED_VERB = any_of(r"\b(?:cannot|can't|could not|couldn't|(?:unable|failed) to) (?:be )?(\w+)")


def read_error(text: str, tool: str) -> Status:
    """For a text that is known to be an error: whether the action may have had its effect first."""
    if is_mishap(text[:LONGEST_READ]):
        return Status.UNKNOWN
    prose = _prose(text)
    if _UNDONE.search(prose):
        return Status.FAILED
    if _DOUBT.search(prose) or _has_effect_before_but(prose, tool) or _has_effect_beside_error(prose, tool):
        return Status.UNKNOWN
    return Status.FAILED


def read_text(text: str, tool: str) -> Status:
    """For a text that its source did not mark as an error."""
    if _CUT_JSON_ERROR.match(text) or _HUNG_UP.match(text):
        return read_error(text, tool)
    if _HTML.match(text):
        heading = phrases.HTML_ERROR.search(text[:LONGEST_READ])
        return read_error(heading[1], tool) if heading else Status.SUCCEEDED
    if _ERROR_CODE.fullmatch(text):
        text = text.replace("_", " ")  # channel_not_found

    prose = _without_preamble(_prose(text), tool)
    opening = _CLAUSE_END.split(prose, maxsplit=1)[0]
    is_marked = bool(_FAILURE_SIGNS.search(text[:4]))
    if _is_good_news(opening, tool) and not (is_marked and _PRESENT_STATE.search(opening)):
        return Status.UNKNOWN if _then_fails(prose, opening, tool) else Status.SUCCEEDED
    if _says_it_failed(prose, tool) or is_marked:
        return read_error(text, tool)
    return Status.SUCCEEDED


def opens_with_effect(text: str, tool: str) -> bool:
    return _is_good_news(_CLAUSE_END.split(_prose(text), maxsplit=1)[0], tool)


def _prose(text: str) -> str:
    """Without quotations and code, which are someone else's words, and without a leading bullet or emoji."""
    plain = text[:LONGEST_READ].replace("\u2019", "'").replace("\r\n", "\n").replace("...\n", "\n")
    return _unbulleted(_QUOTED.sub("X", plain)).strip()


def _unbulleted(text: str) -> str:
    bullets = _BULLETS.match(text)
    return text[bullets.end() :] if bullets else text


def _without_preamble(prose: str, tool: str) -> str:
    """Without the progress, headings and warnings above the line that says how it went."""
    for _ in range(_MOST_PREAMBLE_LINES):
        line, _newline, rest = prose.partition("\n")
        if _WARNING.match(line):
            return _from_first_effect(prose, tool)
        if not rest or not _is_preamble(line, tool):
            break
        prose = _unbulleted(rest.lstrip())
    return prose


def _is_preamble(line: str, tool: str) -> bool:
    is_candidate = _PROGRESS.match(line) or _HEADING.match(line)
    return bool(is_candidate) and not _states_failure(line) and not reports_effect(line, tool)


def _from_first_effect(warning: str, tool: str) -> str:
    """A warning is no failure if the work was then done."""
    for end in list(_SENTENCE_END.finditer(warning))[:_MOST_SENTENCES]:
        rest = _unbulleted(warning[end.end() :])
        if opens_with_effect(rest, tool) or _ALL_WELL.match(rest) or warning.startswith("NOTICE:"):
            return rest
    return warning


def _is_good_news(clause: str, tool: str) -> bool:
    """Whether a clause reports an effect, and no failure comes first: "Build 4 marked as failed" does."""
    effects = list(effects_in(clause, tool))
    if not effects:
        return bool(_NEW_STATE.search(clause)) and not phrases.ERROR_OPENING.match(clause)
    if effects[0].start() == 0:
        return True
    before = clause[: effects[0].start()]
    if _NO_NEWS.match(before) or (is_state(clause, effects[0]) and "cannot be" in clause):
        return False  # "Too many posts created", "It is closed and cannot be changed"
    is_last_word = not clause[effects[-1].end() :].strip(" .!*_")
    is_own = effects[0][0].lower() in own_effects(tool)
    if is_last_word or is_own:
        # The first word may only name the object, as in "Invalid rows removed" and "Error tracking enabled".
        return not phrases.ABSENCE.search(before) and not phrases.REFUSAL.search(before, 1)
    return not _states_failure(before) and not phrases.ERROR_OPENING.match(clause)


def _states_failure(statement: str) -> bool:
    if phrases.ERROR_OPENING.match(statement):
        return not statement.lower().startswith(("no ", "0 ", "zero ", "without "))  # "No errors."
    return bool(phrases.ABSENCE.search(statement) or phrases.REFUSAL.search(statement))


def _says_it_failed(prose: str, tool: str) -> bool:
    """For a text that does not open with an effect."""
    first = _SENTENCE_END.split(prose, maxsplit=1)[0]
    if _RECORD_FIELD.search(prose) and not first.lower().startswith(("error", "failed")):
        return False  # the first line is a ticket's title
    if phrases.ERROR_OPENING.match(prose):
        return not first.lower().startswith(("no error", "no exception", "no failure", "0 ", "zero ", "without "))
    if phrases.ERROR_LINE.search(prose) or ("commit" in verbs_of(tool) and "\nnothing to commit" in prose):
        return True
    if len(first) > _LONGEST_STATEMENT or first.endswith("..") or not _states_failure(first):
        return False
    return not _follows_effect(first, tool) and not _made_up_for(prose, tool)


def _follows_effect(sentence: str, tool: str) -> bool:
    """Whether the words of failure are a title after an effect, as in "Done: closed Login failed"."""
    found = [match for pattern in (phrases.ABSENCE, phrases.REFUSAL) if (match := pattern.search(sentence))]
    before = sentence[: min((match.start() for match in found), default=0)]
    has_effect = any(not is_state(before, effect) for effect in effects_in(before, tool))
    return has_effect and not phrases.LATER_FAILURE.search(sentence)


def _made_up_for(prose: str, tool: str) -> bool:
    """As in "Folder not found, so it was created", or "It already exists; updated it instead"."""
    obstacle = _OBSTACLE.search(prose)
    if not obstacle:
        return False
    clauses = _REMEDY_STARTS.split(prose[obstacle.end() :], maxsplit=3)[:3]
    remedies = {effect[0].lower() for clause in clauses for effect in effects_in(clause, tool)}
    is_in_its_place = bool(remedies) and "instead" in prose
    return is_in_its_place or not remedies.isdisjoint(MADE | own_effects(tool) | {"updated"})


def _then_fails(prose: str, opening: str, tool: str) -> bool:
    """Whether a failure follows the effect. What follows a colon is the record's own text, unless it is a tally."""
    is_quoting = prose.startswith(f"{opening}:") and not _TALLY.match(prose, len(opening))
    own_words = opening if is_quoting else prose
    if phrases.LATER_FAILURE.search(own_words) and phrases.LATER_FAILURE.search(_ERRORS_AS_OBJECT.sub("", own_words)):
        return True
    later = _SENTENCE_END.split(own_words, maxsplit=_MOST_SENTENCES)[1:_MOST_SENTENCES]
    return any(_is_later_failure(_unbulleted(sentence), tool) for sentence in later if sentence)


def _is_later_failure(sentence: str, tool: str) -> bool:
    warning = _WARNING.match(sentence)
    if warning:
        sentence = sentence[warning.end() :].lstrip()
    if not phrases.ERROR_OPENING.match(sentence) or _NO_LATER_FAILURE.match(sentence):
        return False
    return not _is_good_news(sentence.partition(":")[0], tool)


def _has_effect_before_but(error: str, tool: str) -> bool:
    """As in "The card was charged, but the order could not be saved"."""
    contrast = _CONTRAST.search(error)
    if not contrast:
        return False
    clause = _CLAUSE_END.split(error[: contrast.start()])[-1]
    if not _is_good_news(clause, tool):
        return bool(_WENT_WELL.search(clause))
    return _speaks_of_this_call(clause, tool) or bool(phrases.FAILED_STEP.search(error, contrast.end()))


def _has_effect_beside_error(error: str, tool: str) -> bool:
    """As in "Could not send the receipt. The order was created", but not "Cannot cancel it: it was delivered"."""
    clauses = _CLAUSE_BREAK.split(error, maxsplit=_MOST_SENTENCES)[:_MOST_SENTENCES]
    clauses = [clause for clause in clauses if not _LABEL.match(clause)]
    done = [clause for clause in clauses if _is_good_news(clause, tool) and _speaks_of_this_call(clause, tool)]
    if not done or _EARLIER_EFFECT.search(error):
        return False
    if any("successfully" in clause.lower() for clause in done):
        return True

    troubles = [clause for clause in clauses if clause not in done]
    own = own_effects(tool)
    did_own_work = any(effect[0].lower() in own for clause in done for effect in effects_in(clause, tool))
    refused_verbs = {verb.lower() for clause in troubles for verb in _REFUSED_VERB.findall(clause)}
    is_own_work_refused = not refused_verbs.isdisjoint(verbs_of(tool) | own)
    has_failed_step = any(phrases.FAILED_STEP.search(clause) for clause in troubles)
    if is_own_work_refused:
        # "Sent 3. Failed to send 2" did some of its work. In "Cannot delete it: it was deleted", that is the reason.
        return has_failed_step and clauses[0] in done
    return has_failed_step or (did_own_work and bool(troubles))


def _speaks_of_this_call(clause: str, tool: str) -> bool:
    """Whether its effect is likely to be this call's work, and not the state in which the call found things."""
    verbs = {effect[0].lower() for effect in effects_in(clause, tool) if not is_state(clause, effect)}
    return not verbs.isdisjoint(MADE | own_effects(tool))
