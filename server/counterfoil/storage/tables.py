"""Every table: first as a model that declares its columns, and at the end as the `sa.Table` that queries use.

Only portable types are used, and every change needs a migration under alembic/versions.
"""

from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlmodel import Field, SQLModel


class Row(SQLModel):
    # Our own metadata: a Python source may use SQLModel too, in this process.
    metadata = sa.MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_N_name)s",
        }
    )


BIG_INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")  # In SQLite, only an INTEGER key auto-increments.


def json_field(*, nullable: bool = False) -> Any:
    return Field(sa_column=sa.Column(sa.JSON(none_as_null=True), nullable=nullable))


def partial_index(name: str, condition: str, *columns: str) -> sa.Index:
    """A query uses this index only if it repeats the condition word for word, with no parameter.

    Only the migration names `postgresql_where`: here, that would load the dialect into every gateway.
    """
    return sa.Index(f"ix_{name}", *columns, sqlite_where=sa.text(condition))


# Tools


class ToolNameRow(Row, table=True):
    """A name, once given, stays with its tool."""

    __tablename__ = "tool_names"
    __table_args__ = (sa.UniqueConstraint("source", "prefix", "source_name"),)

    name: str = Field(primary_key=True)
    source: str
    prefix: str
    source_name: str


class ToolRow(Row, table=True):
    """`catalog.tool.ToolRecord` explains the columns."""

    __tablename__ = "tools"

    source: str = Field(primary_key=True)
    source_name: str = Field(primary_key=True)
    name: str = Field(foreign_key="tool_names.name", unique=True)
    definition: dict[str, Any] = json_field()
    accepted: dict[str, Any] = json_field()
    hints: list[str] = json_field()
    declared: dict[str, Any] = json_field()
    overrides: dict[str, Any] = json_field()
    listed: bool
    revision: int
    fingerprint: str
    """An HMAC of the definition and the policy, so that an edit to the config file makes a new revision."""
    policy: dict[str, Any] = json_field()
    """The policy in force, masked: the `before` of the next change."""


class AppliedPoliciesRow(Row, table=True):
    """What `config apply` has put in place of the config file's policies. There is at most one row."""

    __tablename__ = "applied_policies"

    id: str = Field(primary_key=True)
    """New with each change, so that other nodes notice."""
    content: str
    """Encrypted, since fixed values are often credentials."""


# Calls, and what the admission checks remember of them

UNDECIDED = "action AND status IN ('awaiting_approval', 'unknown')"
"""The calls that wait for an operator."""
MAY_BLOCK_REPEAT = (
    "fingerprint IS NOT NULL AND status <> 'refused' "
    "AND (NOT delivered OR status NOT IN ('succeeded', 'failed', 'denied'))"
)
"""The few actions that an identical one must be checked against: not refused, and unfinished or undelivered."""


class CallRow(Row, table=True):
    """A call and its trace. Ids sort by start time."""

    __tablename__ = "calls"
    __table_args__ = (
        sa.Index(None, "tool", "id"),
        sa.Index(None, "status", "id"),
        sa.Index(None, "tool", "status", "id"),
        sa.Index(None, "ended_at"),
        partial_index("replayed", "replays > 0", "id", "replays"),
        partial_index("undecided", UNDECIDED, "status", "id"),
        sa.Index(None, "client", "id"),
        sa.Index(None, "client", "tool", "id"),
        sa.Index(None, "client", "status", "id"),
        sa.Index(None, "client", "tool", "status", "id"),
        sa.Index(None, "run", "id"),
        partial_index("twins", MAY_BLOCK_REPEAT, "fingerprint"),  # Finds the calls identical to a new one.
        sa.UniqueConstraint("client", "subject", "idempotency_key"),
    )

    id: str = Field(primary_key=True)
    node: str
    client: str
    subject: str
    """The end user for whom the client called; empty if it named none."""
    run: str | None
    tool: str
    source: str | None
    action: bool
    """False for a look-up."""
    policy: int | None
    """The tool's revision."""
    status: str
    code: str | None
    message: str | None
    arguments_sha256: str | None
    receipt: str | None
    steps: list[dict[str, Any]] = json_field()
    started_at: datetime
    ended_at: datetime | None
    duration_ms: float | None
    effect: str | None
    confirmed: bool
    parent: str | None
    """The action for whose `confirm` or `preview` this look-up was made."""
    idempotency_key: str | None
    fingerprint: str | None
    """Equal for identical actions of one client and subject."""
    hold: str | None = Field(unique=True)
    """The fingerprint, for as long as the call keeps an identical one from being sent."""
    delivered: bool
    """Its outcome reached the caller."""
    replays: int
    told_unknown: bool | None
    """Its caller was told `unknown`, because its outcome could not be stored in time."""
    salted: bool | None
    """Its digests are salted, because it has a masked value."""
    record: str | None
    """Equal for actions of one tool on one record."""


