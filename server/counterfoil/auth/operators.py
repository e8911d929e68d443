"""What an operator holds, and who could be acting in their name."""

import sqlalchemy as sa

from counterfoil.auth.principal import OWNER, Principal
from counterfoil.storage import paging
from counterfoil.storage.tables import operators


def find_operator(connection: sa.Connection, name: str) -> Principal | None:
    """None if there is no such operator, or they are revoked. The home's owner counts as one."""
    if name == OWNER.client:
        return OWNER
    query = operators.select().where(operators.c.id == name, operators.c.revoked_at.is_(None))
    if not (row := paging.row(connection, query)):
        return None
    tools = None if row["tools"] is None else tuple(row["tools"])
    return Principal(name, frozenset(row["scope"].split()), tools, creators=tuple(row["creators"]), operator=name)


def clients_behind(connection: sa.Connection, principal: Principal) -> list[str]:
    """The clients among its operator's creators. Each can get a sign-in link, and so be that operator."""
    if principal.operator is None:
        return []
    among_creators = sa.select(operators.c.id).where(operators.c.id.in_(principal.creators))
    people = {OWNER.client, *connection.scalars(among_creators)}
    return [name for name in principal.creators if name not in people]
