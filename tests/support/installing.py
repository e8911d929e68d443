"""Installs into an environment of a test's own."""

import subprocess
import sys

from tests.support.gateway import ROOT

COMPILING = {"PYTHONDONTWRITEBYTECODE": ""}
"""For a program from such an environment. Compiling only what is imported halves the time of an install."""


def install(environment, *requirements):
    """Returns the folder of its programs."""
    if not environment.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", environment / "bin/python"]
    subprocess.run([*pip, "uninstall", "--yes", "counterfoil"], check=True)
    subprocess.run([*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", *requirements], check=True)
    return environment / "bin"