class BodyRow(Row, table=True):
    """A call's bulky parts as masked JSON text. They stand apart so that they can expire."""

    __tablename__ = "bodies"

    call: str = Field(primary_key=True, foreign_key="calls.id")
    arguments: str
    source_arguments: str | None
    result: str | None
    preview: str | None


class CopyRow(Row, table=True):
    """A waiting call's arguments or an ended one's result, unmasked and encrypted."""

    __tablename__ = "copies"

    call: str = Field(primary_key=True, foreign_key="calls.id")
    content: str
    expires_at: datetime = Field(index=True)


class OriginalRow(Row, table=True):
    """For a call in a run whose trace is masked or capped: what the judge needs instead. Both texts are encrypted."""

    __tablename__ = "originals"

    call: str = Field(primary_key=True, foreign_key="calls.id")
    run: str
    content: str
    secrets: str
    expires_at: datetime = Field(index=True)


class DuplicateRow(Row, table=True):
    """An action that has just taken effect, so that an identical one would be a duplicate."""

    __tablename__ = "duplicates"

    fingerprint: str = Field(primary_key=True)
    call: str = Field(foreign_key="calls.id")
    turn: str | None
    """The chat turn that made it."""
    warned_at: datetime | None
    """When its client was last answered with `duplicate_call`."""
    expires_at: datetime = Field(index=True)


class DecisionRow(Row, table=True):
    """What became of a call that waited for approval, or whose outcome was unknown."""

    __tablename__ = "decisions"
    __table_args__ = (sa.UniqueConstraint("call", "stage"),)

    id: str = Field(primary_key=True)
    call: str = Field(foreign_key="calls.id")
    stage: str
    """approval or settlement."""
    kind: str
    """approve, deny, expire or settle."""
    actor: str
    time: datetime
    note: str | None
    outcome: str | None
    receipt: str | None


class SightingRow(Row, table=True):
    """A value, such as an id, that a client has seen in a result. Grounding looks for it here."""

    __tablename__ = "sightings"

    key: str = Field(primary_key=True)
    expires_at: datetime = Field(index=True)


class HitRow(Row, table=True):
    """A call that counts towards a rate limit."""

    __tablename__ = "hits"
    __table_args__ = (sa.Index(None, "client", "tool", "time"),)

    call: str = Field(primary_key=True)
    client: str
    tool: str
    time: datetime
    expires_at: datetime = Field(index=True)


class TallyRow(Row, table=True):
    """How many calls, or runs, ended in one hour with the same status, code and latency."""

    __tablename__ = "tallies"

    hour: datetime = Field(primary_key=True)
    kind: str = Field(primary_key=True)
    status: str = Field(primary_key=True)
    code: str = Field(primary_key=True)
    latency: int = Field(primary_key=True)
    count: int


class TallyMarkRow(Row, table=True):
    """How far the hourly counts have got."""

    __tablename__ = "tally_marks"

    kind: str = Field(primary_key=True)
    until: datetime
    """All that ended by then has been counted."""


# Runs and chat turns

HAS_WITHHELD = "has_withheld"
"""The chat turns in which some of the model's text was kept from the client."""


