"""A receiver of notices: its `[[notify]]` table in the config."""

import logging
from importlib.util import find_spec
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from counterfoil.util.models import Input

Event = Literal["approval_pending", "outcome_unknown", "answer_withheld", "source_down", "definition_changed"]


class Receiver(Input):
    url: str = Field(repr=False)
    secret: str | None = Field(default=None, repr=False)
    on: list[Event] = Field(default=["approval_pending", "outcome_unknown"], min_length=1)

    @property
    def is_webhook(self) -> bool:
        return self.url.lower().startswith(("http://", "https://"))

    @property
    def name(self) -> str:
        """For messages. In an Apprise URL, even the host may be a token."""
        return str(urlsplit(self.url).hostname) if self.is_webhook else f"{self.url.partition(':')[0]}://"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.is_webhook:
            _check_webhook(self.url, self.secret)
        elif "://" not in self.url:
            raise ValueError("write a whole url, such as https://hooks.example.com/counterfoil or slack://...")
        elif self.secret:
            raise ValueError("'secret' signs a webhook, so it goes with an http:// or https:// url")
        elif not find_spec("apprise"):
            raise ValueError(f'a {self.name} url needs the extra: pip install "counterfoil[notify]"')
        elif not load_apprise().Apprise.instantiate(self.url):
            raise ValueError(
                f"Apprise cannot read this {self.name} url. Compare it with Apprise's page for the service"
            )
        return self


def _check_webhook(url: str, secret: str | None) -> None:
    from standardwebhooks import Webhook

    parts = urlsplit(url)
    if not parts.hostname or parts.port == 0 or not url.isprintable() or " " in url:
        raise ValueError("the url is not a whole address")
    try:
        if secret is not None:
            Webhook(secret.strip())
    except Exception:  # The library has no one class for these.
        raise ValueError("a secret is whsec_ and then base64, as from `openssl rand -base64 32`") from None


def load_apprise() -> Any:
    import apprise

    logging.getLogger("apprise").setLevel(logging.CRITICAL + 1)  # It logs parts of URLs.
    return apprise
