"""Which redirect URIs a client may register, and which requests match them."""

import re
from urllib.parse import urlsplit

_LOOPBACK = re.compile(r"(http://(?:localhost|127\.0\.0\.1|\[::1\]))(?::[0-9]{1,5})?(?=[/?]|$)")
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:/[A-Za-z0-9._~:/?\[\]@!$&'()*+,;=%-]*")
_BROWSERS_OWN = frozenset("about blob data file filesystem ftp intent javascript vbscript view-source ws wss".split())
_LONGEST = 500


def why_not_a_redirect(uri: str) -> str | None:
    """HTTPS, loopback HTTP and an application's own scheme will do (RFC 8252)."""
    try:
        parts = urlsplit(uri)
        _ = parts.port
    except ValueError:
        return "is not a URI"
    if parts.scheme in _BROWSERS_OWN:
        return f"may not use the scheme {parts.scheme}"
    if len(uri) > _LONGEST or not _URI.fullmatch(uri) or "@" in parts.netloc:
        return f"must be an absolute URI of at most {_LONGEST} characters, with no fragment or user name"
    if parts.scheme == "http" and not _LOOPBACK.match(uri):
        return "may use http only for localhost, 127.0.0.1 or [::1]"
    if parts.scheme == "https" and not parts.hostname:
        return "needs a host"
    return None


def matches(registered: str, asked: str) -> bool:
    """Exactly, but for a loopback port: a program takes whichever is free."""
    return why_not_a_redirect(asked) is None and _without_port(registered) == _without_port(asked)


def is_loopback_redirect(uri: str) -> bool:
    return bool(_LOOPBACK.match(uri))


def _without_port(uri: str) -> str:
    return match[1] + uri[match.end() :] if (match := _LOOPBACK.match(uri)) else uri