class RunRow(Row, table=True):
    __tablename__ = "runs"
    __table_args__ = (
        sa.Index(None, "client", "id"),
        sa.Index(None, "status", "id"),
        sa.Index(None, "code", "id"),
        partial_index("withheld", HAS_WITHHELD, "id"),
        partial_index("unclosed", "closed_at IS NULL", "client", "active_at"),
        sa.UniqueConstraint("client", "capturing"),
    )

    id: str = Field(primary_key=True)
    client: str
    subject: str
    captures: bool
    capturing: str | None
    """The subject, for as long as the run captures its calls."""
    terms: str | None
    """Encrypted, and dropped when the run closes."""
    shown: dict[str, Any] | None = json_field(nullable=True)
    """The terms, masked."""
    task_class: str
    task_reason: str
    answer: str | None
    withheld: list[str] | None = json_field(nullable=True)
    verdict: dict[str, Any] | None = json_field(nullable=True)
    created_at: datetime
    active_at: datetime
    closed_at: datetime | None = Field(index=True)
    status: str | None
    """This and `code` repeat the verdict's, so that lists can be filtered by an index."""
    code: str | None
    has_withheld: bool | None
    """It stays when `withheld` expires."""
    chat: dict[str, Any] | None = json_field(nullable=True)
    """For a chat turn: what its verdict rested on besides its own calls, masked. See `runs.export.ChatRecord`."""


class LabelRow(Row, table=True):
    """A person's finding on a run's answer, and what the guard has learned from it."""

    __tablename__ = "labels"

    run: str = Field(primary_key=True, foreign_key="runs.id")
    client: str = Field(index=True)
    label: str
    passages: str | None
    """Masked and encrypted. They outlast the answer, until the label is taken back. None if nothing was learned."""


class RunCallRow(Row, table=True):
    """A call that a run's verdict rests on: one made in it, or an earlier one that it repeated."""

    __tablename__ = "run_calls"

    run: str = Field(primary_key=True, foreign_key="runs.id")
    call: str = Field(primary_key=True, foreign_key="calls.id", index=True)
    fits: list[int] = json_field()
    entry: int | None
    """The entry of the contract whose `max` it counts towards."""


class TurnRow(Row, table=True):
    """A chat request that can be resumed."""

    __tablename__ = "turns"
    __table_args__ = (sa.UniqueConstraint("client", "subject", "key"),)

    id: str = Field(primary_key=True)
    """The run's id for its first request. A run has several when the client makes calls of its own."""
    run: str = Field(foreign_key="runs.id", index=True)
    client: str
    subject: str
    key: str | None
    fingerprint: str = Field(index=True)
    holder: str | None
    """The node and request that are working on it."""
    delivered: bool
    """Its caller got a reply or an error."""
    format: int
    checkpoint: str | None
    """Encrypted. Once it has expired, the row remains to keep its key from being run again."""
    saved_at: datetime
    expires_at: datetime | None = Field(index=True)


class StepRow(Row, table=True):
    """The call that answered one step of a chat turn, or a repeat that came with a key of its own."""

    __tablename__ = "steps"

    key: str = Field(primary_key=True)
    call: str = Field(foreign_key="calls.id", index=True)
    expires_at: datetime = Field(index=True)


class MemoryRow(Row, table=True):
    """Leads from an exchange in a client's chat history to the run that produced it."""

    __tablename__ = "memories"

    key: str = Field(primary_key=True)
    run: str = Field(foreign_key="runs.id", index=True)
    memo: str | None
    """Encrypted: what the history will not hold."""
    expires_at: datetime = Field(index=True)


class ReplyRow(Row, table=True):
    """A model's reply, or a part of one, that a later request may name by its id."""

    __tablename__ = "replies"

    key: str = Field(primary_key=True)
    """A keyed hash of the client, the subject and the id."""
    content: str
    """Encrypted."""
    expires_at: datetime = Field(index=True)


# The ledger, the change log and the signing keys


class LedgerRow(Row, table=True):
    """A ledger entry: the digest of one call, decision or change."""

    __tablename__ = "ledger"
    __table_args__ = (sa.UniqueConstraint("kind", "record"),)

    id: int = Field(sa_column=sa.Column(BIG_INTEGER, primary_key=True))
    kind: str
    record: str
    digest: str
    body_digest: str | None
    tag: str
    """An HMAC, which shows that the gateway wrote this entry."""
    position: int | None = Field(sa_column=sa.Column(BIG_INTEGER, unique=True))
    """None until it is sealed."""
    position_tag: str | None


