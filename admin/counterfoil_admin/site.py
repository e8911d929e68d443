"""Where the server is, as its clients see it."""

import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from counterfoil.errors import Problem

_RESOURCES = ("", "/mcp", "/v1", "/admin", "/admin/v1", "/admin/mcp")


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
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
        return None
    if not (url.isascii() and url.isprintable()) or any(character in parts.netloc for character in ' "\\'):
        return None
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    return f"{parts.scheme}://{host}" + ("" if port in (None, 443 if parts.scheme == "https" else 80) else f":{port}")


def check_public_url(url: str) -> str:
    origin = origin_of(url)
    if not origin or any(urlsplit(url.rstrip("/"))[2:]):
        raise Problem("invalid_option", "--public-url must be a scheme and a host, such as https://tools.example.com.")
    return origin


def _hostname(host_header: str) -> str:
    return urlsplit(origin_of(f"http://{host_header}") or "").hostname or ""


@dataclass(frozen=True)
class Site:
    host: str
    port: int
    public_url: str | None = None

    @property
    def local_url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"

    @property
    def issuer(self) -> str:
        return self.public_url or self.local_url

    def base(self, host_header: str) -> str:
        """Clients insist that discovery names the host that they asked, be it localhost or 127.0.0.1."""
        if not self.public_url and is_loopback(_hostname(host_header)):
            return str(origin_of(f"http://{host_header}"))
        return self.issuer

    def audience(self, resource: str, host_header: str) -> str | None:
        """The path that an RFC 8707 `resource` names, or None if it is not ours."""
        if origin_of(resource) not in (self.base(host_header), *self._own_origins()):
            return None
        parts = urlsplit(resource)
        path = parts.path.rstrip("/")
        return path if path in _RESOURCES and not parts.query and not parts.fragment else None

    def admits_host(self, host_header: str, allowed: list[str]) -> bool:
        name = _hostname(host_header)
        known = [urlsplit(self.issuer).hostname, urlsplit(self.local_url).hostname, *map(_hostname, allowed)]
        return bool(name) and (is_loopback(name) or name in known)

    def admits_origin(self, origin: str, allowed: list[str]) -> bool:
        known = [*self._own_origins(), *(origin_of(entry) or entry.lower() for entry in allowed)]
        return (origin_of(origin) or origin.lower()) in known

    def _own_origins(self) -> list[str]:
        loopback = [f"http://{name}:{self.port}" for name in ("localhost", "127.0.0.1", "[::1]")]
        return [str(origin_of(url)) for url in (self.issuer, self.local_url, *loopback)]
