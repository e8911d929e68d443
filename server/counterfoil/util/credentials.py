"""Finds secrets in free text, such as a shell command or a file that an assistant has read. No field names them."""

import re

from counterfoil.util.redaction import is_secret_name

_SHORTEST = 4
_VALUE = r"""(?:\\?"(?P<double>[^"\\\n]{1,2000})\\?"|'(?P<single>[^'\n]{1,2000})'|(?P<bare>[^\s"'`\\&;,]{1,2000}))"""
# NAME=value, NAME: value, --name value, "NAME": "value" or "the password is value". A value may hold the next name.
_NAMED = re.compile(
    r"(?<![\w-])(?=(?P<name>[\w-]{3,80})(?:\\?[\"'])?(?P<separator> ?= ?|: ?| is | )"
    rf"(?P<scheme>(?i:bearer|basic|token) )?`?{_VALUE}(?P<line_end>$|\\n)?)",
    re.MULTILINE,
)
_MAY_NAME_ONE = re.compile("pass|secret|credential|auth|cookie|key|token|pwd|jwt|bearer|otp|cvv", re.IGNORECASE)
_VARIABLE = re.compile(r"[A-Z0-9_]+_(?:KEY|PASS|AUTH)")
_PLAIN_WORD = re.compile(r"[^\W\d]{1,15}[.:!?)]*")
_CODE = re.compile(r"[$<{(\[*=-]|[\w.]+[(\[]|(?:none|null|true|false|string|undefined|bearer|basic)\W*$", re.IGNORECASE)
_SHAPES = re.compile(
    r"://[^\s/:@]{0,200}:([^\s/@]{1,500})@"
    r"|\bcurl\b[^\n]{0,500}? (?:-u|--user)[ =][\"']?[^\s:]{1,200}:([^\s\"']{1,500})"
    r"|\b(?:mysql\w*|mariadb|sshpass|docker login)\b[^\n]{0,200}? -p ?[\"']?([^\s\"']{1,500})"
    r"|\b((?:[sr]k[-_]|gh[opsur]_|github_pat_|glpat-|xox[abeprs]-|npm_|pypi-|hf_|whsec_|AIza)(?=[\w-]{0,99}\d)[\w-]{16,})"
    r"|\b((?:AKIA|ASIA)[A-Z0-9]{16})\b"
    r"|(?<![\w-])(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
)
_PRIVATE_KEY = re.compile(r"PRIVATE KEY-----((?:[A-Za-z0-9+/=\s]|\\[rn])+)")
_KEY_LINE = re.compile(r"[A-Za-z0-9+/=]{16,}")


def find_credentials(text: str) -> set[str]:
    found = {value for match in _SHAPES.finditer(text) for value in match.groups() if value}
    for key in _PRIVATE_KEY.finditer(text):
        found.update(_KEY_LINE.findall(key[1].replace("\\n", "\n")))
    if _MAY_NAME_ONE.search(text):
        found.update(_named_value(match) for match in _NAMED.finditer(text))
    return {value for value in found if len(value) >= _SHORTEST and not value.startswith("$")}


def _named_value(match: re.Match[str]) -> str:
    """Empty unless the name is a secret's, and what follows is neither prose nor code."""
    name = match["name"]
    if not is_secret_name(name) and not _VARIABLE.fullmatch(name):
        return ""
    separator = match["separator"]
    if separator == " " and not name.startswith("-") and name.lower() not in ("bearer", "password"):
        return ""
    quoted = match["double"] or match["single"]
    if quoted:
        return re.sub(r"(?i)^(?:bearer|basic|token) ", "", quoted)

    value = match["bare"]
    if _CODE.match(value) or (is_secret_name(value) and re.fullmatch(r"[A-Za-z_.]+\)*", value)):
        return ""  # As in `token=None`, or `password=self.password`.
    is_setting = separator == "=" or name.startswith("-") or match["scheme"]
    fills_line = separator.startswith(":") and match["line_end"] is not None and not value.endswith(".")
    if _PLAIN_WORD.fullmatch(value) and not is_setting and not fills_line:
        return ""
    return value.rstrip(".)")
