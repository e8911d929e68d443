"""The homes that releases have left in tests/fixtures."""

import json
import shutil
import sys
from contextlib import closing, suppress
from datetime import datetime, timedelta
from typing import get_args

from counterfoil.notices.receivers import Event
from counterfoil.util import clock

from tests.support.gateway import ROOT, Gateway, bare, eventually
from tests.support.rest import RestApi, document

FIXTURES = ROOT / "tests/fixtures"
RELEASES = sorted(path.parent.name for path in FIXTURES.glob("*/recorded.json"))
_SHIFTED = """#!{python}
import time
from datetime import timedelta
from counterfoil.util import clock
real_time = time.time
time.time = lambda: real_time() + {seconds}  # Libraries go by this one, as Authlib does for a token's expiry.
now = clock.now
clock.now = lambda: now() + timedelta(seconds={seconds})
from counterfoil_admin.cli.main import main
main()
"""
API_PORT = 18751
"""An account is tied to its source's address, so this never changes. The system hands out only higher ports."""
API_DOCUMENT = document({"/notes": {"post": {"operationId": "add_note", "responses": {"200": {"description": "Ok"}}}}})


def surroundings(model, receiver=None):
    """The part of a fixture's config that depends on the machine."""
    notify = receiver.config(*get_args(Event)) if receiver else ""
    return f'\n{bare("bare", "--tasks")}[model]\nbase_url = "{model.url}"\n{notify}'


def notes_api():
    """The REST API at which a fixture's people have accounts. Hold it briefly: other tests wait for its port."""

    def listen():
        with suppress(OSError):
            return RestApi(API_PORT)

    return closing(eventually(listen, 60))


def shifted_program(folder, shift):
    """The `counterfoil` command, with its clock moved."""
    program = folder / "counterfoil"
    program.write_text(_SHIFTED.format(python=sys.executable, seconds=shift.total_seconds()))
    program.chmod(0o700)
    return program


def unpack(release, folder, model, later=timedelta(seconds=1), receiver=None):
    """A gateway, not yet started, on a copy of the home, and what was recorded. Its clock is so much `later`."""
    recorded = json.loads((FIXTURES / release / "recorded.json").read_text())
    shutil.copytree(FIXTURES / release / "home", folder / "home")
    program = shifted_program(folder, datetime.fromisoformat(recorded["made_at"]) + later - clock.now())
    config = (FIXTURES / release / "config.toml").read_text() + surroundings(model, receiver)
    files = {"bare.tools.json": json.dumps(recorded["tools"]), "checkpoint": recorded["held"]["checkpoint"]}
    return Gateway(folder, config, files=files | recorded.get("files", {}), program=program), recorded
