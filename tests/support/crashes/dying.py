"""A gateway that dies at one exact moment."""

import signal
import sys

# The real command, which stalls and is killed just before it writes one answer. Left to chance, one kill in 100 does.
_DIES_ANSWERING = f"""#!{sys.executable}
import os, time
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle as Cycle
from counterfoil_admin.cli.main import main

async def send(self, message, send=Cycle.send):
    if b"last words" in message.get("body", b""):
        time.sleep(0.5)
        os.kill(os.getpid(), 9)
    await send(self, message)

Cycle.send = send
main()
"""


def restart_to_die_answering(gateway):
    """It dies at the first answer that holds "last words". Its next start is an ordinary one."""
    program, gateway.program = gateway.program, gateway.folder / "dies-answering"
    gateway.program.write_text(_DIES_ANSWERING)
    gateway.program.chmod(0o700)
    try:
        gateway.restart(signal.SIGKILL)
    finally:
        gateway.program = program
