"""Sends one notice to one receiver, once."""

import anyio
import httpx2

from counterfoil.notices.messages import Message
from counterfoil.notices.receivers import Receiver, load_apprise
from counterfoil.tls import tls_context
from counterfoil.util import clock, jsontext

SEND_SECONDS = 15


class NotDelivered(Exception):
    """Its text says why, in a phrase. It never holds the URL, which is often a secret."""

    def __init__(self, reason: str, *, is_final: bool = False) -> None:
        super().__init__(reason)
        self.is_final = is_final


async def new_client() -> httpx2.AsyncClient:
    direct = {f"all://{host}": None for host in ("localhost", "127.0.0.1", "[::1]")}  # Not through a proxy.
    limits = httpx2.Limits(max_connections=None)
    return httpx2.AsyncClient(verify=await tls_context(), timeout=SEND_SECONDS, mounts=direct, limits=limits)


async def send(receiver: Receiver, message: Message, http: httpx2.AsyncClient) -> None:
    """Raises NotDelivered."""
    with anyio.move_on_after(SEND_SECONDS):
        if receiver.is_webhook:
            await _post(receiver, message, http)
        else:
            await _send_with_apprise(receiver, message)
        return
    raise NotDelivered(f"it did not answer within {SEND_SECONDS} s")


async def _post(receiver: Receiver, message: Message, http: httpx2.AsyncClient) -> None:
    """As Standard Webhooks has it. No redirect is followed."""
    from standardwebhooks import Webhook

    body = jsontext.dumps(message.payload)
    now = clock.now()
    headers = {
        "Content-Type": "application/json",
        "User-Agent": "counterfoil",
        "webhook-id": message.id,
        "webhook-timestamp": str(int(now.timestamp())),
    }
    if receiver.secret:
        headers["webhook-signature"] = Webhook(receiver.secret.strip()).sign(message.id, now, body)
    try:
        async with http.stream("POST", receiver.url, content=body, headers=headers) as response:
            status = response.status_code
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise NotDelivered(f"it cannot be reached ({type(error).__name__})") from None
    if not response.is_success:
        raise NotDelivered(f"it answered HTTP {status}", is_final=status == httpx2.codes.GONE)


async def _send_with_apprise(receiver: Receiver, message: Message) -> None:
    def notify() -> bool:
        services = load_apprise().Apprise(receiver.url)
        return bool(services.notify(message.text, title="Counterfoil", body_format="text"))

    # With a limiter of its own, a service that hangs cannot use up the threads that calls need.
    is_sent = await anyio.to_thread.run_sync(notify, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
    if not is_sent:
        raise NotDelivered("the service did not take it")
