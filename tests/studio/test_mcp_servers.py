"""Real MCP servers, as a child process and by URL, that crash."""

import json
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from trainready.core.reporter import Reporter
from trainready.studio.tools import Tools

pytestmark = [pytest.mark.slow, pytest.mark.linux]

SCRIPT = str(Path(__file__).with_name("fragile_server.py"))
KEY = "Bearer mine"


class Warnings(Reporter):
    def __init__(self):
        super().__init__()
        self.texts = []

    def warn(self, text):
        self.texts.append(text)


@pytest.fixture
def tools(tmp_path):
    with closing(Tools(tmp_path / "mcp.json", tmp_path / "mcp.log")) as tools:
        yield tools


def offered(tools, **servers):
    """Returns the tools and the warnings."""
    tools.file.write_text(json.dumps({"mcpServers": servers}))
    return tools.offered([], servers=True, reporter=(warnings := Warnings())), warnings.texts


def call(tools, tool, **arguments):
    return tools.call(tool, arguments, lambda: False)


@contextmanager
def serving_http(port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        child = subprocess.Popen([sys.executable, SCRIPT, str(fd), KEY], pass_fds=[fd])
    with child:
        try:
            yield port, str(child.pid)
        finally:
            child.kill()


def test_a_call_that_crashes_its_server_is_not_repeated_and_the_next_one_works(tools, tmp_path):
    found, _ = offered(tools, fragile={"command": sys.executable, "args": [SCRIPT]})
    before = call(tools, found["process_id"])
    assert call(tools, found["process_id"]) == before

    crash = call(tools, found["crash"], trace=str(trace := tmp_path / "trace"))
    assert (crash.succeeded, "the call may have run" in crash.text) == (False, True)
    after = call(tools, found["process_id"])
    assert (before.succeeded, after.succeeded, after.text != before.text) == (True, True, True)
    assert trace.read_text() == "ran\n"


def test_a_missing_program_is_named(tools):
    _, (warning,) = offered(tools, files={"command": "no-such-program"})
    assert warning.endswith("`no-such-program` was not found; install it, or give its full path")


def test_a_server_by_url_gets_its_headers_and_is_found_again_after_a_restart(tools, tmp_path):
    with serving_http() as (port, pid):
        entry = {"url": f"http://127.0.0.1:{port}/mcp", "headers": {"Authorization": KEY}}
        found, (warning,) = offered(tools, remote=entry, stranger={"url": entry["url"]})
        assert list(found) == ["process_id", "crash"]
        assert warning.startswith("the tools of `stranger` may be missing")
        assert "check its `url` and `headers`" in warning
        assert call(tools, found["process_id"]) == (True, pid, ())
        assert not call(tools, found["crash"], trace=str(tmp_path / "trace")).succeeded

    assert "could not be started again" in call(tools, found["process_id"]).text
    with serving_http(port) as (_, pid):
        found, warnings = offered(tools, remote=entry)
        assert (call(tools, found["process_id"]), warnings) == ((True, pid, ()), [])
