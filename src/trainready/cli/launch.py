"""What trainready.exe runs. It can set no variable, so the home is worked out here."""

import os
import sys
from pathlib import Path

from trainready import cli


def main() -> int:
    if not os.environ.get("TRAINREADY_HOME"):
        os.environ["TRAINREADY_HOME"] = str(Path(sys.prefix).parents[1])  # <home>/managers/<this copy>
    return cli.main()
