"""/readyz and counterfoil_database_up say whether an action could be recorded, and recover by themselves."""

import resource
import uuid
from contextlib import closing

import pytest

from tests.support.gateway import bare, code_of, eventually
from tests.support.monitoring import Scrape
from tests.support.postgres import Postgres


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared(bare())


@pytest.fixture(scope="module")
def on_postgresql(serve_shared, postgres):
    return serve_shared(bare(), database_url=postgres.new_database())


def readiness(gateway):
    response = gateway.http.get(f"{gateway.url}/readyz")
    return response.status_code, response.json()["status"]


def act(gateway):
    return gateway.call("act", {"n": uuid.uuid4().hex})


def check_goes_down(gateway):
    eventually(lambda: readiness(gateway) == (503, "storage_unavailable"))
    assert Scrape(gateway)("counterfoil_database_up") == 0
    assert gateway.http.get(f"{gateway.url}/healthz").status_code == 200


def check_comes_back(gateway):
    eventually(lambda: readiness(gateway) == (200, "ready"))
    assert Scrape(gateway)("counterfoil_database_up") == 1
    assert not act(gateway)["isError"]
    assert not gateway.sql("SELECT id FROM rounds"), "a probe leaves nothing behind"


@pytest.mark.sqlite
def test_a_full_disk_shows_with_no_call_made(gateway):
    before = resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        check_goes_down(gateway)
    finally:
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, before)
    check_comes_back(gateway)


@pytest.mark.sqlite
def test_a_file_that_has_been_moved_takes_no_action(gateway):
    moved = (gateway.home / "counterfoil.db").rename(gateway.folder / "elsewhere.db")
    try:
        check_goes_down(gateway)
        assert code_of(act(gateway)) == "storage_unavailable"
    finally:
        moved.rename(gateway.home / "counterfoil.db")
    check_comes_back(gateway)


def test_a_locked_database(gateway):
    with gateway.database_locked():
        gateway.call("look")  # on PostgreSQL only its table is locked
        eventually(lambda: readiness(gateway) == (503, "storage_unavailable"))
    check_comes_back(gateway)


def test_postgresql_is_down(on_postgresql, postgres):
    postgres.stop()
    try:
        check_goes_down(on_postgresql)
    finally:
        postgres.start()
    check_comes_back(on_postgresql)


def test_postgresql_is_read_only(on_postgresql, postgres):
    name = on_postgresql.database_url.rpartition("/")[2]
    postgres.sql("postgres", f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    try:
        postgres.sql("postgres", f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'")
        check_goes_down(on_postgresql)
        assert not on_postgresql.call("look")["isError"]
        assert "\ncounterfoil_calls_unsettled" in Scrape(on_postgresql).text
    finally:
        postgres.sql("postgres", f"ALTER DATABASE {name} RESET default_transaction_read_only")
    check_comes_back(on_postgresql)


def test_a_url_with_several_hosts_finds_the_primary_and_follows_a_failover(serve, postgres):
    url = postgres.new_database()
    with closing(Postgres(standby_of=postgres)) as standby:
        standby_first = url.replace("@", f"@127.0.0.1:{standby.port},")
        gateway = serve(bare(), database_url=standby_first)
        assert not act(gateway)["isError"]
        postgres.stop()
        try:
            check_goes_down(gateway)
            standby.promote()
            check_comes_back(gateway)
            gateway.stop()
        finally:
            postgres.start()
