"""Where a client's metadata document may be. A stranger chooses that, so it must not lead into our own network."""

import re
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv6Address, ip_address, ip_network
from urllib.parse import unquote, urlsplit

from counterfoil_admin.site import is_loopback, origin_of

_URL = re.compile(r"https?://[A-Za-z0-9._~:/?\[\]@!$&'()*+,;=%-]{1,290}")
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Tunnels that carry an IPv4 address, and ranges that some versions of Python take for global.
_SPECIAL = [ip_network(network) for network in ("2001::/23", "2002::/16", "192.0.0.0/24", "192.88.99.0/24")]


def is_public(address: str) -> bool:
    ip = ip_address(address)
    if isinstance(ip, IPv6Address) and ip in _NAT64:
        ip = ip_address(ip.packed[-4:])
    if isinstance(ip, IPv6Address) and ip not in _GLOBAL_UNICAST:
        return False
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _SPECIAL)


def why_not_addresses(addresses: Sequence[str], allow_private: bool) -> str | None:
    if allow_private or all(map(is_public, addresses)):
        return None
    return "is at a private address. To allow that, set [oauth] allow_private_addresses"


def why_not_url(url: str, allow_private: bool) -> str | None:
    """What can be told without looking the host up."""
    if not _URL.fullmatch(url) or not origin_of(url):
        return "needs a plain URL of under 300 characters, with no fragment or user name"
    parts = urlsplit(url)
    host = parts.hostname or ""
    if parts.scheme != "https" and not (allow_private and is_loopback(host)):
        return "needs an https URL"
    if parts.path in ("", "/") or {".", ".."} & set(unquote(parts.path).split("/")):
        return "needs a URL with a path, and no . or .. in it"
    with suppress(ValueError):  # a name, not an address
        return why_not_addresses(["127.0.0.1" if host == "localhost" else host], allow_private)
    return None
