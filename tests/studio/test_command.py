"""The command's flags and its first use. The Hub and cloudflared are stand-ins."""

import importlib
import json
import os
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import psutil
import pytest

from tests.serve.local_hub import pointed_at
from tests.studio.running import started, until
from trainready.core.errors import TrainreadyError
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.packages.sources.settings import read_settings
from trainready.studio import catalog, packages

pytestmark = [pytest.mark.slow, pytest.mark.linux]


def with_cloudflared(user, script):
    (program := user.folder / "cloudflared").write_text(f'#!/bin/sh\necho $$ "$@" > asked\n{script}\n')
    program.chmod(0o755)
    user.env["PATH"] = f"{user.folder}{os.pathsep}{user.env['PATH']}"


def test_the_ssh_line_and_a_tunnel_that_still_needs_the_token(user):
    name = "some-words.trycloudflare.com"
    with_cloudflared(user, f'echo "INF |  https://{name}  |" >&2; exec sleep 600')
    with started(user, "--tunnel", SSH_CONNECTION="192.0.2.1 50000 192.0.2.7 2222", LOGNAME="me") as studio:
        _, ssh, tunnel = (studio.child.stdout.readline().strip() for _ in range(3))
        port = studio.url.rpartition(":")[2]
        assert ssh.endswith(f"ssh -N -L {port}:127.0.0.1:{port} -p 2222 me@192.0.2.7")
        assert tunnel.endswith(f"https://{name}/?token={studio.token}")
        through = {"Host": name, "Origin": f"https://{name}"}
        assert studio.stranger.get("/api/about", headers=through).status_code == 401
        assert studio.send("GET", "about", through).status_code == 200
        assert studio.send("GET", "about", {"Host": f"other-{name}"}).status_code == 403
        assert f"port {port} is in use" in user.run("studio", "--port", port, status=1).stderr
    process, *words = (user.folder / "asked").read_text().split()
    assert words == ["tunnel", "--no-autoupdate", "--url", studio.url]
    until(lambda: not psutil.pid_exists(int(process)))


def test_what_cannot_start_says_why(user):
    assert "is not a folder" in user.run("studio", "nowhere", status=2).stderr
    assert "needs cloudflared" in user.run("studio", "--tunnel", status=1, PATH=str(user.folder)).stderr
    with_cloudflared(user, 'echo "no route to https://api.trycloudflare.com " >&2; exit 1')
    said = user.run("studio", "--tunnel", "--port", 0, status=1).stderr
    assert "cloudflared gave no address" in said
    assert "no route" in said


def test_a_search_of_the_hub(monkeypatch, tmp_path):
    hits = [
        {
            "id": "a/b",
            "downloads": 5,
            "gated": "manual",
            "safetensors": {"total": 7, "parameters": {"BF16": 7}},
        },
        {"id": "c/d"},
    ]
    # Last first: the text models, the image-text models, and the next search.
    answers, asked = ["<html>Log in to this network</html>", json.dumps(hits[:1]), json.dumps(hits[1:])], []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((httpx.URL(self.path), self.headers["Authorization"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answers.pop().encode())

    with HTTPServer(("127.0.0.1", 0), Hub) as hub, pointed_at(hub.server_port, tmp_path, monkeypatch):
        threading.Thread(target=lambda: [hub.handle_request() for _ in range(3)], daemon=True).start()
        monkeypatch.setenv("HF_TOKEN", "hf_mine")
        found = [(hit["name"], hit["parameters"], hit["gated"]) for hit in catalog.search_hub("x&limit=9")]
        with pytest.raises(TrainreadyError) as failure:
            catalog.search_hub("x")
    assert found == [("a/b", 7, True), ("c/d", None, False)]
    url, authorization = asked[0]
    assert (url.path, url.params["search"], authorization) == ("/api/models", "x&limit=9", "Bearer hf_mine")
    assert "does not answer as the Hub does" in failure.value.message


def test_packages_are_installed_once_on_first_use(user, monkeypatch):
    assert {"starlette", "uvicorn", "mcp"} <= {each.name for each in packages.wanted()}
    assert "httpx" not in {each.name for each in packages.wanted()}
    (wheels := user.folder / "wheels").mkdir()
    for name, value in (user.env | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}).items():
        monkeypatch.setenv(name, value)
    assert read_settings().no_index
    monkeypatch.setattr(packages, "wanted", lambda: [packages.Requirement("studio-probe")])
    monkeypatch.setattr(sys, "path", list(sys.path))

    def provide():
        packages.provide(Home(user.home), user.folder / "store", Reporter())

    with pytest.raises(TrainreadyError, match="needs a few packages on first use"):
        provide()
    with zipfile.ZipFile(file := wheels / "studio_probe-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("studio_probe.py", "ANSWER = 42")
        wheel.writestr(
            "studio_probe-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: studio-probe\nVersion: 1\n"
        )
        wheel.writestr("studio_probe-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("studio_probe-1.dist-info/RECORD", "")
    provide()
    file.unlink()
    del sys.path[0]
    provide()
    assert importlib.import_module("studio_probe").ANSWER == 42


def test_the_page_gets_the_same_plan_and_findings_as_the_terminal(user):
    with started(user) as studio:
        assert studio.get("plan") == user.json("plan", "--offline")
        assert studio.get("doctor") == user.json("doctor", status=1)
