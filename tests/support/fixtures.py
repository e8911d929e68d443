"""The homes that releases have left in tests/fixtures."""

import json
import shutil
import sys
from datetime import datetime, timedelta

from counterfoil.util import clock

from tests.support.gateway import ROOT, Gateway, bare

FIXTURES = ROOT / "tests/fixtures"
RELEASES = sorted(path.parent.name for path in FIXTURES.glob("*/recorded.json"))
_SHIFTED = """#!{python}
from datetime import timedelta
from counterfoil.util import clock
now = clock.now
clock.now = lambda: now() + timedelta(seconds={seconds})
from counterfoil_admin.cli.main import main
main()
"""


def surroundings(model):
    """The part of a fixture's config that depends on the machine."""
    return f'\n{bare("bare", "--tasks")}[model]\nbase_url = "{model.url}"\n'


def unpack(release, folder, model, later=timedelta(seconds=1)):
    """A gateway, not yet started, on a copy of the home, and what was recorded. Its clock is so much `later`."""
    recorded = json.loads((FIXTURES / release / "recorded.json").read_text())
    shutil.copytree(FIXTURES / release / "home", folder / "home")
    shift = datetime.fromisoformat(recorded["made_at"]) + later - clock.now()
    (program := folder / "counterfoil").write_text(
        _SHIFTED.format(python=sys.executable, seconds=shift.total_seconds())
    )
    program.chmod(0o700)
    config = (FIXTURES / release / "config.toml").read_text() + surroundings(model)
    files = {"bare.tools.json": json.dumps(recorded["tools"]), "checkpoint": recorded["held"]["checkpoint"]}
    return Gateway(folder, config, files=files, program=program), recorded
