"""Where the server listens, what it is given, and that it ends with us."""

import json
import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.serve.conftest import assert_no_server_is_left, served, servers_of
from tests.serve.tiny import write_model
from tests.support.llama import real_llama
from trainready.core.errors import Command, TrainreadyError
from trainready.core.home import Home
from trainready.core.process import Exit
from trainready.core.reporter import Reporter
from trainready.llamacpp.build import LlamaCpp
from trainready.llamacpp.server import client_for, explain, running
from trainready.serve.hosting import being_served, stored_api_key
from trainready.serve.limits import fitting_arguments
from trainready_runtime.core.host_limits import HostLimits, read_host_limits

GIB = 2**30


def llama_server(user):
    (process,) = (each for each in servers_of(user) if each.name().startswith("llama-server"))
    return process


def test_it_listens_on_loopback_alone_and_keeps_the_key_private(hello):
    assert (hello.format, hello.model, hello.context, hello.tools) == (1, "my-model", 4096, True)
    process = llama_server(hello.user)
    listening = [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
    assert [f"http://{ip}:{port}" for ip, port in listening] == [hello.url]
    assert hello.url.startswith("http://127.0.0.1:")
    assert hello.api_key not in " ".join(process.cmdline()) + Path(hello.log).read_text()
    assert stored_api_key(Home(hello.user.home), Reporter()) == hello.api_key
    assert stat.S_IMODE((hello.user.home / "serving/key.json").stat().st_mode) == 0o600


@pytest.mark.slow
@pytest.mark.parametrize(("passed_on", "context"), [((), 2048), (("--parallel", "4"), 512)])
def test_requests_that_each_fit_the_context_are_all_answered(user, passed_on, context):
    write_model(user.folder / "endless.gguf", context=2048, endless=True)
    with served(user, "endless.gguf", "--", "--threads", "1", *passed_on) as server:
        assert server.context == context

        def ask(letter):
            message = {"role": "user", "content": letter * (context - 200)}  # a token for each letter
            with client_for(server.url, server.api_key) as client:
                return client.post("/v1/chat/completions", json={"messages": [message], "max_tokens": 100})

        with ThreadPoolExecutor(6) as pool:
            responses = list(pool.map(ask, "abcdef"))
    assert [each.status_code for each in responses] == [200] * 6
    assert {each.json()["usage"]["completion_tokens"] for each in responses} == {100}


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize(
    ("ending", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)], ids=str
)
def test_no_server_outlives_us(user, ending, status):
    with served(user, "tiny.gguf") as server:
        assert [each.url for each in being_served(Home(user.home))] == [server.url]
        assert llama_server(user).is_running()
        server.child.send_signal(ending)
        assert server.child.wait(20) == status
        assert_no_server_is_left(user)
    assert list(being_served(Home(user.home))) == []


@pytest.mark.linux
def test_no_server_is_left_when_all_our_python_processes_are_killed(user):
    with served(user, "tiny.gguf") as server:
        tether = llama_server(user).parent()
        tether.suspend()  # so that it cannot be the one to end the server
        server.child.kill()
        tether.kill()
        assert_no_server_is_left(user)


@pytest.mark.slow
@pytest.mark.linux
def test_flags_reach_the_server_and_its_death_is_explained(user):
    with served(user, "tiny.gguf", "--host", "127.0.0.2", "--context", "8k", "--", "--metrics") as server:
        assert server.url.startswith("http://127.0.0.2:")
        assert "--metrics" in llama_server(user).cmdline()
        llama_server(user).kill()
        rest, said = server.child.communicate(timeout=20)
    assert (server.child.returncode, rest) == (1, "")
    assert "warning: tiny takes 4,096 tokens of context, not 8,192" in said
    assert "error: llama-server was killed (SIGKILL), probably because memory ran out" in said


