"""Points each coding agent at our server, without changing the user's own settings."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import tomli
import tomli_w
import yaml
from msgspec import Struct

from trainready.core.errors import BadInput
from trainready.serve.hosting import Endpoint
from trainready_runtime.core.storage import replace_file

PROVIDER = "trainready"
KEY = "TRAINREADY_API_KEY"
TIMEOUT_MS = 3_600_000  # on a CPU, an agent's first prompt takes many minutes to process
# Each of these switches, if the user has it set, beats ANTHROPIC_BASE_URL.
CLAUDE_CLOUDS = (
    "BEDROCK",
    "VERTEX",
    "FOUNDRY",
    "MANTLE",
    "GATEWAY",
    "ANTHROPIC_AWS",
    "ANTHROPIC_GOOGLE_CLOUD",
)
Tree = dict[str, Any]
FORMATS: dict[str, tuple[Callable[[str], Any], Callable[[Tree], str]]] = {
    ".json": (json.loads, lambda tree: json.dumps(tree, indent=2)),
    ".toml": (tomli.loads, tomli_w.dumps),
    ".yaml": (yaml.safe_load, yaml.safe_dump),
}


class Setup(Struct, frozen=True, kw_only=True):
    """The variables, arguments and settings files that an agent is started with."""

    env: dict[str, str]
    arguments: tuple[str, ...] = ()  # before the user's
    default_arguments: tuple[str, ...] = ()  # where the user gives none
    files: dict[Path, Tree] = {}
    temporary_files: tuple[Path, ...] = ()  # the files to delete when the server stops


def _max_output_tokens(endpoint: Endpoint) -> int:
    """Returns the limit on an answer. Agents reserve this much of the context."""
    return min(endpoint.context // 4, 32_000)


def claude(endpoint: Endpoint, key: str, folder: Path) -> Setup:
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("HAIKU", "SONNET", "OPUS", "FABLE")]
    models = ["ANTHROPIC_MODEL", "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"]
    clouds = [f"CLAUDE_CODE_USE_{cloud}" for cloud in CLAUDE_CLOUDS]
    env = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": key,
        **dict.fromkeys(
            ["ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_UNIX_SOCKET", *clouds], ""
        ),
        **dict.fromkeys([*models, *tiers], endpoint.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(_max_output_tokens(endpoint)),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # it opens each prompt and changes, so none would be cached
        "CLAUDE_CODE_DISABLE_WORKFLOWS": "1",  # older llama.cpp builds cannot parse that tool's schema
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        **dict.fromkeys(["API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS"], str(TIMEOUT_MS)),
        # Two more limits on a silent stream, which cannot be raised so far.
        **dict.fromkeys(["API_FORCE_IDLE_TIMEOUT", "CLAUDE_ENABLE_BYTE_WATCHDOG"], "0"),
    }
    # The `env` of a project's settings beats the process's, and only `--settings` beats that.
    file = folder / f"port-{urlsplit(endpoint.url).port}.json"
    return Setup(
        env=env | {"CLAUDE_CONFIG_DIR": str(folder)},  # as it starts, it may rewrite the settings there
        arguments=("--settings", str(file)),
        files={file: {"env": env}},
        temporary_files=(file,),
    )


def codex(endpoint: Endpoint, key: str, folder: Path) -> Setup:
    provider = {
        "name": PROVIDER,
        "base_url": f"{endpoint.url}/v1",
        "env_key": KEY,
        "wire_api": "responses",
        "stream_idle_timeout_ms": TIMEOUT_MS,
    }
    settings = {
        "model": endpoint.model,
        "model_provider": PROVIDER,
        "model_context_window": endpoint.context,
        "web_search": "disabled",  # a tool that OpenAI's own servers run
        "model_providers": {PROVIDER: provider},
    }
    return Setup(
        env={"CODEX_HOME": str(folder), KEY: key},
        # Repeated here, since a second Codex on another server would rewrite the shared file.
        arguments=("-c", f"model_providers.{PROVIDER}.base_url={provider['base_url']}"),
        files={folder / "config.toml": settings},
    )


def opencode(endpoint: Endpoint, key: str, folder: Path) -> Setup:
    limit = {"context": endpoint.context, "output": _max_output_tokens(endpoint)}
    timeouts = dict.fromkeys(["headerTimeout", "chunkTimeout"], TIMEOUT_MS)  # five minutes by default
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{endpoint.url}/v1", "apiKey": key, **timeouts},
        "models": {endpoint.model: {"limit": limit}},
    }
    model = f"{PROVIDER}/{endpoint.model}"
    settings = {"model": model, "small_model": model, "provider": {PROVIDER: provider}}
    # Otherwise a subagent that the user has set to a cloud model would still use it.
    settings |= {"enabled_providers": [PROVIDER], "disabled_providers": []}
    return Setup(env={"OPENCODE_CONFIG_CONTENT": json.dumps(settings)})


def hermes(endpoint: Endpoint, key: str, folder: Path) -> Setup:
    model = {
        "provider": "custom",
        "default": endpoint.model,
        "base_url": f"{endpoint.url}/v1",
        "api_key": key,
        "context_length": endpoint.context,
    }
    env = {  # the user's own values of these would beat the file
        "CUSTOM_BASE_URL": f"{endpoint.url}/v1",
        "HERMES_INFERENCE_PROVIDER": "",
        "HERMES_INFERENCE_MODEL": "",  # a model named here is looked for in the clouds' catalogues
    }
    return Setup(env=env | {"HERMES_HOME": str(folder)}, files={folder / "config.yaml": {"model": model}})


def openclaw(endpoint: Endpoint, key: str, folder: Path) -> Setup:
    model = {"id": endpoint.model, "name": endpoint.model, "contextWindow": endpoint.context}
    provider = {
        "api": "openai-completions",
        "baseUrl": "${TRAINREADY_API_URL}",
        "apiKey": f"${{{KEY}}}",
        "timeoutSeconds": TIMEOUT_MS // 1000,
        "models": [model | {"maxTokens": _max_output_tokens(endpoint)}],
    }
    defaults = {"model": {"primary": f"{PROVIDER}/{endpoint.model}"}, "cwd": "${TRAINREADY_CWD}"}
    file = folder / "openclaw.json"
    # Concurrent instances share that file, so whatever differs between them is in variables.
    env = {KEY: key, "TRAINREADY_API_URL": f"{endpoint.url}/v1", "TRAINREADY_CWD": str(Path.cwd())}
    return Setup(
        env=env | {"OPENCLAW_STATE_DIR": str(folder), "OPENCLAW_CONFIG_PATH": str(file)},
        default_arguments=("tui", "--local"),  # with no gateway
        files={file: {"models": {"providers": {PROVIDER: provider}}, "agents": {"defaults": defaults}}},
    )


SETUPS = {setup.__name__: setup for setup in (claude, codex, opencode, hermes, openclaw)}


def no_proxy_variables(endpoint: Endpoint, env: Mapping[str, str]) -> dict[str, str]:
    """Returns NO_PROXY with our server added, so that the key and the user's code never go to a proxy."""
    if not any(name.upper() in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY") for name in env):
        return {}
    before = env.get("no_proxy") or env.get("NO_PROXY")
    hosts = "*" if before == "*" else ",".join(filter(None, [before, urlsplit(endpoint.url).hostname]))
    return {"NO_PROXY": hosts, "no_proxy": hosts}


def write_settings(path: Path, new: Tree) -> None:
    """Merges our settings into a file, keeping what the agent or the user has added to it."""
    load, dump = FORMATS[path.suffix]
    try:
        existing = load(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
    except (ValueError, yaml.YAMLError) as error:
        raise BadInput(f"cannot read {path} ({type(error).__name__})", hint="correct or delete it") from None
    replace_file(path, dump(_merged(existing, new)).encode(), mode=0o600)


def _merged(existing: Any, new: Any) -> Any:
    if not isinstance(existing, dict) or not isinstance(new, dict):
        return new
    return existing | {name: _merged(existing.get(name), value) for name, value in new.items()}
