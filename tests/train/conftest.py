import shlex
import sys
from pathlib import Path

import pytest

from tests.train.parts import EVIDENCE, record_for
from trainready.core import documents
from trainready.core.home import Home
from trainready.env.store.generation import numbered
from trainready.env.store.state import State
from trainready.resolve.request import Request


@pytest.fixture
def trainer(user):
    """A user with a data file, and an environment whose runtime is the stand-in. Its torchrun is real."""
    return install_stand_in(user)


def install_stand_in(user):
    home = Home(user.home)
    generation = numbered(home, 1)
    generation.python.parent.mkdir(parents=True)
    python, stand_in = shlex.quote(sys.executable), shlex.quote(str(Path(__file__).with_name("stand_in.py")))
    generation.python.write_text(
        f'#!/bin/sh\ncase " $* " in *"torch"*" --nproc-per-node"*) exec {python} "$@";; esac\n'
        f'case " $* " in *" trainready_runtime "*) exec {python} -I -S {stand_in} "$@";; esac\n'
        f'exec {python} "$@"\n'
    )
    generation.python.chmod(0o755)
    documents.write(
        generation.record_file,
        record_for("cpu", request=Request(backend="cpu"), disabled={"bf16": "an old CPU"}),
    )
    documents.write(generation.evidence_file, EVIDENCE)
    documents.write(home.state, State(1))
    (user.folder / "data.jsonl").write_text("{}\n")
    return user
