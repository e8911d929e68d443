"""The official suite, through the gateway, in front of the SDK's own fixture. It needs Node 22, which npm fetches."""

import re
import socket
import subprocess
import sys
import tarfile
from importlib.metadata import version

import pytest

from tests.support.gateway import eventually, free_port


@pytest.fixture(scope="module")
def suite(tmp_path_factory, serve_shared):
    folder, port, sdk = tmp_path_factory.mktemp("conformance"), free_port(), version("mcp")
    packages = ["node@22", "@modelcontextprotocol/conformance@0.2.0-alpha.12"]
    subprocess.run(["npm", "install", "--silent", "--prefix", folder, *packages], check=True)
    download = ["download", "-q", "--no-deps", "--no-binary", "mcp", f"mcp=={sdk}"]
    subprocess.run([sys.executable, "-m", "pip", *download], cwd=folder, check=True)
    with tarfile.open(folder / f"mcp-{sdk}.tar.gz") as archive:
        archive.extractall(folder, filter="data")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, "-m", "mcp_everything_server", "--port", str(port), "--log-level", "ERROR"]
    with subprocess.Popen(command, cwd=folder / f"mcp-{sdk}/examples/servers/everything-server") as fixture:
        try:
            eventually(is_listening)
            yield folder, serve_shared(f'[sources.everything]\nurl = "http://127.0.0.1:{port}/mcp"', "--no-auth")
        finally:
            fixture.kill()


@pytest.mark.parametrize(("revision", "scored"), [("2025-11-25", 30), ("2026-07-28", 37)])
def test_every_scored_scenario_passes(suite, revision, scored):
    folder, gateway = suite
    programs = folder / "node_modules/.bin"
    command = [
        programs / "node",
        programs / "conformance",
        "server",
        "--url",
        f"{gateway.url}/mcp",
        "--requirements",
        revision,
    ]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    summary, _, unscored = done.stdout.rpartition("Total:")
    passed = [name for name in re.findall(r"^✓ ([\w-]+):", summary, re.MULTILINE) if f" {name} (" not in unscored]
    assert (done.returncode, len(passed)) == (0, scored), done.stdout[-4000:]
