"""The English phrases in which a result says that it worked, failed, or broke down on the way."""

import re
from collections.abc import Iterator
from functools import lru_cache

from counterfoil.util.redaction import words


def any_of(*alternatives: str) -> re.Pattern[str]:
    return re.compile("|".join(alternatives), re.IGNORECASE)


# Words that say that something was done: "Deleted 3 rows", but not "not deleted" or "deleted rows are".

MADE = frozenset(
    "added appended applied booked captured charged committed copied created debited deployed exported generated "
    "imported inserted placed posted processed pushed queued recorded saved scheduled sent stored submitted "
    "transferred uploaded written wrote succeeded successful successfully".split()
)
"""In an error these still speak of the call. The rest of `DONE` may be its reason, as in "token revoked"."""
DONE = MADE | frozenset(
    "accepted acknowledged approved archived assigned attached canceled cancelled changed cleared clicked closed "
    "completed configured deleted delivered disabled dismissed dropped edited enabled filed filled fixed flagged "
    "forwarded installed invited issued labeled labelled linked logged marked merged modified moved muted navigated "
    "noted opened paid patched published purged refunded registered removed renamed reopened replaced replied "
    "reported reserved reset resolved restarted restored retried reverted revoked scaled set shared snoozed staged "
    "started stopped switched synced tagged updated".split()
)
ANY_DONE = f"(?:{'|'.join(sorted(DONE))})"

_IRREGULAR = {
    "build": ("built",),
    "buy": ("bought",),
    "hide": ("hidden",),
    "make": ("made",),
    "pay": ("paid",),
    "reset": ("reset",),
    "sell": ("sold",),
    "send": ("sent",),
    "set": ("set",),
    "timeout": ("timed",),
    "write": ("wrote", "written"),
}
_WORD = re.compile(r"(?<![\w=-])[A-Za-z]+(?![\w=(-])")
_NO_EFFECT_BEFORE = any_of(
    r"(?:\b(?:not|never|no|none|nothing|already|previously|be|being|if|unless|until|once|when|0)|n't)(?: \S+){0,2} $",
    r"\b(?:an?|the|only|will|would|access|permission|connection) $",
    r"\b(?:fail\w*|unable|cannot|can't|could|couldn't|to)\b",
    r"^no \w",
)
_STATE_BEFORE = any_of(r"\b(?:is|are)(?: \S+){0,2} $")
_NO_EFFECT_AFTER = any_of(
    r":? (?:0|no|none|nothing|by|since|earlier|already|elsewhere)\b",
    r" (?:\S+ ){1,3}ago\b",
    r" (?!and |but )[a-z]+ (?:are|is|cannot|can't|must|may|can)\b",  # "Published entries are kept"
    r" with (?:an? )?(?:non-?zero )?(?:exit|return)",
)
_TIMED_OUT_MEMBER = any_of(r" out for\b")


@lru_cache(maxsize=4096)
def verbs_of(tool: str) -> frozenset[str]:
    """The words of a name up to its first known verb. What follows is the object: update_issue issues nothing."""
    verbs = set()
    for word in words(tool):
        verbs.add(word)
        if not DONE.isdisjoint(_past_forms(word)):
            break
    return frozenset(verbs)


@lru_cache(maxsize=4096)
def own_effects(tool: str) -> frozenset[str]:
    """The words in which a tool would report its own work, such as "rejected" for reject_expense."""
    return frozenset(form for verb in verbs_of(tool) for form in _past_forms(verb))


def effects_in(statement: str, tool: str) -> Iterator[re.Match[str]]:
    own = own_effects(tool)
    for found in _WORD.finditer(statement):
        word = found[0].lower()
        if word not in DONE and word not in own:
            continue
        before = statement[max(0, found.start() - 60) : found.start()]
        if _NO_EFFECT_BEFORE.search(before) or _NO_EFFECT_AFTER.match(statement, found.end()):
            continue
        if word not in own and is_state(statement, found):
            continue  # "The board is archived" is news only from a tool that archives
        if word == "timed" and not _TIMED_OUT_MEMBER.match(statement, found.end()):
            continue
        yield found


