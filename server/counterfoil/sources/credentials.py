"""The credentials that a request to a source carries: the config's, or a person's own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, urlencode

from counterfoil.config.model import KEY_PLACEHOLDER, SourceConfig
from counterfoil.config.variables import may_be_secret
from counterfoil.sources.base import Account

MIN_SECRET_LENGTH = 8  # Masking a shorter text would spoil answers that only happen to hold it.

_JSON_ESCAPES = (
    {ord("/"): "\\/"},  # PHP
    {ord(each): f"\\u{ord(each):04x}" for each in "<>&"},  # Go and Rails
    {ord(each): f"\\u{ord(each):04x}" for each in "<>&='"},  # Gson
    {ord(each): f"\\u{ord(each):04X}" for each in "<>&+'`"},  # .NET
)


@dataclass(frozen=True)
class Credentials:
    headers: Mapping[str, str] = field(default_factory=dict)
    query: Mapping[str, str] = field(default_factory=dict)

    def added_to_query(self, query: str) -> str:
        """Merging would encode the arguments again, and so undo their styles."""
        return "&".join(filter(None, [query, urlencode(self.query, quote_via=quote)]))

    def secrets(self) -> Iterator[str]:
        for name, value in (*self.headers.items(), *self.query.items()):
            secret = value.rpartition(" ")[2]  # Without a scheme such as `Bearer`.
            if may_be_secret(name):
                yield from _spellings(secret)


BEARER = Credentials({"Authorization": f"Bearer {KEY_PLACEHOLDER}"})


def secrets_of(account: Account) -> list[str]:
    """What to mask if a source repeats a person's key."""
    return _spellings(account.key)


def _spellings(secret: str) -> list[str]:
    """As it is, as in a URL, and as common JSON writers escape it."""
    if len(secret) < MIN_SECRET_LENGTH:
        return []
    escaped = [secret.translate(escapes) for escapes in _JSON_ESCAPES]
    return list(dict.fromkeys([secret, quote(secret, safe=""), *escaped]))


def credentials_of(account: Account, config: SourceConfig, usual_place: Credentials = BEARER) -> Credentials:
    """For a person's call. `usual_place` is where the source takes a key, unless the config says otherwise.

    The config's own credentials are left out. The source could act on them, while the receipt named the person.
    """
    place = Credentials(config.account.headers, config.account.query) if config.account else usual_place

    def filled(shared: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
        replaced = {name.lower() for name in own}
        values = {name: shared[name] for name in shared if not may_be_secret(name) and name.lower() not in replaced}
        for name, value in own.items():
            if not (account.is_oauth and KEY_PLACEHOLDER in value):
                values[name] = value.replace(KEY_PLACEHOLDER, account.key)
        return values

    bearer = {"Authorization": f"Bearer {account.key}"} if account.is_oauth else {}
    return Credentials(filled(config.headers, place.headers) | bearer, filled(config.query, place.query))
