"""Measures start-up time, idle memory and `--help`. Run it with the Python that Counterfoil is installed in."""

import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from counterfoil.cluster.node_files import running_servers
from counterfoil.home import Home

PROGRAM = Path(sys.executable).with_name("counterfoil")
ROUNDS = 7


def is_ready(home: Path) -> bool:
    with suppress(OSError):
        for url in running_servers(Home(home)):
            return urllib.request.urlopen(f"{url}/readyz", timeout=10).status == 200
    return False


def start(home: Path) -> tuple[float, float]:
    """Seconds until /readyz answers 200, and resident MB two seconds later."""
    began = time.monotonic()
    command = [PROGRAM, "serve", "--port", "0", "--home", home]
    with subprocess.Popen(command, cwd=home.parent, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not is_ready(home):
                if time.monotonic() - began > 30:
                    raise SystemExit("The server did not become ready.")
                time.sleep(0.02)
            seconds = time.monotonic() - began
            time.sleep(2)
            return seconds, int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.pid)])) * 1024 / 1e6
        finally:
            server.terminate()


def timed(*command: str | Path) -> float:
    began = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began


def main() -> None:
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            home = Path(folder, "home")
            sdk = timed(sys.executable, "-c", "import mcp")
            rounds.append((*start(home), *start(home), timed(PROGRAM, "--help"), sdk))
    labels = (
        "first start, s",
        "its idle memory, MB",
        "later start, s",
        "its idle memory, MB",
        "--help, s",
        "import mcp, s",
    )
    for label, values in zip(labels, zip(*rounds, strict=True), strict=True):
        print(f"{label:22} median {statistics.median(values):7.2f}   worst {max(values):7.2f}")


if __name__ == "__main__":
    main()
