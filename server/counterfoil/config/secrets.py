"""Finds the secrets in a config, so that they can be masked."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from urllib.parse import unquote, unquote_plus, urlsplit

from counterfoil.config.model import ModelConfig, SourceConfig
from counterfoil.util.redaction import is_secret_name, secret_texts

# NAME=value, NAME: value or "NAME": "value", as in an option, a header, a query, a connection string or JSON.
_PAIR = re.compile(r"""(?<![\w-])(?=([\w-]+)["']?\s*[=:]\s*["']?([^"';&,]+))""")


def secrets_in(sources: Iterable[SourceConfig], model: ModelConfig | None, known: Iterable[str]) -> frozenset[str]:
    """`known` are those that were filled in for placeholders."""
    named: list[tuple[str, str]] = []
    found = {value.strip() for value in known}
    if model and model.base_url:
        # Local servers take any key, and people put "ollama" or "none". Masking such a word would spoil every trace.
        named += [("api_key", model.api_key)] * (len(model.api_key) >= 8 or not model.api_key.isalpha())
        sources = [*sources, SourceConfig(url=model.base_url, headers=model.headers)]
    for source in sources:
        named += [("secret", source.oauth.client_secret)] if source.oauth else []
        named += [*source.env.items(), *source.headers.items(), *pairwise(source.args)]
        for text in (source.url or "", *source.args, *source.env.values(), *source.headers.values()):
            named += _PAIR.findall(text)
            with suppress(ValueError):
                url = urlsplit(text)
                found.add(url.password or (url.username if url.scheme in ("http", "https") else None) or "")
    found |= {value.strip() for name, value in named if may_be_secret(name)}
    found |= {re.sub(r"(?i)^(bearer|basic|token) +", "", value) for value in found}
    return frozenset(secret_texts([[value, unquote(value), unquote_plus(value)] for value in found]))


def may_be_secret(name: str) -> bool:
    return is_secret_name(name) or name.upper().endswith(("KEY", "AUTH", "_PAT", "_PASS", "_DSN"))
