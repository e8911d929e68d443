"""Approving, denying, expiring and settling calls. A call gets one decision at each stage, however many race."""

from collections.abc import Callable

import sqlalchemy as sa

from counterfoil.auth.principal import Principal
from counterfoil.calls.admission.approval import approval_expired, decide_approved, end_hold, find_to_decide
from counterfoil.calls.call import Approval, Call, CallRequest, PreparedCall
from counterfoil.calls.gateway import Gateway
from counterfoil.calls.masking import Masker, column_text
from counterfoil.calls.observer import Observer
from counterfoil.calls.recovery import GATEWAY_ACTOR, settle
from counterfoil.calls.result import source_unavailable, utc_text
from counterfoil.calls.store.calls import find_body
from counterfoil.calls.store.copies import find_copy
from counterfoil.calls.store.decisions import find_overdue, insert_decision
from counterfoil.catalog.catalog import Catalog
from counterfoil.catalog.tool import Tool
from counterfoil.config.model import Config
from counterfoil.errors import Problem, Refusal
from counterfoil.outcomes.states import Event, Status
from counterfoil.sources.base import Account
from counterfoil.storage.database import Database
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject


class Decisions:
    def __init__(
        self,
        *,
        gateway: Gateway,
        database: Database,
        catalog: Catalog,
        observer: Observer,
        config: Callable[[], Config],
        node_id: str,
        issuer: str,
    ) -> None:
        self._gateway = gateway
        self._database = database
        self._catalog = catalog
        self._observer = observer
        self._config = config
        self._node_id = node_id
        self._issuer = issuer

    async def approve(self, call_id: str, approver: Principal, note: str | None) -> None:
        """Sends a held call, and returns once it has ended. If it no longer passes its policy, it is refused."""

        def read(connection: sa.Connection) -> tuple[Call, JsonObject, JsonObject | None]:
            call = find_to_decide(connection, call_id, approver, Status.AWAITING_APPROVAL)
            return call, find_copy(connection, call_id) or {}, find_body(connection, call_id)

        await self.expire()
        call, copy, body = await self._database.read(read)
        approval = Approval(approver, note, copy.get("grounded", ()), copy.get("person"))
        account = await self._check_can_send_now(call, approval.requester)
        try:
            _check_is_as_shown(copy, body)
            await self._gateway.call_approved(self._prepare(call, copy, approval, account))
        except Refusal as refusal:
            raise await self._refuse(call, copy, approval, refusal) from None

    async def fetch_record(self, call_id: str, approver: Principal) -> JsonObject | None:
        """Fetches a held call's preview again, and stores only the look-up's trace. None if its tool has no preview."""

        def read(connection: sa.Connection) -> tuple[Call, JsonObject, JsonObject | None]:
            call = find_to_decide(connection, call_id, approver, Status.AWAITING_APPROVAL)
            return call, find_copy(connection, call_id) or {}, find_body(connection, call_id)

        call, copy, body = await self._database.read(read)
        _check_is_as_shown(copy, body)
        tool = self._catalog.get(call.tool)
        if not tool or tool.source != call.source:
            raise Problem("conflict", f"{call.tool} is no longer served.")
        approval = Approval(approver, None, (), copy.get("person"))
        return await self._gateway.fetch_preview(self._as_prepared(call, tool, copy, approval, None))

    async def deny(self, call_id: str, approver: Principal, note: str | None) -> None:
        def deny(connection: sa.Connection) -> Call:
            call = find_to_decide(connection, call_id, approver, Status.AWAITING_APPROVAL)
            insert_decision(connection, call, "approval", "deny", approver.client, note)
            end_hold(connection, call, Event.DENY, _approval_denied(call, note))
            return call

        denied = await self._database.write(deny)
        self._observer.count_unsent(denied)

    async def expire(self) -> None:
        """Denies the calls that have waited too long, or whose client has been revoked or has lost their tool."""

        def expire(connection: sa.Connection) -> list[Call]:
            overdue = find_overdue(connection)
            for call in overdue:
                insert_decision(connection, call, "approval", "expire", GATEWAY_ACTOR, None)
                end_hold(connection, call, Event.DENY, approval_expired(call))
            return overdue

        if not await self._database.read(find_overdue):
            return
        for call in await self._database.write(expire):
            self._observer.count_unsent(call)

    async def settle(self, call_id: str, operator: Principal, outcome: Status, note: str) -> None:
        """Records what an operator has found out about a call whose outcome was unknown."""

        def record(connection: sa.Connection) -> None:
            call = find_to_decide(connection, call_id, operator, Status.UNKNOWN)
            if not settle(connection, self._issuer, call, operator.client, outcome, note):
                raise Problem("already_decided", f"Call {call_id} is already settled.")

        await self._database.write(record)

    async def _check_can_send_now(self, call: Call, requester: str | None) -> Account | None:
        """A passing fault must not use up the approval, so these leave the call waiting.

        Returns the requester's account, if the source is `per_user`.
        """
        tool = self._catalog.get(call.tool)
        if tool and not tool.policy.enabled:
            advice = "Switch it on and approve again, or deny the call."
            raise Problem("tool_disabled", f"{call.tool} is switched off, so the call is still waiting. {advice}")
        if tool and tool.blocked:
            message = f"{call.tool} is on hold, so the call is still waiting. For an admin: {tool.blocked}"
            raise Problem("definition_changed", message)
        try:
            if self._gateway.is_draining:
                raise source_unavailable(call, "the gateway is shutting down")
            if not tool:
                return None
            await self._gateway.wait_for_source(call, tool)
            tool.check_revision()
            return await self._gateway.find_account(call, tool, requester)
        except Refusal as refusal:
            message = refusal.message
            if refusal.code == "account_not_connected":  # That message is for the requester's assistant.
                message = f"{requester or call.client} has no account connected at {call.source}, so nothing was sent."
            raise Problem(refusal.code, f"{message} The call is still waiting.") from None

    def _prepare(self, held: Call, copy: JsonObject, approval: Approval, account: Account | None) -> PreparedCall:
        """Checks the stored arguments against the tool as it is now. Raises a Refusal."""
        tool = self._catalog.get(held.tool)
        if not tool or tool.source != held.source:
            raise Refusal("definition_changed", f"{held.tool} is no longer served. Nothing was sent.")
        tool.check_callable()
        if held.account != (account and account.person):
            raise Refusal("definition_changed", f"`per_user` has changed for {held.source}. Nothing was sent.")
        tool.check_source_arguments(copy["arguments"])
        return self._as_prepared(held, tool, copy, approval, account)

    def _as_prepared(
        self, held: Call, tool: Tool, copy: JsonObject, approval: Approval, account: Account | None
    ) -> PreparedCall:
        call = held.copy()
        call.node = self._node_id
        call.policy = tool.record.revision
        call.effect = tool.effect
        principal = Principal(call.client, frozenset())
        request = CallRequest(principal, call.tool, copy["sent"], meta=copy["meta"], approval=approval)
        masker = Masker(tool, self._config().traces.max_body)
        body = masker.arguments(copy["sent"], copy["arguments"])
        return PreparedCall(call, request, tool, copy["arguments"], masker, body, account)

    async def _refuse(self, held: Call, copy: JsonObject, approval: Approval, refusal: Refusal) -> Refusal:
        """Records the approval and the refusal together. Returns the refusal masked, since it may quote a secret."""
        tool = self._catalog.get(held.tool)
        masker = Masker(tool, self._config().traces.max_body)
        masker.learn(tool, copy.get("sent", {}))
        masked = Refusal(refusal.code, masker.text(refusal.message) or "")
        masked.step = refusal.step

        def record(connection: sa.Connection) -> Call:
            call = held.copy()
            decide_approved(connection, call, approval, Event.REFUSE, masked)
            return call

        refused = await self._database.write(record)
        self._observer.count_unsent(refused)
        return masked


def _check_is_as_shown(copy: JsonObject, body: JsonObject | None) -> None:
    """The approver read the trace, but the encrypted copy is what will be sent. The two must still agree."""
    if not copy or not body or any(body[name] != copy["shown"][name] for name in ("arguments", "source_arguments")):
        raise Refusal("invalid_arguments", "The stored arguments have been altered or lost. Nothing was sent.")


def _approval_denied(call: Call, note: str | None) -> Refusal:
    reason = f" They said: {column_text(note)}" if note else ""
    message = f"An approver denied {call.tool} at {utc_text(clock.now())}. Nothing was sent. Do not try again.{reason}"
    return Refusal("approval_denied", message)
