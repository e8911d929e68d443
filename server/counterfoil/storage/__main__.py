"""Creates or migrates the database of the home that is named."""

import sys
from pathlib import Path

from counterfoil.home import Home
from counterfoil.storage.database import Database

Database(Home(Path(sys.argv[1]))).close()
