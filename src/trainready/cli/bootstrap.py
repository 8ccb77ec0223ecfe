"""Run by the install scripts, in the copy of the manager that they have just made."""

import sys
from pathlib import Path

from trainready.cli import guarded
from trainready.core.home import Home
from trainready.selfinstall.self_update import adopt

if __name__ == "__main__":
    sys.exit(guarded(lambda: print(adopt(Home.locate(), Path(sys.prefix)))))
