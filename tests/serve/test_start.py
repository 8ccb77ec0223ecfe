"""`start`, with a stand-in for each agent. The real ones contact their makers, so none of them runs here."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tomli

from tests.serve import stand_in_agent
from tests.serve.conftest import assert_no_server_is_left
from tests.serve.tiny import write_model
from trainready.hardware.manifests import load_manifests
from trainready.serve.agents import SETUPS

pytestmark = pytest.mark.linux

THEIR_FILES = [
    ".claude/settings.json",
    ".claude.json",
    ".codex/config.toml",
    "config/opencode/opencode.json",
    ".hermes/config.yaml",
    ".openclaw/openclaw.json",
]
THEIR_VARIABLES = {
    "ANTHROPIC_API_KEY": "theirs",
    "CLAUDE_CODE_USE_BEDROCK": "1",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD": "1",
    "CUSTOM_BASE_URL": "theirs",
    "HERMES_INFERENCE_MODEL": "theirs",
}
ANSWERED = {"answered": True, "model": "my-model", "context": 4096}


@pytest.fixture(autouse=True)
def agents(command, user, monkeypatch):
    """The stand-ins are all that is on PATH, and the user has settings for the real ones."""
    (folder := user.folder / "agents").mkdir()
    for name in SETUPS:
        words = shlex.join([sys.executable, "-I", stand_in_agent.__file__, name])
        (folder / name).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        (folder / name).chmod(0o755)
    for name in [name for name in os.environ if name.startswith(("CLAUDE_", "ANTHROPIC_"))]:
        monkeypatch.delenv(name)
    for name, value in (THEIR_VARIABLES | {"PATH": str(folder)}).items():
        monkeypatch.setenv(name, value)
    for name in THEIR_FILES:
        (user.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (user.folder / name).write_text("{}")
    return folder


@pytest.fixture
def beside_a_server(hello, agents, monkeypatch):
    monkeypatch.setenv("TRAINREADY_HOME", str(hello.user.home))


def outside_the_home(user):
    files = [path for path in user.folder.rglob("*") if user.home not in path.parents and path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def test_every_agent_has_a_row_in_the_manifest():
    assert [agent.id for agent in load_manifests().agent] == list(SETUPS)


@pytest.mark.slow
@pytest.mark.parametrize("agent", SETUPS)
def test_an_agent_reaches_the_running_server_and_its_settings_stay(agent, command, user, beside_a_server):
    before = outside_the_home(user)
    said = command("start", agent, "--", "--help", "a b; $HOME")
    result = json.loads(said.out)
    assert (result.pop("words")[-2:], result) == (["--help", "a b; $HOME"], ANSWERED)
    assert f"warning: my-model has a context of 4,096 tokens here, and {agent} needs about 6" in said.err
    assert outside_the_home(user) == before


@pytest.mark.parametrize("agent", SETUPS)
def test_the_printed_set_up_works(agent, command, hello, beside_a_server):
    setup = json.loads(command("start", agent.upper(), "--no-launch", "--json").out)
    assert stand_in_agent.ask(agent, os.environ | setup["env"], setup["command"][1:]) == ANSWERED
    for file in map(Path, setup["files"]):
        assert hello.user.home in file.parents and file.stat().st_mode & 0o077 == 0

    said = command("start", agent, "--no-launch")
    script = f"{said.out}\nexec /usr/bin/env -0"
    variables = subprocess.check_output(["/bin/sh", "-c", script], text=True).split("\0")
    assert {f"{name}={value}" for name, value in setup["env"].items()} <= set(variables)
    assert said.err.endswith(f"run: {shlex.join(setup['command'])}\n")


def test_it_starts_a_server_that_ends_with_the_agent(command, user):
    write_model(user.folder / "long.gguf", context=65536)
    said = command("start", "claude", "long.gguf", "--", "fail", status=7)
    assert json.loads(said.out).items() >= {"answered": True, "model": "long", "context": 65536}.items()
    assert "warning" not in said.err
    assert list((user.home / "serving/claude").iterdir()) == []
    assert_no_server_is_left(user)


def test_a_set_up_without_a_server_names_the_one_to_start(command, user):
    write_model(user.folder / "no tools.gguf", template="{% for m in messages %}{{ m.content }}{% endfor %}")
    said = command("start", "openclaw", "no tools.gguf", "--no-launch")
    assert "export TRAINREADY_API_URL=http://127.0.0.1:8080/v1\n" in said.out
    assert "This set-up is for: trainready serve 'no tools.gguf' --context 4096" in said.err
    assert "has no tools, so openclaw cannot read or edit" in said.err
    assert said.err.endswith("run: openclaw tui --local\n")
    assert_no_server_is_left(user)


def test_the_model_that_is_being_served_is_not_loaded_twice(command, hello, beside_a_server):
    said = command("start", "codex", hello.file, "--no-launch")
    assert f"being served at {hello.url}" in said.err and "Loading" not in said.err


def test_what_the_agent_has_added_to_our_file_stays(command, beside_a_server):
    (file,) = map(Path, json.loads(command("start", "codex", "--no-launch", "--json").out)["files"])
    file.write_bytes(b'\xef\xbb\xbfmodel = "old"\r\n[projects.here]\r\ntrust_level = "trusted"\r\n')
    command("start", "codex", "--no-launch")
    settings = tomli.loads(file.read_text())
    assert (settings["model"], settings["projects"]) == ("my-model", {"here": {"trust_level": "trusted"}})
    file.write_text("[broken")
    assert f"cannot read {file}" in command("start", "codex", "--no-launch", status=2).err
    assert file.read_text() == "[broken"
    file.unlink()


def test_the_agent_goes_past_a_proxy(command, beside_a_server, monkeypatch):
    monkeypatch.setenv("https_proxy", "theirs")
    monkeypatch.setenv("no_proxy", "intranet")
    env = json.loads(command("start", "opencode", "--no-launch", "--json").out)["env"]
    assert env["NO_PROXY"] == env["no_proxy"] == "intranet,127.0.0.1"


def test_what_is_missing_is_named(command, agents):
    assert "no model is named, and none is being served" in command("start", "claude", status=2).err
    assert "`--json` needs `--no-launch`" in command("start", "claude", "--json", status=2).err
    (agents / "codex").unlink()
    assert "hint: npm install -g @openai/codex" in command("start", "codex", "tiny.gguf", status=1).err


def test_no_agent_gives_up_on_a_slow_first_prompt(command, beside_a_server):
    def variables(agent):
        return json.loads(command("start", agent, "--no-launch", "--json").out)["env"]

    options = json.loads(variables("opencode")["OPENCODE_CONFIG_CONTENT"])["provider"]["trainready"][
        "options"
    ]
    assert options["headerTimeout"] == options["chunkTimeout"] == 3_600_000
    claude = variables("claude")
    assert claude["API_FORCE_IDLE_TIMEOUT"] == claude["CLAUDE_ENABLE_BYTE_WATCHDOG"] == "0"
