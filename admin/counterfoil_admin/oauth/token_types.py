"""Tells a provider's access tokens from the other JWTs that it signs with the same keys, above all its ID tokens.

An ID token's audience is a client id, and some providers use that same id for the API. Few of them follow RFC 9068,
so the type is read from whatever the token has. A token that shows nothing either way is refused.
"""

from counterfoil.util.jsontext import JsonObject

_TYPE_CLAIMS = ("typ", "token_use", "token_type", "tokenName")  # Keycloak, Cognito and others
_ACCESS_TYPES = {"access", "access_token", "bearer", "dpop"}
_OTHER_TYPES = {"id", "id_token", "refresh", "refresh_token", "offline", "logout"}
_ID_TOKEN_CLAIMS = ("nonce", "at_hash", "c_hash", "s_hash", "events")  # the last is a logout token's
_ACCESS_TOKEN_CLAIMS = ("scope", "scp", "client_id", "cid", "appid", "azpacr", "idtyp", "gty")


def why_not_access_token(header: JsonObject, claims: JsonObject, audience: str) -> str | None:
    """`audience` is the one of ours that the token names."""
    media_type = str(header.get("typ", "")).lower()
    stated_types = {str(claims[name]).lower() for name in _TYPE_CLAIMS if name in claims}
    is_typed_as_access = media_type.endswith("at+jwt")
    if stated_types & _OTHER_TYPES or (media_type.endswith("+jwt") and not is_typed_as_access):
        return "its type says that it is not an access token"
    if is_typed_as_access or stated_types & _ACCESS_TYPES:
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
    if "://" in audience:  # this names a resource (RFC 8707)
        return False
    audiences = [claims["aud"]] if isinstance(claims["aud"], str) else claims["aud"]
    return "azp" not in claims or claims["azp"] in audiences
