"""Accepts the access tokens of an external identity provider: checks each JWT, and maps its claims to our scopes."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from joserfc import jwk, jws, jwt
from joserfc.errors import JoseError

from counterfoil.auth.principal import OUTSIDE, OWNER, Principal
from counterfoil.config.model import SCOPE_NAME, IdentityConfig, check_secure_url
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.oauth.fetching import FetchError, fetch_json

log = logging.getLogger(__name__)

# Asymmetric only: with HS256, a published key would be the secret.
_ALGORITHMS = "RS256 RS384 RS512 PS256 PS384 PS512 ES256 ES384 ES512 EdDSA Ed25519".split()
_REGISTRY = jws.JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
_MALFORMED = (JoseError, ValueError, TypeError, LookupError, AttributeError, RecursionError)
_MAX_DOCUMENT_BYTES = 256 * 1024
_LEEWAY_SECONDS = 30
_KEYS_FRESH_SECONDS = 300
_KEYS_USABLE_SECONDS = 3600  # how long the last keys serve while the provider cannot be reached
_MIN_FETCH_INTERVAL_SECONDS = 10  # so that made-up key ids cannot flood the provider

_SCOPE_CLAIMS = ("scope", "scp")
_TYPE_CLAIMS = ("typ", "token_use", "token_type", "tokenName")  # Keycloak, Cognito and others
_ACCESS_TYPES = {"access", "access_token", "bearer", "dpop"}
_OTHER_TYPES = {"id", "id_token", "refresh", "refresh_token", "offline", "logout"}
_ID_TOKEN_CLAIMS = ("nonce", "at_hash", "c_hash", "s_hash", "events")  # the last is a logout token's
_ACCESS_TOKEN_CLAIMS = ("scope", "scp", "client_id", "cid", "appid", "azpacr", "idtyp", "gty")


class TokenVerifier:
    """Verifies tokens against the provider's published keys, which it fetches and caches."""

    def __init__(self, config: IdentityConfig, now: Callable[[], float] = time.monotonic) -> None:
        self.config = config
        self._now = now
        self._keys: list[jwk.Key] = []
        self._fetched_at = -math.inf
        self._tried_at = -math.inf
        self._fetching = asyncio.Lock()

    async def verify(self, token: str) -> JsonObject:
        """Returns the claims of an access token that is genuine, current and meant for us."""
        try:
            header = jws.extract_compact(token.encode(), registry=_REGISTRY).headers()
            if header["alg"] not in _ALGORITHMS:
                raise _invalid("it is not signed with a public-key algorithm")
        except _MALFORMED:
            raise _invalid("it is not a JWT") from None
        for key in await self._keys_for(header.get("kid")):
            with suppress(*_MALFORMED):
                claims = jwt.decode(token, key, registry=_REGISTRY).claims
                self._check_claims(header, claims)
                return claims
        raise _invalid("none of the identity provider's keys signed it")

    def audience_in(self, claims: JsonObject) -> str:
        """The first configured audience that a verified token names."""
        return next(audience for audience in self.config.audience if audience in _audiences(claims))

    def _check_claims(self, header: JsonObject, claims: JsonObject) -> None:
        expected = jwt.JWTClaimsRegistry(
            leeway=_LEEWAY_SECONDS,
            iss={"essential": True, "value": self.config.issuer},
            aud={"essential": True, "values": self.config.audience},
            exp={"essential": True},
        )
        try:
            expected.validate({name: claims[name] for name in ("iss", "aud", "exp", "nbf") if name in claims})
        except JoseError as error:
            raise _invalid(error.description) from None
        reason = why_not_access_token(header, claims, self.audience_in(claims))
        if reason:
            raise _invalid(reason)

    async def _keys_for(self, kid: Any) -> list[jwk.Key]:
        # While one request refreshes keys that are merely old, the others carry on with them.
        should_refresh = self._keys_age() > _KEYS_FRESH_SECONDS and not self._fetching.locked()
        if should_refresh or not self._cached_keys(kid):
            async with self._fetching:
                if self._now() - self._tried_at >= _MIN_FETCH_INTERVAL_SECONDS:
                    await self._fetch_keys()
        if self._keys_age() >= _KEYS_USABLE_SECONDS:
            message = "The identity provider's keys cannot be fetched. The gateway's log says why. Try again later."
            raise Problem("identity_unavailable", message)
        return self._cached_keys(kid)

    def _keys_age(self) -> float:
        return self._now() - self._fetched_at

    def _cached_keys(self, kid: Any) -> list[jwk.Key]:
        if self._keys_age() >= _KEYS_USABLE_SECONDS:
            return []
        return [key for key in self._keys if kid in (None, key.kid)]

    async def _fetch_keys(self) -> None:
        try:
            url = self.config.jwks_url or await discover(self.config.issuer, "jwks_uri")
            self._keys = _public_keys(await fetch_json(url, _MAX_DOCUMENT_BYTES))
            self._fetched_at = self._now()
        except FetchError as error:
            log.warning("The key set of %s %s. Check [identity].", self.config.issuer, error)
        finally:
            self._tried_at = self._now()