def reports_effect(statement: str, tool: str) -> bool:
    return any(effects_in(statement, tool))


def is_state(statement: str, verb: re.Match[str]) -> bool:
    """Whether it says how something is, and not what happened to it."""
    return bool(_STATE_BEFORE.search(statement, max(0, verb.start() - 60), verb.start()))


def _past_forms(verb: str) -> tuple[str, ...]:
    """Every way that a verb might be spelled in the past. Those that are no words never match."""
    if verb in _IRREGULAR:
        return _IRREGULAR[verb]
    if verb.endswith("e"):
        return (f"{verb}d",)
    return (f"{verb}ed", f"{verb}{verb[-1]}ed", f"{verb.removesuffix('y')}ied")


# Phrases in which a result says that it failed.


_REASON_PHRASE = (
    "(?:bad request|unauthori[sz]ed|payment required|forbidden|not found|method not allowed|conflict|(?<=410 )gone"
    "|unprocessable|too many requests|internal server error|bad gateway|service unavailable|gateway time-?out"
    "|client error|server error)"
)
_HTTP_ERROR = r"[45][0-9]{2}\b"
_NOT_HARMLESS = (  # "No errors found" is good news
    r"(?!(?:\w+ )?(?:errors?|issues|problems|conflicts|failures|warnings|duplicates|vulnerabilities|changes)\b"
    r"|(?:other|further|more|new)\b)"
)

