"""`--push-to-hub`, against a loopback stand-in for the Hub."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
from huggingface_hub import ModelCard, constants

from tests.export.parts import listing, save_adapter, save_model
from trainready.core.errors import BadInput, TrainreadyError
from trainready_runtime.export.publishing import repository_of


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer, headers = 200, {}, {}
        if self.headers.get("Authorization") != "Bearer hf_good":
            status = 401
        elif self.path.endswith("/whoami-v2"):
            answer = {"name": "zoe", "orgs": [{"name": "Lab"}], "auth": {"accessToken": hub.token}}
        elif self.path.endswith("/repos/create"):
            hub.created = json.loads(body)
            answer = {"url": f"{hub.url}/zoe/{hub.created['name']}"}
        elif "/resolve/" in self.path:
            status = 200 if self.path.rpartition("/")[2] in hub.files else 404
            headers = {"X-Error-Code": "EntryNotFound", "ETag": "1", "X-Repo-Commit": "1" * 40}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer = {"files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in files]}
        elif "/commit/" in self.path and hub.is_full:
            status = 400
        elif "/commit/" in self.path:
            added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {each["path"]: base64.b64decode(each["content"]) for each in added}
            answer = {"commitUrl": f"{hub.url}/zoe/tuned/commit/{'1' * 40}", "commitOid": "1" * 40}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(json.dumps(answer))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else json.dumps(answer).encode())

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    send = httpx.Client.send

    def only_here(client, request, **options):
        """The Hub's client took its addresses as it was imported, and a later release may keep another."""
        assert request.url.host == "127.0.0.1"
        return send(client, request, **options)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.files, server.is_full = f"http://127.0.0.1:{server.server_port}", {}, False
        server.token = {"role": "write"}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(httpx.Client, "send", only_here)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setenv("HF_TOKEN", "hf_good")
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pushed")
    return save_adapter(folder / "tuned", save_model(folder / "base"))


@pytest.mark.slow
def test_a_push_is_private_and_keeps_the_card_that_is_there(hub, exported, tuned):
    result = exported(tuned, "adapter", repository="tuned")
    assert result.url == f"{hub.url}/zoe/tuned"
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    assert hub.files == {path.name: path.read_bytes() for path in Path(result.output).glob("[!.]*")}
    card = ModelCard(hub.files["README.md"].decode())
    assert card.data.library_name == "peft"
    assert "AutoPeftModelForCausalLM.from_pretrained('zoe/tuned')" in card.text

    hub.files["README.md"] = b"edited"
    result = exported(tuned, repository="zoe/tuned/", public=True)
    assert not hub.created.get("private") and hub.created.get("visibility") != "private"
    assert hub.files["tuned-q8_0.gguf"] == Path(result.output).read_bytes()
    assert (hub.files["README.md"], "tuned-q8_0.Modelfile" in hub.files) == (b"edited", True)


@pytest.mark.parametrize(("token", "words"), [("", "needs a login"), ("hf_bad", "HTTP 401")])
def test_a_missing_login_is_found_before_the_work(token, words, hub, exported, tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(BadInput, match=words):
        exported(tuned, "merged", repository="zoe/tuned")
    assert listing(tmp_path) == []


def fine_grained(name, permission):
    scope = {"entity": {"name": name}, "permissions": [permission]}
    return {"role": "fineGrained", "fineGrained": {"scoped": [scope]}}


@pytest.mark.parametrize(
    ("token", "repository", "words"),
    [
        ({"role": "read"}, "tuned", "the token is read-only"),
        (fine_grained("zoe", "repo.content.read"), "zoe/tuned", "no write permission"),
        (fine_grained("zoe/other", "repo.write"), "zoe/tuned", "no write permission"),
        ({"role": "write"}, "stranger/tuned", "not a member of `stranger`"),
    ],
)
def test_so_is_a_login_that_cannot_write(token, repository, words, hub, exported, tuned, tmp_path):
    hub.token = token
    with pytest.raises(BadInput, match=words):
        exported(tuned, "merged", repository=repository)
    assert listing(tmp_path) == []


def test_a_token_that_can_write_there_is_accepted(hub):
    for hub.token in (
        {"role": "write"},
        fine_grained("Lab", "repo.write"),
        fine_grained("lab/x", "repo.write"),
    ):
        assert repository_of("lab/x") == "lab/x"


def test_a_failed_push_keeps_the_export(hub, exported, tuned, tmp_path):
    hub.is_full = True
    with pytest.raises(TrainreadyError, match="could not be pushed") as caught:
        exported(tuned, "adapter", repository="zoe/tuned")
    assert str(tmp_path / "tuned-adapter") in caught.value.details
    assert listing(tmp_path) == ["tuned-adapter"]
