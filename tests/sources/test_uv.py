"""How the real uv's failures are reported."""

import sys
from http.server import BaseHTTPRequestHandler

import pytest

from ci.loopback import serve
from trainready.core.errors import BadInput, TrainreadyError
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.packages.sources.settings import read_settings
from trainready.packages.sources.uv import Uv


@pytest.mark.parametrize("line", ["{}/gone-1-py3-none-any.whl", "{}/gone-1.tar.gz", "gone @ {}/gone.zip"])
@pytest.mark.parametrize("status", [404, 403])
def test_a_url_that_the_server_lacks_is_not_found(line, status, tmp_path):
    uv = Uv(Home(tmp_path), read_settings(), Reporter())
    with serve(tmp_path, missing_status=status) as server, pytest.raises(BadInput) as caught:
        wanted = line.format(server.url)
        uv.run("pip", "install", "--python", sys.executable, "--dry-run", "--no-index", wanted)
    assert caught.value.message.startswith(f"{wanted.removeprefix('gone @ ')} was not found")
    assert f"the server answers {status}" in caught.value.message


@pytest.mark.parametrize(
    ("status", "phrase", "advice"),
    [(404, "File not found", "check the URL"), (404, "", "check the URL"), (401, "Log in", "give the login")],
)
def test_a_status_counts_whatever_words_the_server_adds(status, phrase, advice, tmp_path, monkeypatch):
    monkeypatch.setitem(BaseHTTPRequestHandler.responses, status, (phrase, ""))
    uv = Uv(Home(tmp_path), read_settings(), Reporter())
    with serve(tmp_path, missing_status=status) as server, pytest.raises(TrainreadyError) as caught:
        wanted = f"{server.url}/gone-1-py3-none-any.whl"
        uv.run("pip", "install", "--python", sys.executable, "--dry-run", "--no-index", wanted)
    assert advice in caught.value.hint