ERROR_OPENING = any_of(
    r"[\w.]{0,60}(?:error|exception)s?\b(?!: \(?(?:0|none|null)(?:[.,)\n]|$))[*_]{0,2}"
    r"(?:\s*(?:[:!(\[>\]\n]|- |\.?$)| #?-?[0-9]{1,6}(?: ?[:(]|\.?$)| [0-9]{3}\b)",
    r"(?:error|exception) (?:\w+ing|while|when|during|in|on|from|code|occurred|response)\b",
    r"(?:[\w-]+ ){1,3}(?:error|exception|failure)[*_]{0,2}(?:\s*[:(\[]| -?[0-9]{3,5}\b|\.?$)",
    r"(?:an? (?:\w+ )?(?:error|exception|problem) (?:has )?occurred|there was an? (?:error|problem|issue))\b",
    r"(?:(?:i|we) )?(?:encountered|ran into|hit) an? (?:\w+ )?(?:error|problem|issue)\b",
    r"(?-i:[\w.]{0,60}[a-z]Timeout)(?::|$)",  # an exception's name, as in httpx.ReadTimeout
    r"(?:something went wrong|traceback \(most recent)",
    r"(?:fatal|panic|fail|failed|failure|err|denied|rejected|refused|aborted)\b[*_]{0,2}(?:\s*[:!\]]| - |\.?$)",
    r"(?:failed|unable|refusing|refused) to\b|failed (?:\w+ing|with)\b",
    r"(?:i |we |you )?(?:could not|couldn't|cannot|can't|can not|(?:was|were)(?: unable|n't able| not able))\b",
    r"(?:oops|whoops|uh[ -]oh|(?:i'm |we're )?sorry(?! to | for )|unfortunately)[,!.: ]",
    # HTTP clients.
    rf"(?:http(?:/[0-9.]+)? )?[45][0-9]{{2}}\W{{1,3}}{_REASON_PHRASE}",
    rf"(?:http(?:/[0-9.]+)?|(?:http |response )?status(?:[ _]code)?):? {_HTTP_ERROR}",
    r"(?:client|server) error X for url",
    r"(?:[\w-]+ ){0,2}(?:api|server|service|request|endpoint|upstream|backend|webhook) "
    rf"(?:returned|responded|replied|answered|response)(?:\W{{1,3}}(?:with|an?|http|status|code|error)){{0,4}}"
    rf"(?:\W{{1,3}}{_HTTP_ERROR}(?! [a-z]+s\b)|(?<=error)\b)",
    rf"(?:got|received) (?:an? )?(?:http |status )?{_HTTP_ERROR} (?:from|response|error)\b",
    r"upstream (?:connect error|request timeout)|no healthy upstream",
    r"(?:status|result)\W{1,5}(?:error|failed|failure)\b|(?:ok|success)\W{1,5}false\b",
    # The codes of operating systems, databases and mail servers.
    r"(?-i:E[A-Z]{4,11}):|(?:errno|winerror) -?[0-9]+\]|sqlstate\[|(?-i:SQLITE_[A-Z_]+):",
    r"(?-i:E[0-9]{5} |ORA-[0-9]{5}|(?:ERR|WRONGTYPE|NOAUTH|NOPERM|READONLY|OOM) [A-Za-z][a-z])",
    r"msg [0-9]+, level 1[1-9]|[45][0-9]{2}[ -][45]\.[0-9]\.[0-9]|curl: \([0-9]+\)",
    r"(?:syntax|parse) error (?:at|near|on|in)\b",
    # "Could not" and "failed" in other languages.
    r"error al |erro ao |erreur lors |fehler beim ",
    r"no se (?:pudo|ha podido)|não foi possível|impossible de|impossibile|не удалось|échec\b|falha ao",
    r"[^\x00-\x7f]{0,20}(?:失败|失敗|실패)(?:[:\uff1a\uff0c\u3002]|しました|$)",
    # "Error", as other languages start a message with it.
    r"(?:erro|erreur|errore|fehler|fout|błąd|ошибка|помилка|hata|lỗi|kesalahan|خطأ|त्रुटि|오류|エラー|错误|錯誤)\s*[:\uff1a]",
)
ERROR_LINE = re.compile(
    r"^(?: ?! \[(?:remote )?rejected\]|CONFLICT \(|fatal: |error: failed to |npm (?:ERR!|error )|make: \*\*\* |E: )",
    re.MULTILINE,
)
"""How git, npm, make and apt report a failure, below lines of progress."""
ABSENCE = any_of(
    r"\bnot[ _]found\b",
    r"\b(?:does not|doesn't|do not|did not|didn't|no longer) exists?\b",
    r"^no such\b|: no such\b|^no match(?:ing|es)?\b|^there(?: is|'s) no (?:such|\S+ (?:with|named|called|by|at|for))\b",
    rf"^no {_NOT_HARMLESS}(?:\S+ ){{1,4}}"
    r"(?:found|exists|match(?:es|ed)|available|with (?:the |that )?(?:id|name)|named)\b",
)
REFUSAL = any_of(
    r"^(?:invalid|missing|unknown|unsupported|unrecogni[sz]ed|insufficient|too many|malformed|bad credentials)\b",
    r"^not (?:an?|in|enough|found|authed|logged|signed)\b|\bneeds? to (?:be )?(?:log|sign|authenticat|authori[sz])",
    r"\b(?:is|are) already (?:taken|in use)\b|^(?:\w+ ){1,3}too (?:long|short|large|big|small)(?:$| \()",
    r"^nothing to (?:cancel|delete|remove|undo|update)$|\btemporarily unavailable\b|\b(?:fully booked|sold out)\b",
    r"^(?:\w+ ){1,4}exceeds (?:\S+ ){0,3}(?:limit|maximum|balance|quota)\b",
    r"^please (?:log ?in|sign in|authenticate|authori[sz]e|provide|specify)\b",
    rf"^{_REASON_PHRASE}\W*(?::|$)",
    r"(?<!\b0 )(?<!\bno )(?<!\bnone )(?<![\w-])failed"
    r"(?:$|:(?! ?0\b)|, [a-z]| (?:to|with|because|due|for|after|at|on|while|validation)\b| [-(])",
    r"\b(?:unsuccessful|(?:did not|didn't) (?:succeed|work|go through))\b",
    r"\b(?:is|are|was|were) (?:invalid|missing|required|unavailable|read-only|declined)\b",
    r"\b(?:is|are) (?:currently|temporarily) (?:unavailable|disabled|locked)\b",
    r"^(?:[\w#-]+ ){1,4}(?:declined|rejected|denied|refused)(?:$|:|,| (?:by|because|due)\b| [-(])",
    r"\b(?:session|token|credentials?|key|link|card|subscription) (?:has |have |is )?expired\b",
    r"(?:\bnot|n't) (?:an? )?(?:valid|provided|allowed|permitted|authori[sz]ed|authenticated|supported|available"
    r"|accessible|connected|initiali[sz]ed|implemented|possible|eligible)\b",
    rf"(?:(?<!will )\bnot(?! started$)|(?<!wo)n't) (?:be |been )?{ANY_DONE}\b",  # "will not be charged" is a promise
    rf"^(?:no {_NOT_HARMLESS}(?:\S+ ){{1,2}}|nothing )(?:was|were|ha(?:s|ve) been) {ANY_DONE}\b",
    r"^only (?:\S+ ){1,5}(?:can|may)\b(?!.*\bnow\b)|^nothing found|^\w+ 0 (?:out )?of [1-9]",
    r"\b(?:could not|couldn't|cannot|can't|unable to|must (?:be|have|provide|specify))\b",
    r"\b(?:(?:access|permission) denied|(?:not|n't) have (?:the )?(?:permission|access)|already exists)\b",
    r"\b(?:(?:limit|quota) (?:exceeded|reached)|rate[ -]?limited|nothing to commit|out of stock|no space left)\b",
    r"\b(?:authentication|authorization|login) (?:required|needed)\b|\bin read-only mode\b",
    r"\bviolates (?:\S+ ){1,3}(?:constraint|policy)\b",
    r"^duplicate (?:key|entry)\b|\bdatabase is locked|deadlock detected",
    r"\b(?:timed out|connection (?:refused|reset|lost)|socket hang up|deadline exceeded)\b",
    r"\b(?:closed|lost|dropped) (?:the )?connection\b|\bconnection (?:was |has been )?(?:closed|lost) (?:by|unexp)",
    r"^(?:(?:request|read|gateway|connection|upstream) )?time-?out\W*(?:$|of\b|after\b)",
)
FAILED_STEP = any_of(r"\b(?:fail(?:ed|ure)|error|could not|couldn't|unable to|timed out)\b")
"""Something was tried and went wrong. "Cannot" is not here: it gives a rule, as in "This cannot be undone"."""
LATER_FAILURE = any_of(
    rf"\b(?:but|however|although|though|except)\b[^.\n]{{0,120}}?{FAILED_STEP.pattern}",
    r"(?<![\w.#-])[1-9][0-9]* (?:\w+ )?(?:failed|errors?|failures?|could not be)\b"
    r"(?! \w+s\b)(?=\W*$| to | \w+ed\b|[:,.)\n])",
    r"[.,;\n][ *-]{0,4}(?:failed|errors?): ?[1-9]",
    r", (?:and )?(?:could not|couldn't|failed to|unable to)\b",
    r"[;,] \S+ (?:bounced|was rejected)\b",
    r"\b(?:completed|finished) with (?:some )?(?:errors|failures)\b",
)
HTML_ERROR = any_of(rf"<(?:title|h1)>([^<]{{0,80}}?\b[45][0-9]{{2}}\W{{1,3}}{_REASON_PHRASE})")


