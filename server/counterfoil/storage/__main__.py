"""`python -m counterfoil.storage HOME` creates or migrates a home's database. `serve` runs it in a child process."""

import gc
import sys
from pathlib import Path


def main(home: str) -> None:
    gc.disable()  # A first start waits for this process, and collecting its garbage would take a third of its time.
    from counterfoil.home import Home
    from counterfoil.storage.database import Database

    Database(Home.locate(Path(home))).close()
    gc.freeze()  # Or Python would still collect it at exit.


main(sys.argv[1])
