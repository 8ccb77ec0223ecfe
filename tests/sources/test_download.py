import hashlib
import random
import threading

import httpx
import pytest

from ci.loopback import serve
from trainready.core.errors import BuildFault, Unreachable
from trainready.packages.sources import download
from trainready.packages.sources.download import Wheelhouse
from trainready.packages.sources.files import File

NAME = "big-1.0-py3-none-any.whl"
CONTENT = random.Random(1).randbytes(3_000_000)
SIZE = len(CONTENT)
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "PAUSES", (0, 0))
    (tmp_path / NAME).write_bytes(CONTENT)

    def fetch(url, sha256=SHA256, advance=lambda name, done: None, size=SIZE):
        with httpx.Client() as client:
            file = File("big", "1.0", f"{url}/{NAME}", sha256, size)
            return Wheelhouse(tmp_path / "wheelhouse", client).fetch(file, advance, threading.Event())

    return fetch


@pytest.mark.parametrize("size", [len(CONTENT), None])
def test_a_connection_that_keeps_dropping_costs_no_byte_twice(tmp_path, fetch, size):
    with serve(tmp_path, cut_after=100_000) as server:
        assert fetch(server.url, sha256=None, size=size).sha256 == SHA256
    assert server.sent[NAME] == len(CONTENT)
    assert [path.read_bytes() for path in (tmp_path / "wheelhouse").iterdir()] == [CONTENT]


def interrupt_half_way(fetch, url):
    def interrupt(name, done):
        if done > len(CONTENT) // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch(url, advance=interrupt)


def test_the_next_run_resumes_and_the_one_after_fetches_nothing(tmp_path, fetch):
    with serve(tmp_path) as server:
        interrupt_half_way(fetch, server.url)
        (part,) = (tmp_path / "wheelhouse").iterdir()
        kept = part.stat().st_size
        fetch(server.url)
        fetch(server.url)
    assert [asked for *_, asked in server.requests] == [None, f"bytes={kept}-"]


@pytest.mark.parametrize("trouble", ["damaged part", "no ranges"])
def test_a_part_that_cannot_be_continued_is_fetched_anew(tmp_path, fetch, trouble):
    with serve(tmp_path, ranges=trouble != "no ranges") as server:
        interrupt_half_way(fetch, server.url)
        next((tmp_path / "wheelhouse").iterdir()).write_bytes(b"x" * 1000)
        fetch(server.url)
    assert (tmp_path / "wheelhouse" / NAME).read_bytes() == CONTENT


def test_a_damaged_file_in_the_wheelhouse_is_replaced(tmp_path, fetch):
    with serve(tmp_path) as server:
        fetch(server.url)
        (tmp_path / "wheelhouse" / NAME).write_bytes(CONTENT[::-1])
        fetch(server.url)
    assert (tmp_path / "wheelhouse" / NAME).read_bytes() == CONTENT


def test_a_wrong_hash_is_refused_and_nothing_is_kept(tmp_path, fetch):
    with serve(tmp_path) as server, pytest.raises(BuildFault, match=f"{NAME} arrived with the wrong hash"):
        fetch(server.url, sha256="0" * 64)
    assert not list((tmp_path / "wheelhouse").iterdir())


def test_a_server_that_drops_and_cannot_resume_is_given_up_on(tmp_path, fetch):
    with serve(tmp_path, cut_after=1000, ranges=False) as server, pytest.raises(Unreachable):
        fetch(server.url)
    assert len(server.requests) == 4


def test_a_passing_server_error_is_retried(fetch, httpx_mock):
    httpx_mock.add_response(status_code=503)
    httpx_mock.add_exception(httpx.ReadTimeout("stalled"))
    httpx_mock.add_response(content=CONTENT)
    assert fetch("https://vendor.test").size == len(CONTENT)


def test_a_listed_file_that_is_gone_is_the_builds_fault(fetch, httpx_mock):
    httpx_mock.add_response(status_code=403)
    with pytest.raises(BuildFault, match="answers 403"):
        fetch("https://vendor.test")
