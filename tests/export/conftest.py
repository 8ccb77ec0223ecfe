"""Exports here run the runtime's steps in this process, and the real llama.cpp in its own."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.runtime.conftest import one_thread, place, tiny_model  # noqa: F401
from tests.runtime.jobs import Listener
from tests.support.llama import real_llama
from trainready.core.errors import runtime_failure
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.export import runtime
from trainready.export.export import export
from trainready.export.request import make_request
from trainready.export.source import find_source
from trainready.llamacpp import provide, server
from trainready_runtime.core.errors import as_failure
from trainready_runtime.export.steps import Exporter


@contextmanager
def in_this_process(home, reporter):
    def on_event(event):
        if event["event"] == "notice":
            reporter.warn(event["message"])

    exporter = Exporter(Listener(on_event))

    def call(step, show):
        try:
            value = getattr(exporter, step["step"])(**json.loads(json.dumps(step["arguments"])))
        except Exception as error:
            failure = as_failure(error)
            raise runtime_failure(failure.cause, failure.blame, failure.hint) from error
        return json.loads(json.dumps(value, allow_nan=False))

    yield runtime.Runtime(Path(sys.executable), dict(os.environ), call)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "started", in_this_process)
    monkeypatch.setattr(provide, "require_llama", lambda *_: real_llama())
    monkeypatch.setattr(provide, "local_llama", lambda *_: real_llama())
    # Threads spin on a model this small.
    monkeypatch.setattr(
        "trainready.export.parity.running",
        lambda llama, argv: server.running(llama, [*argv, "-t", "1"]),
    )
    monkeypatch.chdir(tmp_path)
    return Home(tmp_path / "home")


@pytest.fixture
def exported(home):
    def run(source, *arguments, base=None, **options):
        return export(make_request(find_source(str(source), base), *arguments, **options), home, Reporter())

    return run
