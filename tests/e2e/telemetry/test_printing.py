"""What a Python source prints."""

import pytest

PRINTING = """
import logging, subprocess, sys, counterfoil

sys.stdout.reconfigure(encoding="utf-8")
logging.getLogger().addHandler(logging.StreamHandler())

@counterfoil.tool
def sign_in(password: str):
    print("to stdout", password)
    print("to stderr", password, file=sys.stderr)
    sys.stdout.buffer.write(f"as bytes {password}".encode())
    logging.warning("to its own handler %s", password)
    subprocess.run(["true"], stdout=sys.stdout, check=True)
"""


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_it_goes_to_the_log_with_secrets_masked(serve, log_format):
    config = '[sources.own]\npython = "printing.py"'
    gateway = serve(config, "--log-format", log_format, files={"printing.py": PRINTING})
    assert not gateway.call("sign_in", {"password": "open-sesame-4711"})["isError"]
    assert gateway.stop() == 0
    for start in ("to stdout", "to stderr", "as bytes", "to its own handler"):
        assert f"{start} ***" in gateway.log
    assert "open-sesame" not in gateway.log
    assert (gateway.folder / "stdout").read_text() == gateway.banner
