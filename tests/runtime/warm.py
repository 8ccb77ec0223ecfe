"""Imports the libraries as the runtime does, once, and then runs it in a fork for each line of input.

A line holds the faults to plant, and a folder with the files `stdin`, `stdout` and `stderr`.
"""

import json
import os
import sys

from tests.runtime.faults import run_with
from trainready_runtime.core import imports

STREAMS = {"stdin": os.O_RDONLY, "stdout": os.O_WRONLY, "stderr": os.O_WRONLY}

if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    imports.import_for_training("cpu", (), unified=False)
    imports.import_torch = lambda: None  # it would hide the bitsandbytes that is loaded by now
    for faults, folder in map(json.loads, sys.stdin):
        if not (child := os.fork()):
            for descriptor, (name, mode) in enumerate(STREAMS.items()):
                os.dup2(os.open(f"{folder}/{name}", mode), descriptor)
            run_with(faults)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