# Errors that may have come after the effect, in the words of common runtimes, HTTP clients and SDKs.


_TIMEOUT = any_of(
    r"timed[ _-]?out|time-?out(?:error|exception)|deadline[ _]?(?:exceeded|expired)|ETIMEDOUT|ESOCKETTIMEDOUT",
    r"\b(?:read|write|request|gateway|socket|connection|upstream|operation|response|network|a|i/o)[ _]?time-?out\b"
    r"(?! (?:must|is|should|value|parameter))",
    r"\btime-?out(?: (?:after |while|waiting|exceeded|reached|expired|occurred|error|awaiting|\()|:? *$|\.)",
    r"\btime-?out (?:of )?[0-9](?![0-9a-z.]{0,12} (?:is|must|exceeds)\b)",  # not a refusal of the value
    r"\b(?:took too long|(?:did not|didn't) (?:respond|answer|reply)|no response (?:from|received))",
)
_LOST_CONNECTION = any_of(
    r"ECONNRESET|ECONNABORTED|EPIPE|broken ?pipe|socket hang ?up|fetch failed|failed to fetch\W*$|network ?error",
    r"connection[ _]?(?:was |has been |unexpectedly )?"
    r"(?:reset|closed|lost|aborted|terminat|dropped|interrupted|error|broken)",
    r"(?:lost|closed) (?:the )?connection|(?:server|remote|peer) ?disconnected|other side closed|premature close",
    r"unexpected eof|: eof\b|operation was aborted|server has gone away|(?:^|: )terminated$|context cancell?ed",
    r"disconnect/reset|empty reply from server|incomplete ?read|forcibly closed|response ended prematurely",
    r"(?:socket|stream|transport|channel) (?:was |is )?closed (?:unexpectedly|before)|communications link failure",
    r"(?:error|problem) (?:occurred )?with (?:our|the) connection|(?:browser|target) (?:has been )?closed",
    r"bad[ _]gateway|(?:^|[(\[]|: )50[24]\b",
    r"\b(?:http|status|code|error|returned|responded with|got)[\W_]{0,4}(?:50[24]|52[04])\b",
)
# Exceptions that code raises to refuse its input, such as ValueError, are not here.
_NAMED_CRASH = any_of(
    r"\b(?:Type|Key|Index|Attribute|Name|Reference|Range|Runtime|Assertion|ZeroDivision|UnboundLocal|Recursion|Memory"
    r"|Overflow|Import|ModuleNotFound|JSONDecode|Unicode\w{1,9}|NoMethod|Abort|Read|RemoteProtocol|Cancelled)Error\b",
    r"\b(?:Null\w{1,20}|ClassCast|\w{0,20}OutOf\w{1,20}|Runtime|IllegalState|IO|Socket|Arithmetic)Exception\b",
    r"traceback \(most recent|\n[ \t]+at \S.{0,300}:[0-9]|\bpanic(?::|ked\b| recovered)|runtime error:|nil pointer",
    r"(?:unhandled|uncaught) (?:\w+ )?(?:errors?|exception|rejection)|segmentation fault|(?:^|: )internal error\W*$",
)
# SDKs pass on an exception's message without its name, so each runtime's own messages are listed.
_JAVASCRIPT_CRASH = any_of(
    r"cannot (?:read|set|destructure|redefine|define|assign to read only) (?:propert|private member)",
    r"cannot (?:add|create|delete) property (?:'[^'\n]*' (?:on|of) |\S+ object is not extensible)",
    r"is not (?:a function|a constructor|(?:async )?iterable)|maximum call stack|heap out of memory",
    r"(?:^|: )(?:name )?\S+ is not defined\W*$|assignment to constant|before initialization",
    r"cannot convert (?:undefined|null|object|a symbol|a bigint|\S+ to a bigint)|cannot mix bigint|serialize a bigint",
    r"cannot use 'in' operator|right-hand side of 'instanceof'|reduce of empty array|incompatible receiver",
    r"invalid (?:time value|(?:typed )?array length|string length|count value)|uri malformed|circular structure",
    r"is not valid json\W*$|in json at position|after json at position|end of json input|cannot be invoked without",
    r"body (?:is unusable|(?:has |stream )?already (?:been )?(?:read|used)|used already)|illegal invocation",
    r"argument must be (?:of type|an instance of) .{1,120}received|(?:undefined|null) is not an object",
    r"spread syntax requires|must call super constructor|symbol\.iterator|unexpected end of input|is not extensible",
    r"cannot set headers after|cannot find module|write after end|(?:^|: )\[object object\]$|digits argument must",
)
_PYTHON_CRASH = any_of(
    r"object (?:has no attribute|is not (?:subscriptable|callable|iterable|reversible|an? (?:iterator|mapping)))",
    r"object (?:does not support|cannot be interpreted as)|' has no (?:attribute|len\(\))|not json serializable",
    r"indices must be integers|index out of range|unhashable type|pop from (?:an )?empty|changed size during iter",
    r"(?:division|modulo) by zero|math domain error|(?:unsupported|bad) operand|not supported between instances",
    r"can only (?:concatenate|join an iterable)|can't multiply sequence|can't (?:compare|subtract) offset-naive",
    r"values to unpack|cannot unpack non-|argument of type '\w+' is not|expected \w+ instance, \w+ found",
    r"cannot access (?:local|free) variable|referenced before assignment|maximum recursion depth",
    r"required (?:positional|keyword-only) argument|\(\) (?:got (?:an unexpected|multiple values)|takes \w+ )",
    r"\(\) argument .{0,20}must be|must be (?:str|real number)\b.{0,40}, not |bytes-like object|not '?nonetype",
    r"be used in 'await'|object can't be awaited|event loop is (?:closed|already running)|running event loop",
    r"reuse already awaited|attached to a different loop|operation on closed file|client has been closed",
    r"codec can't (?:en|de)code|: line [0-9]+ column [0-9]+ \(char|no module named|cannot import name",
    r"unsupported format string|unknown format code|arguments converted during|\(\) (?:arg|iterable) .{0,20}empty",
    r"is not bound to a session|argument must be (?:str|bytes|int)\b|update sequence element|x not in list",
    r"' is not in list|substring not found|argument after \*+ must be|must derive from baseexception|no such group",
    r"cannot convert float (?:nan|infinity)|float values are not json|keys must be str, int",
    r"circular reference detected",
    r"can't (?:set attribute|pickle|concat)|cannot (?:pickle|assign to field)|raised stop(?:async)?iteration",
)
_OTHER_CRASH = any_of(
    r"called `\w+::unwrap\(\)`|index out of bounds",  # Rust
    r"undefined (?:local variable or )?method|no implicit conversion of",  # Ruby
    r"object reference not set|object is not set to|sequence contains no|index was outside the bounds",  # .NET
    r"cannot invoke \".{1,200} is null|cannot be cast to class",  # Java
    r"interface conversion:|entry in nil map|slice bounds out of range|cannot unmarshal .{1,40} into go value",  # Go
    r"call to (?:a member function|undefined)",  # PHP
)
# An SDK that hides a crash gives no reason, or only the key of a KeyError.
_NO_REASON = any_of(
    r"^\W*(?:error: )?(?:error (?:executing|calling) tool|an error occurred invoking) [^\s:]+"
    r"(?:: *(?:'[^'\n]{1,60}'|(?!4[0-9][0-9])-?[0-9]+|none)?)?\s*$",
    r"mcp error -3200[01]\b",
)
_REFUSED_OUTPUT = any_of(
    r"output validation|invalid (?:structured content|tools/call result)|output ?schema",
    r"validation errors? for \w+output\b",
    r"(?:response|result|return value) validation|invalid (?:json )?response",
    r"(?:parse|decode|parsing|decoding|serialize) (?:the )?(?:json |api |server )?(?:response|result)",
)
_IN_PART = any_of(
    r"\bpartial(?:ly)? (?:succe|appl|complet|fail|creat|updat|delet|sent)",
    r"\b(?:may|might)(?: or may not| still| already)? have (?:succeeded|gone through|been (?:processed|applied))",
)
_MISHAPS = (
    _TIMEOUT,
    _LOST_CONNECTION,
    _NAMED_CRASH,
    _JAVASCRIPT_CRASH,
    _PYTHON_CRASH,
    _OTHER_CRASH,
    _NO_REASON,
    _REFUSED_OUTPUT,
    _IN_PART,
)


def is_mishap(error: str) -> bool:
    return any(pattern.search(error) for pattern in _MISHAPS)
