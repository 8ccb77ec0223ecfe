"""A home with only what serving needs: an active environment's number, and a real, verified llama.cpp."""

import json
import os
import signal
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

from tests.serve.tiny import write_model
from tests.support.cli import User
from tests.support.llama import real_llama
from trainready.cli import main
from trainready.core import documents
from trainready.core.home import Home
from trainready.env.store.state import State
from trainready.llamacpp import store


def serving_user(folder):
    """Its Hub is nowhere until a test gives it one."""
    user = User.new(folder, HF_HUB_OFFLINE="1", HF_HOME=str(folder / "hf"), HF_TOKEN="", HOME=str(folder))
    home = Home(user.home)
    home.root.mkdir()
    documents.write(home.state, State(active=1))
    verified = store.VerifiedBuild(build=real_llama(), created="", tag=None, torch="", files={})
    store.write(home, store.Stored(verified=verified))
    return user


@contextmanager
def served(user, *arguments, **variables):
    """`trainready serve` in a process of its own, with what it has printed."""
    with user.start("serve", "--port", 0, "--json", *arguments, **variables) as child:
        try:
            text = ""
            while not text.endswith("\n}\n"):
                text += (line := child.stdout.readline())
                assert line, child.stderr.read()
            yield SimpleNamespace(user=user, child=child, **json.loads(text))
        finally:
            child.kill()


def servers_of(user):
    """The processes that have a file of this user's as their model."""
    each = psutil.process_iter(["cmdline"])
    ours = [process for process in each if "--alias" in (process.info["cmdline"] or ())]
    return [process for process in ours if f"{user.folder}{os.sep}" in " ".join(process.info["cmdline"])]


def assert_no_server_is_left(user):
    deadline = time.monotonic() + 20
    while servers_of(user) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert servers_of(user) == []


@pytest.fixture
def user(tmp_path):
    write_model(tmp_path / "tiny.gguf")
    return serving_user(tmp_path)


@pytest.fixture(scope="module")
def hello(tmp_path_factory):
    """The user's own variables for llama-server must have no say."""
    user = serving_user(tmp_path_factory.mktemp("hello"))
    write_model(user.folder / "my model.gguf")
    with served(user, "my model.gguf", LLAMA_API_KEY="theirs", LLAMA_ARG_API_PREFIX="/x") as server:
        yield server


@pytest.fixture
def command(user, monkeypatch, capfd):
    """Runs a command in this process, which is several times quicker."""
    for name in os.environ.keys() - user.env.keys():
        monkeypatch.delenv(name)
    for name, value in user.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(user.folder)
    monkeypatch.setattr(sys, "stdin", None)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def run(*words, status=0):
        try:
            ended = main(list(map(str, words)))
        except SystemExit as refusal:
            ended = refusal.code
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        said = capfd.readouterr()
        assert ended == status, said
        return said

    return run
