"""Checks the access tokens of an outside identity provider against its published keys."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from joserfc import jwk, jws, jwt
from joserfc.errors import JoseError

from counterfoil.config.access import IdentityConfig, check_secure_url
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.oauth.fetching import FetchError, fetch_json
from counterfoil_admin.oauth.token_types import why_not_access_token

log = logging.getLogger(__name__)

# Asymmetric only: with HS256, a published key would be the secret.
_ALGORITHMS = "RS256 RS384 RS512 PS256 PS384 PS512 ES256 ES384 ES512 EdDSA Ed25519".split()
_REGISTRY = jws.JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
_MALFORMED = (JoseError, ValueError, TypeError, LookupError, AttributeError, RecursionError)
_LARGEST = 256 * 1024
_LEEWAY_SECONDS = 30
_FRESH_SECONDS = 300
_PAUSE_SECONDS = 10  # between fetches, so that made-up key ids cannot flood the provider
_STALE_SECONDS = 3600  # how long the last keys serve while the provider is away


class Provider:
    def __init__(self, config: IdentityConfig, now: Callable[[], float] = time.monotonic) -> None:
        self.config = config
        self._now = now
        self._keys: list[jwk.Key] = []
        self._fetched_at = self._tried_at = -math.inf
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
                return self._check_claims(header, jwt.decode(token, key, registry=_REGISTRY).claims)
        raise _invalid("none of the identity provider's keys signed it")

    def _check_claims(self, header: JsonObject, claims: JsonObject) -> JsonObject:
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
        if reason := why_not_access_token(header, claims, self.audience_in(claims)):
            raise _invalid(reason)
        return claims

    def audience_in(self, claims: JsonObject) -> str:
        """The first configured audience that a verified token names."""
        named = [claims["aud"]] if isinstance(claims["aud"], str) else claims["aud"]
        return next(audience for audience in self.config.audience if audience in named)

    async def _keys_for(self, kid: Any) -> list[jwk.Key]:
        def matching() -> list[jwk.Key]:
            is_usable = self._now() - self._fetched_at < _STALE_SECONDS
            return [key for key in self._keys if is_usable and kid in (None, key.kid)]

        # While one request renews keys that are merely old, the others carry on with them.
        if not matching() or (self._now() - self._fetched_at > _FRESH_SECONDS and not self._fetching.locked()):
            async with self._fetching:
                if self._now() - self._tried_at >= _PAUSE_SECONDS:
                    await self._renew()
        if self._now() - self._fetched_at >= _STALE_SECONDS:
            message = "The identity provider's keys cannot be fetched. The gateway's log says why. Try again later."
            raise Problem("identity_unavailable", message)
        return matching()

    async def _renew(self) -> None:
        try:
            self._keys = _public_keys(await fetch_json(self.config.jwks_url or await self._discover(), _LARGEST))
            self._fetched_at = self._now()
        except FetchError as error:
            log.warning("The key set of %s %s. Check [identity].", self.config.issuer, error)
        finally:
            self._tried_at = self._now()

    async def _discover(self) -> str:
        issuer = self.config.issuer
        parts = urlsplit(issuer.rstrip("/"))
        oauth = parts._replace(path=f"/.well-known/oauth-authorization-server{parts.path}").geturl()
        faults = []
        for url in (f"{parts.geturl()}/.well-known/openid-configuration", oauth):
            try:
                metadata = await fetch_json(url, _LARGEST)
                if metadata.get("issuer") != issuer:
                    raise FetchError(f"names another issuer, {str(metadata.get('issuer'))[:200]!a}")
                return check_secure_url(str(metadata.get("jwks_uri")))
            except FetchError as error:
                faults.append(f"{url} {error}")
            except ValueError:
                faults.append(f"{url} has no https jwks_uri")
        raise FetchError(f"was not found: {', and '.join(faults)}")


def _public_keys(document: JsonObject) -> list[jwk.Key]:
    """One key that we cannot read must not cost us the others."""
    if not isinstance(entries := document.get("keys"), list):
        raise FetchError("has no list of keys")
    keys = []
    for entry in entries:
        with suppress(*_MALFORMED):
            if entry["kty"] != "oct":
                keys.append(jwk.import_key(entry))
    return keys


def _invalid(reason: str) -> Problem:
    return Problem("invalid_token", f"The token was refused: {reason.removesuffix('.')}. Get a new one.")
