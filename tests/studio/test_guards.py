"""Who may ask, where the server reads and writes, and how much it takes."""

import asyncio
import http.client
import json
import os

import psutil
import pytest
from starlette.requests import Request

from trainready.core.home import Home
from trainready.studio import downloads, uploads
from trainready.studio.allowed_folders import AllowedFolders, Missing
from trainready.studio.api import routes as api_routes
from trainready.studio.api.services import Services

pytestmark = pytest.mark.linux


@pytest.fixture(scope="module")
def outside(studio):
    """A folder beside the given one, and links to it from within."""
    (folder := studio.user.folder / "work-private").mkdir()
    for name in ("data.jsonl", "reward.py", "model.gguf", "run.json"):
        (folder / name).write_text("{}\n")
    (folder / "metrics.jsonl").write_text('{"step": 1, "loss": 7}\n')
    (studio.work / "data.jsonl").write_text("{}\n")
    (studio.work / "link").symlink_to(folder)
    (studio.work / "link.jsonl").symlink_to(folder / "data.jsonl")
    (studio.work / "leaky").mkdir()
    (studio.work / "leaky/metrics.jsonl").symlink_to(folder / "metrics.jsonl")
    return folder


def test_it_listens_on_loopback_alone(studio):
    sockets = psutil.Process(studio.child.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]


def test_everything_under_api_needs_the_token(studio, tmp_path):
    routes = api_routes(
        Services(AllowedFolders.given(Home(tmp_path), [str(tmp_path)]), tmp_path / "mcp.json")
    )
    asked = [(verb, path) for verb, path, _ in routes]
    assert ("post", "/api/train") in asked
    wrong = ["", "Bearer", f"Bearer {studio.token[:-1]}", f"Bearer {studio.token}0", f"Basic {studio.token}"]
    for verb, path in [*asked, ("post", "/api/upload"), ("get", "/api"), ("delete", "/api/unknown")]:
        assert studio.stranger.request(verb, path, params={"token": studio.token}).status_code == 401, path
    for header in [*wrong, "Bearer é".encode()]:
        assert studio.send("GET", "about", {"Authorization": header}).status_code == 401
    assert studio.get("about")["folders"] == [str(studio.work)]


def test_the_page_holds_no_token_and_forbids_foreign_content(studio):
    page = studio.stranger.get(studio.address)
    assert page.status_code == 200
    assert studio.token not in page.text + str(page.headers)
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert studio.stranger.get("/%2e%2e/guard.py").status_code == 404


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # as `ssh -L` may make it
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "rebound.test"}, 403),
        ({"Host": "rebound.test", "Origin": "http://rebound.test"}, 403),
        ({"Host": "127.0.0.1.rebound.test"}, 403),
        ({"Host": "localhost@rebound.test"}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked_even_with_the_token(studio, headers, status):
    assert studio.send("POST", "unload", headers).status_code == status
    assert studio.stranger.get("/", headers=headers).status_code == status


@pytest.mark.parametrize("way", ["{outside}", "../work-private", "link", "~/work-private"])
def test_no_path_leads_out_of_the_given_folder(studio, outside, way):
    way, usual = way.format(outside=outside), {"model": "owner/model", "data": "data.jsonl"}
    assert studio.post("command", options=usual)["output"] == "runs/model-data"
    changes = [
        *({name: f"{way}/data.jsonl"} for name in ("data", "validation_data", "chat_template")),
        {"data": f"{way}/missing.jsonl"},  # whether it exists is not told either
        {"model": way},
        {"method": "grpo", "reward": f"{way}/reward.py:score"},
    ]
    for change in changes:
        for verb in ("preview", "train"):
            assert "leads outside" in studio.post(verb, 403, options=usual | change)["message"]
    studio.post("train", 403, options=usual | {"output": f"{way}/new"})
    for verb in ("run", "run/loss", "run/settings", "run/deletion"):
        studio.get(verb, 403, path=way)
    for verb in ("run/stop", "run/resume", "run/dismiss"):
        studio.post(verb, 403, path=way)
    studio.post("run/export", 403, path=way, format="gguf")
    studio.post("run/rename", 403, path=way, name="mine")
    studio.post("run/delete", 403, path=way, stamp="", exports=True, chats=True)
    studio.post("run/download", 403, path=way, file=f"{way}/model.gguf")
    studio.post("run/eval", 403, path=way, options={"data": "data.jsonl"})
    studio.post("chat", 403, question="Hi", setup={"model": f"{way}/model.gguf"})
    assert len(list(outside.iterdir())) == 5


def test_no_link_leads_out_either(studio, outside):
    studio.post("preview", 403, options={"model": "owner/model", "data": "link.jsonl"})
    studio.post("preview", 403, options={"model": "leaky", "data": "data.jsonl"})
    studio.get("run/loss", 403, path="leaky")
    assert [file["path"] for file in studio.get("data") if not file["uploaded"]] == ["data.jsonl"]
    studio.post("upload/delete", 404, name=str(outside / "data.jsonl"))
    studio.get("chat", 404, id="../../state")
    studio.post("run/export", 400, path=".", format="gguf", type="../../x")


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("../../up.jsonl", "up.jsonl"),
        (r"C:\me\Win.CSV", "Win.CSV"),
        ("con.txt", "con_.txt"),
        ("<é>.md", "_é_.md"),
    ],
)
def test_an_upload_lands_in_one_folder_and_replaces_nothing(studio, name, stored):
    file = studio.user.home / "studio/uploads" / stored
    assert studio.upload(name, b"one") == studio.upload(name, b"one") == {"path": str(file)}
    assert studio.upload(name, b"two") == {"path": str(file.with_stem(f"{file.stem}-2"))}
    assert file.read_bytes() == b"one"


