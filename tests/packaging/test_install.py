"""The product does its main job when installed outside the checkout."""

import subprocess
import sys
import zipfile

import pytest

from tests.support.gateway import ROOT, Gateway, bare, receipt_of
from tests.support.installing import install


def sh(*words, cwd):
    return subprocess.run(list(map(str, words)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def wheel(folder):
    sh(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)  # by way of the sdist
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return tmp_path_factory.mktemp("installed") / "env"


def test_the_wheel_holds_the_claim_readers_weights(tmp_path):
    with zipfile.ZipFile(wheel(tmp_path)) as archive:
        weights = archive.read("counterfoil/verdicts/claims/weights.bin")
    assert weights == (ROOT / "server/counterfoil/verdicts/claims/weights.bin").read_bytes()
    assert 0 < len(weights) < 5_000_000


@pytest.mark.parametrize("distribution", [wheel, git_url])
def test_an_installed_copy_serves_signs_and_traces(distribution, environment, tmp_path):
    programs = install(environment, distribution(tmp_path))
    gateway = Gateway(tmp_path, None, program=programs / "counterfoil")
    try:
        gateway.start()
        where = "from counterfoil.storage.migrate import MIGRATIONS; print(MIGRATIONS)"
        assert sh(programs / "python", "-c", where, cwd=tmp_path).startswith(str(environment.resolve()))
        assert gateway.cli("tools", "rename-param", "delete_task", "task_id", "record").returncode == 0
        gateway.call("list_tasks")
        receipt = receipt_of(gateway.call("delete_task", {"record": "T-1"}))
        keys = f"{gateway.url}/.well-known/receipt-keys.json"
        assert gateway.cli("verify", receipt, "--jwks", keys, "--arguments", '{"record": "T-1"}').returncode == 0

        assert gateway.cli("demo").returncode == 0

        gateway.config.write_text(bare())
        gateway.restart().call("act", {"n": 1})
        assert [call["arguments"] for call in gateway.received()] == [{"n": 1}]
        assert [trace["tool"] for trace in gateway.get("/traces")["items"]] == [
            "act",
            "get_task",
            "delete_task",
            "list_tasks",
        ]
    finally:
        gateway.close()
