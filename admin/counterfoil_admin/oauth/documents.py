"""Client ID Metadata Documents: a client's id is a URL, at which it describes itself."""

import asyncio
import socket
from urllib.parse import urlsplit

from authlib.oauth2 import OAuth2Error

from counterfoil.config.access import OAuthConfig
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.oauth import addresses
from counterfoil_admin.oauth.fetching import SECONDS, FetchError, fetch_json
from counterfoil_admin.oauth.registration import MetadataRequest, MetadataRules, supported_methods

_LARGEST = 16 * 1024


def check_url(url: str, config: OAuthConfig) -> None:
    if not config.metadata_documents:
        raise _refusal("is not accepted, because [oauth] metadata_documents is off")
    if fault := addresses.why_not_url(url, config.allow_private_addresses):
        raise _refusal(fault)


async def fetch_metadata(url: str, config: OAuthConfig) -> JsonObject:
    check_url(url, config)
    found = await _resolve(urlsplit(url).hostname or "")
    if fault := addresses.why_not_addresses(found, config.allow_private_addresses):
        raise _refusal(fault)
    try:
        return read_document(url, await fetch_json(url, _LARGEST, found[0]))
    except FetchError as error:
        raise _refusal(str(error)) from None


def read_document(url: str, document: JsonObject) -> JsonObject:
    """The metadata, held to the same rules as a registration's."""
    if document.get("client_id") != url:
        raise _refusal("does not give its own URL as client_id")
    is_public = document.get("token_endpoint_auth_method") in (None, "none") or "none" in supported_methods(document)
    if "client_secret" in document or not is_public:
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
    """IPv4 first: only one address is tried, and more networks can reach those."""
    try:
        async with asyncio.timeout(SECONDS):
            found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise _refusal("is on a host that could not be found") from None
    return sorted((str(entry[4][0]) for entry in found), key=lambda address: ":" in address)


def _refusal(fault: str) -> Problem:
    return Problem("invalid_client", f"The application's metadata document {fault}.")
