"""What an outside provider's claims are worth here. Nothing that the config does not map is worth anything."""

from collections.abc import Mapping, Sequence
from typing import Any

from counterfoil.auth.principal import OUTSIDE, OWNER, Principal
from counterfoil.config.access import SCOPE_NAME, IdentityConfig
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject

_SCOPE_CLAIMS = ("scope", "scp")


def principal_from(claims: JsonObject, config: IdentityConfig, audience: str) -> Principal:
    name = _claim(claims, config.name_claim)
    if not (isinstance(name, str) and 0 < len(name) <= 255 and name.isprintable()):
        raise Problem("invalid_token", f"The token needs a name in its claim {config.name_claim}.")
    scopes = frozenset(
        scope
        for claim, mapping in config.scopes.items()
        for value in _values(claims, claim)
        for scope in mapping.get(value, "").split()
    )
    # No name of ours has a colon, except a metadata document's URL.
    return Principal(OUTSIDE + name, scopes, audience=audience, creators=(OWNER.client,))


def scopes_to_ask(config: IdentityConfig | None, wanted: Sequence[str]) -> list[str]:
    """What a client should ask its authorization server for: the provider's own names, if the config has them."""
    if not config:
        return list(wanted)
    advertised = _names_for(config.advertised_scopes, wanted)
    mapped = [name for claim in _SCOPE_CLAIMS for name in _names_for(config.scopes.get(claim, {}), wanted)]
    return list(dict.fromkeys(advertised or mapped or wanted))


def _names_for(mapping: Mapping[str, str], wanted: Sequence[str]) -> list[str]:
    return [name for name, ours in mapping.items() if set(ours.split()) & set(wanted) and SCOPE_NAME.fullmatch(name)]


def _values(claims: JsonObject, claim: str) -> list[str]:
    value = _claim(claims, claim)
    if isinstance(value, str):  # only scopes are split: the group "not admins" is not the group "admins"
        return value.split() if claim in _SCOPE_CLAIMS else [value]
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


def _claim(claims: JsonObject, name: str) -> Any:
    """By its whole name, which may be a URL, or else as a path such as realm_access.roles."""
    if name in claims:
        return claims[name]
    value: Any = claims
    for step in name.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value
