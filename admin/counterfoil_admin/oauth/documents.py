"""Client ID Metadata Documents: a client's id is a URL, at which it describes itself.

A stranger chooses that URL, so it must not lead into our own network (SSRF).
"""

import asyncio
import re
import socket
from collections.abc import Sequence
from ipaddress import IPv6Address, ip_address, ip_network
from urllib.parse import unquote, urlsplit

from authlib.oauth2 import OAuth2Error

from counterfoil.config.model import OAuthConfig
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.http.urls import is_loopback, origin_of
from counterfoil_admin.oauth.clients import MetadataRequest, MetadataRules, supported_auth_methods
from counterfoil_admin.oauth.fetching import TIMEOUT_SECONDS, FetchError, fetch_json

_MAX_DOCUMENT_BYTES = 16 * 1024
_URL = re.compile(r"https?://[A-Za-z0-9._~:/?\[\]@!$&'()*+,;=%-]{1,290}")
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Tunnels that carry an IPv4 address, and ranges that some versions of Python take for global.
_SPECIAL_NETWORKS = [ip_network(network) for network in ("2001::/23", "2002::/16", "192.0.0.0/24", "192.88.99.0/24")]


def check_url(url: str, config: OAuthConfig) -> None:
    """Makes no network request."""
    if not config.metadata_documents:
        raise _refusal("is not accepted, because [oauth] metadata_documents is off")
    fault = why_not_url(url, config.allow_private_addresses)
    if fault:
        raise _refusal(fault)


async def fetch_metadata(url: str, config: OAuthConfig) -> JsonObject:
    check_url(url, config)
    addresses = await _resolve(urlsplit(url).hostname or "")
    fault = why_not_addresses(addresses, config.allow_private_addresses)
    if fault:
        raise _refusal(fault)
    try:
        document = await fetch_json(url, _MAX_DOCUMENT_BYTES, addresses[0])
    except FetchError as error:
        raise _refusal(str(error)) from None
    return _read_document(url, document)


def _read_document(url: str, document: JsonObject) -> JsonObject:
    """Returns the client's metadata, held to the same rules as a registration's."""
    if document.get("client_id") != url:
        raise _refusal("does not give its own URL as client_id")
    preferred_method = document.get("token_endpoint_auth_method")
    is_public_client = preferred_method in (None, "none") or "none" in supported_auth_methods(document)
    if "client_secret" in document or not is_public_client:
        raise _refusal(
            "must describe a public client: no secret, and 'none' as its token_endpoint_auth_method "
            "or among its token_endpoint_auth_methods_supported"
        )
    request = MetadataRequest(document | {"token_endpoint_auth_method": "none"})
    try:
        return MetadataRules().extract_client_metadata(request)
    except OAuth2Error as error:
        raise _refusal(f"is faulty: {error.description.removesuffix('.')}") from None


async def _resolve(host: str) -> list[str]:
    """IPv4 addresses come first: only one address is tried, and more networks can reach those."""
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            entries = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise _refusal("is on a host that could not be found") from None
    addresses = [str(socket_address[0]) for *_, socket_address in entries]
    return sorted(addresses, key=lambda address: ":" in address)


def _refusal(fault: str) -> Problem:
    return Problem("invalid_client", f"The application's metadata document {fault}.")


def why_not_url(url: str, allow_private: bool) -> str | None:
    """What can be told without looking the host up."""
    if not _URL.fullmatch(url) or not origin_of(url):
        return "needs a plain URL of under 300 characters, with no fragment or user name"
    parts = urlsplit(url)
    host = parts.hostname or ""
    if parts.scheme != "https" and not (allow_private and is_loopback(host)):
        return "needs an https URL"
    segments = unquote(parts.path).split("/")
    if parts.path in ("", "/") or "." in segments or ".." in segments:
        return "needs a URL with a path, and no . or .. in it"
    address = "127.0.0.1" if host == "localhost" else host
    try:
        return why_not_addresses([address], allow_private)
    except ValueError:  # the host is a name, whose addresses are checked once it is resolved
        return None


def why_not_addresses(addresses: Sequence[str], allow_private: bool) -> str | None:
    if allow_private or all(map(is_public, addresses)):
        return None
    return "is at a private address. To allow that, set [oauth] allow_private_addresses"


def is_public(address: str) -> bool:
    ip = ip_address(address)
    if isinstance(ip, IPv6Address) and ip in _NAT64:
        ip = ip_address(ip.packed[-4:])  # the IPv4 address that it stands for
    if isinstance(ip, IPv6Address) and ip not in _GLOBAL_UNICAST:
        return False
    if any(ip in network for network in _SPECIAL_NETWORKS):
        return False
    return ip.is_global and not ip.is_multicast
