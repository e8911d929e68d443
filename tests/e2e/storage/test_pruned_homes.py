"""Pruning a long ledger beside live calls, and moving the pruned home to PostgreSQL."""

from dataclasses import replace

import pytest

from counterfoil.home import Home
from counterfoil.ledger import audit
from counterfoil.move import move

from tests.support.gateway import bare, calling, id_of
from tests.support.pruning import audited, prune_home


@pytest.mark.sqlite
def test_a_ledger_of_several_pages_is_pruned_moved_and_pruned_again(serve, postgres):
    gateway = serve(bare())
    unknown = id_of(gateway.call("act", {"rpc_error": 1}))
    for number in range(audit.PAGE_SIZE + 20):
        gateway.call("act", {"n": number})
    checkpoint = gateway.cli("audit", "checkpoint").stdout
    home = Home(gateway.home)
    with calling(lambda: gateway.call("look")) as codes:
        prune_home(home, 10, lookups=None, at_once=200)
    gateway.stop()
    assert set(codes) == {None}
    assert gateway.sql("SELECT id FROM calls WHERE action") == [(unknown,)]

    moving = replace(home, database_url=postgres.new_database())
    assert move(moving, lambda _: None, verify=True).ledger.sealed > audit.PAGE_SIZE
    prune_home(moving, 40)
    assert audited(moving, checkpoint).waiting == 0
