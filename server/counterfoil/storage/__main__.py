"""Creates or migrates the database of the home that is named."""

import sys
from pathlib import Path

from counterfoil.home import Home
from counterfoil.storage.database import Database

Database(Home.locate(Path(sys.argv[1]))).close()