def test_a_port_in_use(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error = json.loads(command("serve", "tiny.gguf", "--port", port, "--json", status=1).out)["error"]
    assert error["message"] == f"port {port} is in use on 127.0.0.1"
    assert "`--port`" in error["hint"]


def test_an_open_address_is_warned_of(command, monkeypatch):
    def stop_short(*_, host, **__):
        assert host == "0.0.0.0"
        raise KeyboardInterrupt

    monkeypatch.setattr("trainready.cli.commands.serve.free_port", lambda *_: 0)
    monkeypatch.setattr("trainready.cli.commands.serve.hosted", stop_short)
    said = command("serve", "tiny.gguf", "--host", "0.0.0.0", status=130).err
    assert "warning: other machines can reach the server on 0.0.0.0" in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--port", "65536"], "not a whole number from 0 to 65535"),
        (["--host", "my laptop"], "not an IP address"),
        (["--context", "0"], "not a whole number from 256"),
        (["--", "--host=0.0.0.0"], "`--host` cannot be passed on"),
        (["--", "--api_key", "x"], "`--api-key` cannot be passed on"),
        (["--", "-a", "x"], "`-a` cannot be passed on"),
    ],
)
def test_bad_flags(command, words, message):
    assert message in command("serve", "tiny.gguf", *words, status=2).err


def test_what_llama_server_refuses_is_explained(command, user):
    write_model(user.folder / "new.gguf", architecture="newfangled")
    (user.folder / "cut.gguf").write_bytes((user.folder / "tiny.gguf").read_bytes()[:-999])
    for words, cause, hint in [
        (["new.gguf"], "unknown model architecture: 'newfangled'", "name a newer build"),
        (["cut.gguf"], "corrupted or incomplete", "the file is damaged"),
        (["tiny.gguf", "--", "--no-such"], "invalid argument: --no-such", "`llama-server --help`"),
    ]:
        said = command("serve", "--port", 0, *words, status=1).err
        assert cause in said and f"hint: {hint}" in said and "Its log is" in said, said
    assert_no_server_is_left(user)


@pytest.mark.linux
def test_a_server_that_loses_its_last_words_is_started_again_for_them(tmp_path):
    write_model(tmp_path / "new.gguf", architecture="newfangled")
    real = real_llama().program("llama-server")
    silent_at_first = f'[ -e "$0.ran" ] && exec "{real}" "$@"\n: > "$0.ran"\nexit 1\n'
    (tmp_path / "llama-server").write_text(f"#!/bin/sh\n{silent_at_first}")
    (tmp_path / "llama-server").chmod(0o755)
    llama = LlamaCpp(folder=str(tmp_path), origin="path")
    with (
        pytest.raises(TrainreadyError, match="unknown model architecture"),
        running(llama, ["--model", str(tmp_path / "new.gguf")]),
    ):
        pass


def test_an_error_that_it_survived_is_not_why_it_ended():
    log = "0.1 E failed to allocate a buffer\n0.2 I main: server is listening\n0.3 I error count: 0\n"
    assert explain(Exit(3, log)) == ("ended with status 3", Command("doctor"))


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000\n", "memory.max": f"{GIB}\n"},
        {
            "cpu/cpu.cfs_quota_us": "50000\n",
            "cpu/cpu.cfs_period_us": "100000\n",
            "memory/memory.limit_in_bytes": f"{GIB}\n",
        },
    ],
)
def test_a_containers_limits_are_read(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    limits = read_host_limits(tmp_path)
    assert (limits.usable_cores, limits.usable_bytes) == (1, GIB)


def test_no_limit_is_no_limit(tmp_path):
    unlimited = read_host_limits(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert read_host_limits(tmp_path) == unlimited


def test_the_settings_fit_the_machine():
    assert fitting_arguments(HostLimits(32, 32, 128 * GIB, 128 * GIB), on_gpu=True) == ["--cache-ram", "8192"]
    container = fitting_arguments(HostLimits(64, 4, 256 * GIB, 6 * GIB), on_gpu=False)
    assert container == ["--cache-ram", "768", "--threads", "4", "--fit-target", str(252 * 1024)]


@given(st.integers(1, 512), st.integers(1, 512), st.integers(1, 2048), st.integers(1, 2048))
def test_the_settings_never_exceed_the_limits(cores, usable_cores, memory, usable):
    limits = HostLimits(cores, min(cores, usable_cores), memory * GIB, min(memory, usable) * GIB)
    words = fitting_arguments(limits, on_gpu=False)
    flags = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    assert 1 <= flags.get("--threads", cores) <= limits.usable_cores
    assert 0 < memory * 1024 - flags["--fit-target"] + flags["--cache-ram"] < limits.usable_bytes / 2**20