def test_an_upload_that_is_no_data_is_refused(studio):
    assert "not a kind of file" in studio.upload("reward.py", b"x", 400)["message"]
    assert "is empty" in studio.upload("none.csv", b"", 400)["message"]


@pytest.mark.parametrize(("path", "limit"), [("upload?name=big.csv", 2 * 2**30), ("chat", 2**20)])
def test_too_much_is_refused_before_any_of_it_is_sent(studio, path, limit):
    connection = http.client.HTTPConnection(studio.url.removeprefix("http://"), timeout=60)
    headers = {"Authorization": f"Bearer {studio.token}", "Content-Length": str(limit + 1)}
    connection.request("POST", f"/api/{path}", headers=headers)
    response = connection.getresponse()
    assert (response.status, "iB" in json.load(response)["error"]["message"]) == (413, True)
    connection.close()


def test_an_upload_of_no_stated_length_ends_at_the_limit(tmp_path):
    sent = []

    async def endless():
        sent.append(100)
        return {"type": "http.request", "body": b"x" * 100, "more_body": True}

    request = Request({"type": "http", "headers": [], "query_string": b"name=a.txt"}, endless)
    with pytest.raises(uploads.TooLarge):
        asyncio.run(uploads.receive(request, tmp_path, limit=250))
    assert (sum(sent), os.listdir(tmp_path)) == (300, [])  # noqa: PTH208


@pytest.mark.parametrize(
    "text", ["", "\0", "\ud800", "a" * 300, "a/" * 3000, "~nobody-at-all", "--help", "\n"]
)
def test_odd_input_is_refused_with_a_message(studio, outside, text):
    bodies = {
        "command": {"options": {"model": text, "data": text, "output": text, "rank": text}},
        "preview": {"options": {text: "1"}},
        "chat": {"question": "Hi", "setup": {"model": text or "none"}},
        "chat/consent": {"id": text, "call": text, "allow": True},
        "chore": {"name": text},
        "job/stop": {"id": text},
        **{f"run/{verb}": {"path": text} for verb in ("stop", "resume")},
    }
    answers = [studio.send("POST", path, content=json.dumps(body)) for path, body in bodies.items()]
    answers.append(studio.send("POST", "train", content=text.encode(errors="surrogatepass")))
    answers.append(studio.send("GET", "run", params={"path": text.replace("\ud800", "\ufffd")}))
    for answer in answers:
        assert answer.status_code in (400, 403, 404), answer.request.url
        assert answer.json()["error"]["hint"]


def test_a_downloads_address_expires_if_it_is_not_used(tmp_path, monkeypatch):
    (file := tmp_path / "model.gguf").write_text("weights")
    offered = downloads.Downloads()
    monkeypatch.setattr(downloads, "START_SECONDS", -1)
    scope = {"path_params": {"ticket": offered.offer(file).removeprefix("download/")}}
    with pytest.raises(Missing, match="no longer valid"):
        asyncio.run(offered(scope, None, None))
