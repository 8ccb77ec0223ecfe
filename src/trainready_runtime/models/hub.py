"""Finds a model's files in a folder, or downloads them from the Hugging Face Hub."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, snapshot_download
from tqdm import tqdm
from transformers import CONFIG_MAPPING, PreTrainedConfig

from trainready_runtime.core import proxies
from trainready_runtime.core.errors import Failure, as_failure, describe
from trainready_runtime.models.generative import is_language_model, require_generative

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference
_NAME_HINT = "give a folder, or a Hub name such as `HuggingFaceTB/SmolLM2-135M-Instruct`"
TRUST_HINT = "read that code; if you trust it, pass `--trust-remote-code` to `train` or `export`"
_LOGIN_HINT = "log in with `trainready run -- hf auth login`, or set `HF_TOKEN`"


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    revision: str | None  # the Hub's commit


def find_model(
    name: str,
    progress: Callable[[str], None],
    *,
    trust_remote_code: bool = False,
    revision: str | None = None,
    already_trained: bool = False,
) -> ModelFiles:
    """Fetches and checks a model's small files, so that mistakes show before gigabytes are downloaded.

    A model that a run has `already_trained` on only has to load, even if it was not made to generate text.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        files = ModelFiles(name, folder, None)
    else:
        patterns = [*_SMALL_FILES, "*.py"] if trust_remote_code else _SMALL_FILES
        folder = _download(name, patterns, revision, progress)
        files = ModelFiles(name, folder, folder.name)
    _require_trainable(name, folder, trust_remote_code, already_trained)
    return files


def find_config(name: str, cache: Path) -> ModelFiles:
    """Fetches only a Hub model's `config.json`, into `cache`. That is enough to plan its memory."""
    try:
        folder = Path(hf_hub_download(name, "config.json", cache_dir=cache)).parent
    except Exception as error:
        raise _explain(name, error) from error
    _require_trainable(name, folder, trust_remote_code=False, already_trained=False)
    return ModelFiles(name, folder, folder.name)


def fetch_weights(files: ModelFiles, progress: Callable[[str], None]) -> None:
    """Downloads the weights of a Hub model, or checks that a folder has some."""
    if not files.revision and any(files.folder.glob("*.index.json")):  # an index may name its shards freely
        return
    for pattern in _WEIGHTS:
        if files.revision:
            _download(files.name, [pattern], files.revision, progress)
        if any(files.folder.glob(pattern)):
            return
    raise Failure(f"`{files.name}` has no weights that transformers can load", blame="input", hint=_NAME_HINT)


def _require_trainable(name: str, folder: Path, trust_remote_code: bool, already_trained: bool) -> None:
    def refusal(problem: str, hint: str = _NAME_HINT) -> Failure:
        return Failure(f"`{name}` {problem}", blame="input", hint=hint)

    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            hint = f"give a local copy: `trainready run -- hf download {name} --local-dir DIR`"
            if Path(name).is_dir():
                hint = "give the model that it was trained on"
            raise refusal("is an adapter, not a whole model", hint)
        raise refusal("has no `config.json`, so it is not a transformers model")
    try:
        config, _ = PreTrainedConfig.get_config_dict(folder)
    except (OSError, TypeError, ValueError) as error:
        raise refusal("has a `config.json` that cannot be read") from error
    if not already_trained:
        require_generative(name, folder, config)
    kind, code = str(config.get("model_type")), config.get("auto_map") or {}
    if trust_remote_code and "AutoModelForCausalLM" in code:
        return
    if kind not in CONFIG_MAPPING and code:
        if "AutoModelForCausalLM" not in code:
            raise refusal("needs code of its own, and that code has no causal language model")
        raise refusal("needs code of its own, which is not run unasked", TRUST_HINT)
    if not is_language_model(kind):
        raise refusal(
            f"is of type `{kind}`, which this transformers does not know as a causal language model"
        )


def _download(name: str, patterns: list[str], revision: str | None, progress: Callable[[str], None]) -> Path:
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=["*/*"],
            tqdm_class=_reporting_bar(name, progress),
        )
    except Exception as error:
        raise _explain(name, error) from error
    return Path(folder)


def _reporting_bar(name: str, progress: Callable[[str], None]) -> Any:
    """Returns a tqdm class that draws nothing, and calls `progress` when bytes have arrived."""
    reported_at = 0.0  # shared, because the Hub's client counts the same bytes on more than one bar

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            self.counts_bytes = options.get("unit") == "B"
            self.received = 0.0
            options.pop("name", None)
            super().__init__(*args, **{**options, "disable": True})

        def update(self, n: float | None = 1) -> None:
            nonlocal reported_at
            if self.counts_bytes and n and n > 0:
                self.received += n
                if time.monotonic() - reported_at >= 1:
                    reported_at = time.monotonic()
                    progress(f"downloading {name}: {self.received / 1e6:.1f} MB")

    return Bar


def _explain(name: str, error: Exception) -> Failure:
    """Turns an error of the Hub's client into a message with a hint."""
    if isinstance(error, errors.GatedRepoError):
        hint = f"accept its terms on its Hub page, then {_LOGIN_HINT}"
        return Failure(f"`{name}` is gated", blame="input", hint=hint)
    if isinstance(error, errors.HFValidationError):
        return Failure(f"`{name}` is neither a folder nor a Hub name", blame="input", hint=_NAME_HINT)
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    status = getattr(response, "status_code", None)
    answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__  # wrapped from Hub 2 on
    if type(answer) is errors.HfHubHTTPError and status == 404 and "/tree/" in answer.response.url.path:
        cause = f"the Hub has `{name}`, but does not list its files (HTTP 404), as some mirrors cannot"
        load, folder = f"t.pipeline('text-generation', '{name}', device='cpu')", name.rpartition("/")[2]
        save = f"import transformers as t; {load}.save_pretrained('{folder}')"
        hint = f'save it with `trainready run -- python -c "{save}"`, and give `--model {folder}`'
        return Failure(cause, blame="machine", hint=hint)
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        cause = f"`{name}` is not a folder, and the Hub does not have it or refuses it (HTTP {status})"
        return Failure(cause, blame="input", hint=f"check the name; for a private model, {_LOGIN_HINT}")
    if fault := proxies.first_unusable(os.environ):  # the Hub's client does not start with one
        return Failure(f"`{name}` could not be downloaded: {fault}", blame="input", hint=proxies.HINT)
    return Failure(
        f"`{name}` could not be downloaded: {describe(error.__cause__ or error)}",
        blame="machine",
        hint=as_failure(error).hint or "check the network and `HF_HUB_OFFLINE`, or give a folder",
    )
