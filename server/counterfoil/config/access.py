"""What a config may say about signing in."""

import ipaddress
import re
from datetime import timedelta
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from counterfoil.auth.principal import parse_scope
from counterfoil.errors import Problem
from counterfoil.util.clock import parse_duration
from counterfoil.util.models import Input

SCOPE_NAME = re.compile(r"[!#-\[\]-~]+")  # RFC 6749, section 3.3


def check_secure_url(url: str) -> str:
    """Whoever can alter a provider's keys on their way can be anyone."""
    parts = urlsplit(url)
    try:
        is_local = ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        is_local = parts.hostname == "localhost"
    if not parts.hostname or parts.port == 0 or parts.scheme not in (("https", "http") if is_local else ("https",)):
        raise ValueError("write a whole address that starts with https://; http:// is for loopback only")
    return url


def _check_scope(text: str) -> str:
    try:
        return " ".join(sorted(parse_scope(text)))
    except Problem as problem:
        raise ValueError(problem.message) from None


def _check_scope_names(mapping: dict[str, str]) -> dict[str, str]:
    for name in mapping:
        if not SCOPE_NAME.fullmatch(name):
            raise ValueError(f"{name[:100]!a} is not one scope; write it in ASCII, with no space, quote or backslash")
    return mapping


_SecureUrl = Annotated[str, AfterValidator(check_secure_url)]
_Scope = Annotated[str, AfterValidator(_check_scope)]
_Duration = Annotated[timedelta, BeforeValidator(lambda value: parse_duration(str(value)))]
_Name = Annotated[str, Field(min_length=1)]


class OAuthConfig(Input):
    registration: bool = True
    metadata_documents: bool = True
    allow_private_addresses: bool = False
    refresh_grace: _Duration = timedelta(minutes=2)


class IdentityConfig(Input):
    issuer: _SecureUrl
    jwks_url: _SecureUrl | None = None
    audience: Annotated[
        list[_Name], Field(min_length=1), BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
    ]
    name_claim: _Name = "sub"
    scopes: dict[str, dict[str, _Scope]] = Field(min_length=1)
    """For each claim, the scopes that each of its values grants."""
    advertised_scopes: Annotated[dict[str, _Scope], AfterValidator(_check_scope_names)] = Field(default_factory=dict)
    """What clients should ask the provider for, and for which scopes of ours. This grants nothing."""
