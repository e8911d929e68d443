"""`python -m counterfoil.storage HOME` creates or migrates a home's database. `serve` runs it in a child process."""

import sys
from pathlib import Path

from counterfoil.home import Home
from counterfoil.storage.database import Database

Database(Home.locate(Path(sys.argv[1]))).close()
