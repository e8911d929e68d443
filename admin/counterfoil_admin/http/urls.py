"""The server's own address, and which paths belong to which endpoint. The CLI imports this, so it stays light."""

import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from counterfoil.auth.principal import MCP_SCOPES
from counterfoil.errors import Problem

DEFAULT_URL = "http://127.0.0.1:8750"

MCP_PATHS = ("/mcp", "/mcp/")
ADMIN_MCP_PATHS = ("/admin/mcp", "/admin/mcp/")
PROBE_PATHS = ("/healthz", "/readyz")
CONSOLE_PATH = "/console"
SIGN_IN_LINK_PATH = "/console/link"
AUTHORIZE_PATH = "/oauth/authorize"
RESOURCE_METADATA_PATH = "/.well-known/oauth-protected-resource"
RESOURCE_METADATA_PATHS = (
    RESOURCE_METADATA_PATH,
    *(f"{RESOURCE_METADATA_PATH}{path}" for path in MCP_SCOPES),
    *(f"{RESOURCE_METADATA_PATH}{path}/" for path in MCP_SCOPES),
)

_AUDIENCE_PATHS = ("", "/mcp", "/v1", "/admin", "/admin/v1", "/admin/mcp")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def is_chat(path: str) -> bool:
    return path.startswith(("/v1/chat/", "/v1/models", "/v1/messages", "/v1/responses"))


def is_page(path: str) -> bool:
    """Whether a person's browser asks for it, with a session cookie and not a token."""
    return path in (AUTHORIZE_PATH, CONSOLE_PATH) or path.startswith(f"{CONSOLE_PATH}/")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def origin_of(url: str) -> str | None:
    """`scheme://host[:port]` in lower case and without a default port, or None for anything but an HTTP URL."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return None
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        return None
    if not (url.isascii() and url.isprintable()):
        return None
    if any(character in parts.netloc for character in '@ "\\'):
        return None
    origin = f"{parts.scheme}://{_bracketed(parts.hostname)}"
    if port in (None, _DEFAULT_PORTS[parts.scheme]):
        return origin
    return f"{origin}:{port}"


def check_public_url(url: str) -> str:
    """Returns its origin."""
    origin = origin_of(url)
    if origin:
        parts = urlsplit(url.rstrip("/"))
        if not (parts.path or parts.query or parts.fragment):
            return origin
    raise Problem("invalid_option", "--public-url must be a scheme and a host, such as https://tools.example.com.")


@dataclass(frozen=True)
class ServerAddress:
    """Where the server listens, and where its clients reach it if that is through a proxy."""

    host: str
    port: int
    public_url: str | None = None

    @property
    def local_url(self) -> str:
        host = _LOOPBACK_OF_WILDCARD.get(self.host, self.host)
        return f"http://{_bracketed(host)}:{self.port}"

    @property
    def issuer(self) -> str:
        return self.public_url or self.local_url

    def base_url(self, host_header: str) -> str:
        """Clients insist that discovery names the host that they asked, be it localhost or 127.0.0.1."""
        if not self.public_url and is_loopback(_hostname(host_header)):
            return str(origin_of(f"http://{host_header}"))
        return self.issuer

    def audience(self, resource: str, host_header: str) -> str | None:
        """The path that an RFC 8707 `resource` names, or None if it is not ours."""
        if origin_of(resource) not in (self.base_url(host_header), *self._own_origins()):
            return None
        parts = urlsplit(resource)
        path = parts.path.rstrip("/")
        if path not in _AUDIENCE_PATHS or parts.query or parts.fragment:
            return None
        return path

    def allows_host(self, host_header: str, also_allowed: tuple[str, ...]) -> bool:
        name = _hostname(host_header)
        if not name:
            return False
        own_names = [urlsplit(self.issuer).hostname, urlsplit(self.local_url).hostname]
        return is_loopback(name) or name in own_names or name in map(_hostname, also_allowed)

    def allows_origin(self, origin: str, also_allowed: list[str]) -> bool:
        allowed = [*self._own_origins(), *map(_normalised, also_allowed)]
        return _normalised(origin) in allowed

    def _own_origins(self) -> list[str]:
        loopback = [f"http://{name}:{self.port}" for name in ("localhost", "127.0.0.1", "[::1]")]
        return [_normalised(url) for url in (self.issuer, self.local_url, *loopback)]


def _normalised(origin: str) -> str:
    """An origin need not be HTTP: a browser extension has its own scheme."""
    return origin_of(origin) or origin.lower()


def _hostname(host_header: str) -> str:
    origin = origin_of(f"http://{host_header}")
    return urlsplit(origin or "").hostname or ""


def _bracketed(host: str) -> str:
    """A URL puts an IPv6 address in brackets."""
    return f"[{host}]" if ":" in host else host