async def discover(issuer: str, name: str) -> str:
    """One of the URLs in a provider's metadata, such as `jwks_uri`. Raises FetchError."""
    parts = urlsplit(issuer.rstrip("/"))
    openid_url = f"{parts.geturl()}/.well-known/openid-configuration"
    oauth_url = parts._replace(path=f"/.well-known/oauth-authorization-server{parts.path}").geturl()
    faults = []
    for url in (openid_url, oauth_url):
        try:
            metadata = await fetch_json(url, _MAX_DOCUMENT_BYTES)
            if metadata.get("issuer") != issuer:
                raise FetchError(f"names another issuer, {str(metadata.get('issuer'))[:200]!a}")
            return check_secure_url(str(metadata.get(name)))
        except FetchError as error:
            faults.append(f"{url} {error}")
        except ValueError:
            faults.append(f"{url} has no https {name}")
    raise FetchError(f"was not found: {', and '.join(faults)}")


def _public_keys(document: JsonObject) -> list[jwk.Key]:
    entries = document.get("keys")
    if not isinstance(entries, list):
        raise FetchError("has no list of keys")
    keys = []
    for entry in entries:
        with suppress(*_MALFORMED):  # one key that we cannot read must not cost us the others
            if entry["kty"] != "oct":
                keys.append(jwk.import_key(entry))
    return keys


def _invalid(reason: str) -> Problem:
    return Problem("invalid_token", f"The token was refused: {reason.removesuffix('.')}. Get a new one.")


# Telling access tokens from ID tokens


def why_not_access_token(header: JsonObject, claims: JsonObject, audience: str) -> str | None:
    """A provider signs its ID tokens with the same keys, and some give them the API's audience too.

    Few providers follow RFC 9068, so the type is read from whatever the token has. One that shows nothing either way
    is refused. `audience` is the one of ours that the token names.
    """
    media_type = str(header.get("typ", "")).lower()
    stated_types = {str(claims[name]).lower() for name in _TYPE_CLAIMS if name in claims}
    has_access_media_type = media_type.endswith("at+jwt")
    has_other_media_type = media_type.endswith("+jwt") and not has_access_media_type
    if has_other_media_type or stated_types & _OTHER_TYPES:
        return "its type says that it is not an access token"
    if has_access_media_type or stated_types & _ACCESS_TYPES:
        return None
    for name in _ID_TOKEN_CLAIMS:
        if name in claims:
            return f"it has the claim {name}, so it is not an access token"
    if any(name in claims for name in _ACCESS_TOKEN_CLAIMS) or not _could_be_id_token(claims, audience):
        return None
    return "it may be an ID token. An access token needs the type at+jwt, or the claim scope, scp or client_id"


def _could_be_id_token(claims: JsonObject, audience: str) -> bool:
    """By OpenID Connect Core, section 2: it has `iat`, and its audience is the client that asked for it."""
    if "iat" not in claims:
        return False
    if "://" in audience:  # this names a resource (RFC 8707), not a client
        return False
    return "azp" not in claims or claims["azp"] in _audiences(claims)


def _audiences(claims: JsonObject) -> list[str]:
    return [claims["aud"]] if isinstance(claims["aud"], str) else list(claims["aud"])


# Mapping claims to scopes


def principal_from(claims: JsonObject, config: IdentityConfig, audience: str) -> Principal:
    """A claim grants nothing unless `[identity] scopes` maps it."""
    name = _claim(claims, config.name_claim)
    if not (isinstance(name, str) and 0 < len(name) <= 255 and name.isprintable()):
        raise Problem("invalid_token", f"The token needs a name in its claim {config.name_claim}.")
    scopes: set[str] = set()
    for claim, mapping in config.scopes.items():
        for value in _claim_values(claims, claim):
            scopes.update(mapping.get(value, "").split())
    # The prefix holds a colon, which no name that an admin gives can, so this never passes for a client of ours.
    return Principal(OUTSIDE + name, frozenset(scopes), audience=audience, creators=(OWNER.client,))


def scopes_to_ask(config: IdentityConfig | None, wanted: Sequence[str]) -> list[str]:
    """What a client should ask its authorization server for: the provider's own names, if the config has them."""
    if not config:
        return list(wanted)
    advertised = _provider_names(config.advertised_scopes, wanted)
    mapped = []
    for claim in _SCOPE_CLAIMS:
        mapped += _provider_names(config.scopes.get(claim, {}), wanted)
    return list(dict.fromkeys(advertised or mapped or wanted))


def _provider_names(mapping: Mapping[str, str], wanted: Sequence[str]) -> list[str]:
    """The provider's scopes that map to any of ours in `wanted`."""
    return [name for name, ours in mapping.items() if set(ours.split()) & set(wanted) and SCOPE_NAME.fullmatch(name)]


def _claim_values(claims: JsonObject, claim: str) -> list[str]:
    value = _claim(claims, claim)
    if isinstance(value, list):
        return [each for each in value if isinstance(each, str)]
    if not isinstance(value, str):
        return []
    # Only scopes are split at spaces: the group "not admins" is not the group "admins".
    return value.split() if claim in _SCOPE_CLAIMS else [value]


def _claim(claims: JsonObject, name: str) -> Any:
    """By its whole name, which may be a URL, or else as a path such as realm_access.roles."""
    if name in claims:
        return claims[name]
    value: Any = claims
    for key in name.split("."):
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value
