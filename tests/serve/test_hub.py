"""`owner/repo:QUANT` against a loopback stand-in for the Hub, which redirects to a storage of its own."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath, PureWindowsPath
from urllib.parse import quote, unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

from ci.loopback import serve
from tests.serve.local_hub import pointed_at
from tests.serve.pictures import RED
from tests.serve.tiny import write_model, write_projector
from trainready.core.errors import BadInput, TrainreadyError
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.packages import hub as hub_client
from trainready.packages.sources import download
from trainready.serve.gguf_files import choose, models_among
from trainready.serve.models import find_model

REPO, COMMIT = "Org/Tiny-GGUF", "1" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        root = hub.storage.root
        if hub.is_down:
            self.answer(503, {})
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        elif path.lower() == f"/api/models/{REPO}".lower():
            names = [{"rfilename": file.relative_to(root).as_posix()} for file in root.rglob("*.*")]
            self.answer(200, {}, json.dumps({"id": REPO, "sha": hub.commit, "siblings": names}).encode())
        elif (name := re.sub(f"^/{REPO}/resolve/({hub.commit}|main)/", "", path)) != path:
            content = (root / name).read_bytes()
            sha256 = hub.sha256 or hashlib.sha256(content).hexdigest()
            linked = {
                "X-Linked-Etag": f'"{sha256}"',
                "X-Linked-Size": len(content),
                "X-Repo-Commit": hub.commit,
            }
            self.answer(
                302,
                linked | {"Location": f"{hub.storage.url.replace('127.0.0.1', 'localhost')}/{quote(name)}"},
            )
        else:
            self.answer(hub.otherwise, {})

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(command, user, monkeypatch):
    (root := user.folder / "storage").mkdir()
    write_model(root / "tiny-Q4_K_M.gguf", says="Four.")
    with serve(root) as storage, ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.storage, hub.token, hub.sha256, hub.otherwise = storage, None, None, 401
        hub.commit, hub.is_down = COMMIT, False
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        with pointed_at(hub.server_port, user.folder, monkeypatch):
            yield hub
        hub.shutdown()


@pytest.fixture
def find(hub, user):
    return lambda name=REPO: find_model(name, Home(user.home), Reporter())


def test_a_model_in_shards_is_fetched_once_and_then_answers_offline(command, hub, monkeypatch):
    (hub.storage.root / "Q8 0").mkdir()
    write_model(hub.storage.root / "Q8 0/my tiny-Q8_0.gguf", says="Eight.", shard_tensors=7)
    assert command("chat", f"{REPO}:q8_0", "Hi").out == "Eight.\n"
    assert sorted(hub.storage.sent) == [f"my tiny-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert command("chat", f"hf.co/{REPO.lower()}:Q8_0", "Hi").out == "Eight.\n"
    assert "is not cached, and HF_HUB_OFFLINE is set" in command("chat", f"{REPO}:Q4_K_M", "Hi", status=2).err


def test_one_projector_is_fetched_with_the_model_and_found_offline(command, hub, user, monkeypatch):
    (hub.storage.root / "Q8_0").mkdir()
    write_model(hub.storage.root / "Q8_0/eye-Q8_0.gguf", sees=True)
    for kind in ("BF16", "F16", "F32"):
        write_projector(hub.storage.root / f"mmproj-{kind}.gguf")
    (user.folder / "red.png").write_bytes(RED)
    assert command("chat", f"{REPO}:Q8_0", "--image", "red.png").out == "Red.\n"
    assert sorted(hub.storage.sent) == ["eye-Q8_0.gguf", "mmproj-F16.gguf"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert command("chat", f"{REPO}:Q8_0", "--image", "red.png").out == "Red.\n"


def test_a_file_is_fetched_again_only_when_it_has_changed(hub, find):
    old, sent = find(), dict(hub.storage.sent)
    assert (old.name, find(), hub.storage.sent) == ("tiny-Q4_K_M", old, sent)
    newer = write_model(hub.storage.root / "tiny-Q4_K_M.gguf", says="Newer.")
    hub.commit = "2" * 40
    assert find().file.read_bytes() == newer.read_bytes()
    assert old.file.exists()  # nothing is ever deleted from the user's cache


@pytest.mark.parametrize("symlinks", [True, False])
def test_the_file_is_stored_once_where_huggingface_hub_finds_it(hub, find, monkeypatch, symlinks):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", not symlinks)
    file = find().file
    assert huggingface_hub.hf_hub_download(REPO, file.name, local_files_only=True) == str(file)
    assert len(list(hub_client.cache_folder().glob("models--*/blobs/*"))) == int(symlinks)
    assert not huggingface_hub.scan_cache_dir().warnings


def test_a_file_that_another_tool_has_cached_is_not_downloaded(hub, find):
    theirs = huggingface_hub.hf_hub_download(REPO, "tiny-Q4_K_M.gguf")
    hub.storage.sent.clear()
    assert (str(find(REPO.lower()).file), hub.storage.sent) == (theirs, {})


def test_a_file_in_the_home_is_still_used(hub, find, user, monkeypatch):
    content = (hub.storage.root / "tiny-Q4_K_M.gguf").read_bytes()
    folder = Home(user.home).models / "hub/org--tiny-gguf" / hashlib.sha256(content).hexdigest()[:12]
    folder.mkdir(parents=True)
    (folder / "tiny-Q4_K_M.gguf").write_bytes(content)
    assert (find().file.parent, hub.storage.sent) == (folder, {})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find().file.parent == folder


def test_the_next_run_resumes_an_interrupted_download(hub, find, monkeypatch):
    content = (hub.storage.root / "tiny-Q4_K_M.gguf").read_bytes()
    hub.storage.cut_after = len(content) * 2 // 3
    attempt = download.Transfer.attempt

    def only_the_first(transfer, *arguments):
        if transfer.done:
            raise KeyboardInterrupt
        return attempt(transfer, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(download.Transfer, "attempt", only_the_first)
        find()
    assert find().file.read_bytes() == content
    assert hub.storage.sent == {"tiny-Q4_K_M.gguf": len(content)}


def test_the_cached_copy_is_used_when_the_hub_is_down(hub, find):
    cached, hub.is_down = find(), True
    assert find() == cached


def test_requests_follow_our_proxy_rules(hub, find, monkeypatch):
    monkeypatch.setenv("http_proxy", "ftp://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(BadInput, match="http_proxy"):
        find()
    huggingface_hub.close_session()
    monkeypatch.setenv("no_proxy", "127.0.0.0/8,localhost")
    assert find().file.is_file()


def test_an_endpoint_that_is_not_a_hub_is_named(hub, find):
    hub.otherwise = 200
    with pytest.raises(BadInput, match="does not answer as the Hub does"):
        find("org/other:Q4_K_M")


def test_a_dropped_connection_is_resumed(hub, find):
    content = (hub.storage.root / "tiny-Q4_K_M.gguf").read_bytes()
    hub.storage.cut_after = len(content) * 2 // 3
    assert find().file.read_bytes() == content
    assert hub.storage.sent == {"tiny-Q4_K_M.gguf": len(content)}


def test_a_wrong_hash_loses_nothing(hub, find):
    kept, hub.sha256, hub.commit = find(), "0" * 64, "2" * 40
    with pytest.raises(TrainreadyError, match=r"hash|sha256"):
        find()
    assert list(kept.file.parents[1].rglob("*.gguf")) == [kept.file]


def test_a_gated_model_takes_the_token_of_a_login(hub, find, user):
    hub.token = "hf_secret"
    with pytest.raises(BadInput, match="is gated"):
        find()
    (user.folder / "hf").mkdir()
    (user.folder / "hf/token").write_text("\ufeffhf_secret\r\n", encoding="utf-8")
    assert find().file.is_file()


def test_what_the_hub_lacks(hub, find):
    with pytest.raises(BadInput, match=r"has no Q5_K_M; it has Q4_K_M"):
        find(f"{REPO}:Q5_K_M")
    with pytest.raises(BadInput, match="nor a Hub model that you have access to"):
        find("runs/typo")
    hub.otherwise = 503
    with pytest.raises(TrainreadyError, match="it answered 503"):
        find("org/other:Q4_K_M")


def test_a_model_without_gguf_files_is_converted(hub, find, user, monkeypatch):
    (hub.storage.root / "tiny-Q4_K_M.gguf").rename(hub.storage.root / "model.safetensors")
    monkeypatch.setattr("trainready.export.cache.gguf_of", lambda source, *_, base: user.folder / source)
    assert find().file == user.folder / REPO


FILES = [
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.q2_k.gguf",
    "m-Q2_K_L.gguf",
    "m-BF16.gguf",
    "mmproj-F16.gguf",
]


@pytest.mark.parametrize(
    ("wanted", "file"), [(None, 0), ("q4_k_xl", 1), ("UD-Q4_K_XL", 1), ("Q2_K", 2), ("M-bf16.gguf", 4)]
)
def test_a_quant_names_its_own_file(wanted, file):
    assert choose(REPO, models_among(FILES), wanted) == FILES[file]


@pytest.mark.parametrize("wanted", ["F16", "Q4", "K_M"])
def test_a_partial_quant_name_matches_nothing(wanted):
    with pytest.raises(BadInput, match=f"has no {wanted}"):
        choose(REPO, models_among(FILES), wanted)


@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "C:", "a"]), max_size=6))
def test_no_listed_name_leads_out_of_the_folder(parts):
    for name in models_among(["".join(parts) + "m.gguf"]):
        for path in (PurePosixPath(name), PureWindowsPath(name)):
            assert not path.anchor and ".." not in path.parts