class CheckpointRow(Row, table=True):
    """A signature over the first `size` entries of the ledger."""

    __tablename__ = "checkpoints"

    size: int = Field(sa_column=sa.Column(BIG_INTEGER, primary_key=True, autoincrement=False))
    signed: str


class ChangeRow(Row, table=True):
    """An entry of the change log: who changed which tool, client or key."""

    __tablename__ = "changes"
    __table_args__ = (sa.Index(None, "target", "id"),)

    id: str = Field(primary_key=True)
    time: datetime
    actor: str
    operation: str
    target: str
    before: dict[str, Any] | None = json_field(nullable=True)
    after: dict[str, Any] | None = json_field(nullable=True)


class KeyringRow(Row, table=True):
    """The signing keys. The table has only one row."""

    __tablename__ = "keyring"

    id: int = Field(sa_column=sa.Column(sa.Integer(), primary_key=True, autoincrement=False))
    content: str
    """Encrypted: the signing key, and the public halves of those before it."""


# What running nodes tell each other


class LeaseRow(Row, table=True):
    """A node that is running. Only PostgreSQL has any: on SQLite, a lock on a file says so."""

    __tablename__ = "leases"

    node: str = Field(primary_key=True)
    place: str
    renewals: int = Field(sa_column=sa.Column(sa.BigInteger(), nullable=False))


class RoundRow(Row, table=True):
    """A caller's answer to a source's question, on its way to the node where the call waits, and the reply."""

    __tablename__ = "rounds"

    id: str = Field(primary_key=True)
    node: str = Field(index=True)
    request: str | None
    """Encrypted, as the reply is. None once that node has taken it."""
    reply: str | None
    expires_at: datetime = Field(index=True)


class CancelRow(Row, table=True):
    """A request that its caller has given up on."""

    __tablename__ = "cancels"

    key: str = Field(primary_key=True)
    time: datetime
    expires_at: datetime = Field(index=True)


# Clients, operators and their credentials


class ClientRow(Row, table=True):
    __tablename__ = "clients"

    id: str = Field(primary_key=True)
    secret_sha256: str | None
    """None for a client that only holds tokens."""
    scope: str
    tools: list[str] | None = json_field(nullable=True)
    creators: list[str] = json_field()
    """The client that made this one, the one that made that, and so on."""
    created_at: datetime
    revoked_at: datetime | None
    registration: dict[str, Any] | None = json_field(nullable=True)
    """What a client that registered itself says about itself. None for one that an admin made."""
    expires_at: datetime | None = Field(index=True)
    """Set until an operator first consents to such a client."""
    operator: str | None
    """The first to consent, who acts under the bare id. None for a metadata document, which is nobody's own."""
    tool_search: bool | None


class TokenRow(Row, table=True):
    __tablename__ = "tokens"

    id: str = Field(primary_key=True)
    sha256: str = Field(unique=True)
    client: str = Field(foreign_key="clients.id", index=True)
    scope: str
    audience: str
    """The path of the resource that it was asked for; empty for all."""
    created_at: datetime
    expires_at: datetime = Field(index=True)
    revoked_at: datetime | None
    grant_id: str | None = Field(index=True)


class OperatorRow(Row, table=True):
    """A person who signs in. No client has the same name."""

    __tablename__ = "operators"

    id: str = Field(primary_key=True)
    password_hash: str | None
    scope: str
    tools: list[str] | None = json_field(nullable=True)
    creators: list[str] = json_field()
    created_at: datetime
    revoked_at: datetime | None


class LinkRow(Row, table=True):
    """A sign-in link that has not been used."""

    __tablename__ = "links"

    sha256: str = Field(primary_key=True)
    operator: str
    """Here and below, not a foreign key: the home's owner has no row."""
    expires_at: datetime = Field(index=True)


class SessionRow(Row, table=True):
    __tablename__ = "sessions"

    sha256: str = Field(primary_key=True)
    operator: str
    expires_at: datetime = Field(index=True)


class GrantRow(Row, table=True):
    """An operator's consent to a client, and the authorization code that it began with."""

    __tablename__ = "grants"

    id: str = Field(primary_key=True)
    client: str = Field(foreign_key="clients.id")
    operator: str = Field(index=True)
    scope: str
    audience: str
    code_sha256: str = Field(unique=True)
    code_challenge: str
    redirect_uri: str | None
    redeemed_at: datetime | None
    expires_at: datetime = Field(index=True)
    """When the code expires and, once that is redeemed, when the newest refresh token does."""
    revoked_at: datetime | None


