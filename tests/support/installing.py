"""Installs into an environment of a test's own."""

import subprocess
import sys

from tests.support.gateway import ROOT


def install(environment, *requirements, pinned=True):
    """Returns the folder of its programs. Compiling only what is imported halves the time that it takes."""
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", environment / "bin/python"]
    if environment.exists():
        subprocess.run([*pip, "uninstall", "--yes", "counterfoil"], check=True)
    else:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    pins = ["--constraint", ROOT / "constraints.txt"] if pinned else []
    subprocess.run([*pip, "install", "--no-compile", *pins, *requirements], check=True)
    return environment / "bin"
