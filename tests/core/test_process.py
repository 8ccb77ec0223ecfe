"""Child processes: how their end is explained, and that none is left behind."""

import sys
import tempfile
import time

import psutil
import pytest

from trainready.core import process
from trainready.core.process import Exit

SLEEPER = [sys.executable, "-S", "-c", "import os, time; print(os.getpid(), flush=True); time.sleep(60)"]


@pytest.mark.linux
@pytest.mark.parametrize(
    ("status", "explanation"),
    [
        (None, "hung: last"),
        (2, "ended with status 2: last"),
        (-11, "crashed (SIGSEGV)"),
        (0xC0000005, "crashed (exception 0xc0000005)"),
        (-15, "was killed (SIGTERM)"),
        (-9, "was killed (SIGKILL), probably because memory ran out"),
    ],
)
def test_each_kind_of_exit_is_explained(status, explanation):
    assert Exit(status, "first\nlast\n").explain() == explanation


def test_run_captures_both_streams_and_reports_a_timeout():
    done = process.run([sys.executable, "-S", "-c", "import sys; print('out'); sys.exit('err')"])
    assert done == Exit(1, "err\n", "out\n")
    assert process.run(SLEEPER, timeout=0.05).timed_out


@pytest.mark.parametrize("tree", [False, True])
def test_an_interrupted_stream_kills_its_child(tree):
    children = []

    def interrupt(line):
        children.append(psutil.Process(int(line)))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        process.stream(SLEEPER, interrupt, tree=tree)
    assert psutil.wait_procs(children, timeout=10) == (children, [])


def test_a_watched_program_ends_with_its_block():
    with tempfile.TemporaryFile("a+b") as log, process.watched(SLEEPER, log) as program:
        while not process.tail(log).endswith("\n"):
            time.sleep(0.01)
        child = psutil.Process(int(process.tail(log)))
        assert not program.has_ended()
    assert psutil.wait_procs([child], timeout=10) == ([child], [])