class RefreshTokenRow(Row, table=True):
    __tablename__ = "refresh_tokens"

    sha256: str = Field(primary_key=True)
    grant_id: str = Field(foreign_key="grants.id", ondelete="CASCADE", index=True)
    expires_at: datetime = Field(index=True)
    rotated_at: datetime | None
    """When it, or a sibling, was first used. The row stays, so that a later use is noticed."""


class ThrottleRow(Row, table=True):
    """Recent attempts, such as to sign in, so that they can be limited."""

    __tablename__ = "throttles"

    key: str = Field(primary_key=True)
    attempts: int
    expires_at: datetime = Field(index=True)


# People's own accounts at sources


class AccountRow(Row, table=True):
    """The account that a person has connected at a `per_user` source."""

    __tablename__ = "accounts"
    __table_args__ = (sa.UniqueConstraint("person", "source"),)

    id: str = Field(primary_key=True)
    person: str
    source: str
    method: str
    """`key` or `oauth`."""
    content: str
    """Encrypted: whose it is, where it may be sent, and a pasted key."""
    connected_at: datetime


class OAuthValueRow(Row, table=True):
    """What the MCP SDK keeps of a person's OAuth at a source: their tokens, or a sign-in that is under way."""

    __tablename__ = "oauth_values"

    key: str = Field(primary_key=True)
    content: str
    """Encrypted."""
    expires_at: datetime | None


# Notices


class NoticeRow(Row, table=True):
    """An event that `[[notify]]` asks for. It is written in the event's own transaction, and sent afterwards."""

    __tablename__ = "notices"

    id: str = Field(primary_key=True)
    event: str
    about: str
    """The id of a call or a run, or the name of a source."""
    data: dict[str, Any] = json_field()
    time: datetime
    done: list[str] = json_field()
    """Fingerprints of the URLs that need it no more."""
    attempts: int
    due_at: datetime | None = Field(index=True)
    """When to try next. None once every receiver has it."""
    node: str | None = Field(index=True)
    """The node that is sending it now."""
    expires_at: datetime


# The tables, for queries

tool_names = Row.metadata.tables["tool_names"]
tools = Row.metadata.tables["tools"]
calls = Row.metadata.tables["calls"]
bodies = Row.metadata.tables["bodies"]
copies = Row.metadata.tables["copies"]
originals = Row.metadata.tables["originals"]
duplicates = Row.metadata.tables["duplicates"]
decisions = Row.metadata.tables["decisions"]
seen_values = Row.metadata.tables["sightings"]
rounds = Row.metadata.tables["rounds"]
cancels = Row.metadata.tables["cancels"]
hits = Row.metadata.tables["hits"]
runs = Row.metadata.tables["runs"]
run_calls = Row.metadata.tables["run_calls"]
labels = Row.metadata.tables["labels"]
turns = Row.metadata.tables["turns"]
steps = Row.metadata.tables["steps"]
memories = Row.metadata.tables["memories"]
replies = Row.metadata.tables["replies"]
tallies = Row.metadata.tables["tallies"]
tally_marks = Row.metadata.tables["tally_marks"]
ledger = Row.metadata.tables["ledger"]
checkpoints = Row.metadata.tables["checkpoints"]
keyring = Row.metadata.tables["keyring"]
leases = Row.metadata.tables["leases"]
changes = Row.metadata.tables["changes"]
clients = Row.metadata.tables["clients"]
tokens = Row.metadata.tables["tokens"]
operators = Row.metadata.tables["operators"]
links = Row.metadata.tables["links"]
sessions = Row.metadata.tables["sessions"]
grants = Row.metadata.tables["grants"]
refresh_tokens = Row.metadata.tables["refresh_tokens"]
throttles = Row.metadata.tables["throttles"]
accounts = Row.metadata.tables["accounts"]
oauth_values = Row.metadata.tables["oauth_values"]
notices = Row.metadata.tables["notices"]
applied_policies = Row.metadata.tables["applied_policies"]
