"""Runs llama.cpp's own tools: `llama-quantize`, and the converters of the pinned release."""

from __future__ import annotations

import re
from pathlib import Path

from trainready.core import process
from trainready.core.errors import BadInput, Command, TrainreadyError
from trainready.core.home import Home
from trainready.core.process import Argv, Env, Exit
from trainready.core.reporter import Reporter
from trainready.env.store.deleting import survey
from trainready.env.store.home_layout import rules
from trainready.export.request import needs_imatrix
from trainready.export.runtime import Runtime, Show, process_error, show_nothing
from trainready.llamacpp.build import LlamaCpp
from trainready.llamacpp.source import pinned_source
from trainready.llamacpp.store import llama_lock
from trainready.packages.sources.settings import read_settings
from trainready.packages.sources.uv import Uv, index_variables
from trainready_runtime.core.protocol import MERGED_HINT
from trainready_runtime.core.storage import staged_directory

CONVERTER_PACKAGES = ("sentencepiece", "protobuf")  # what the converter needs beyond an environment


def require_type(llama: LlamaCpp, kind: str) -> None:
    """Refuses a type that this build's `llama-quantize` does not list."""
    program = llama.program("llama-quantize")
    if not program.is_file():
        hint = ("give `--type q8_0`, or adopt a whole build with ", Command("install", "--llama-cpp", "PATH"))
        raise TrainreadyError(f"the llama.cpp in {llama.folder} has no `llama-quantize`", hint=hint)
    ended = _run([program, "--help"], llama.variables(), show_nothing)
    known = re.findall(r"^ *\d+ +or +(\w+)", ended.output.lower(), re.MULTILINE)
    if not known:
        raise process_error("llama-quantize", ended)
    if kind not in known:
        raise BadInput(f"this llama.cpp has no type {kind!r}", hint=f"it has {', '.join(sorted(known))}")


def quantize(llama: LlamaCpp, model: Path, output: Path, kind: str, reporter: Reporter) -> None:
    with reporter.working(f"Quantising to {kind}") as show:
        ended = _run([llama.program("llama-quantize"), model, output, kind.upper()], llama.variables(), show)
    if ended.status:
        reporter.log(ended.output)
        if re.search("importance matrix|imatrix", ended.output):
            raise needs_imatrix(kind)
        cause = re.search(r".*(failed to|error).*", ended.output)
        if cause and not ended.signal_name:
            hint = "give `--type q8_0` or `f16`, which suit a matrix of any size"
            raise TrainreadyError(f"llama.cpp cannot make {kind} of this model", details=cause[0], hint=hint)
        raise process_error("llama-quantize", ended)


class Converter:
    """Runs llama.cpp's conversion scripts on the environment's torch, rather than the one that they pin."""

    def __init__(self, home: Home, runtime: Runtime, reporter: Reporter, model_type: str) -> None:
        self._runtime = runtime
        self._reporter = reporter
        self._model_type = model_type
        try:
            self._tree = pinned_source(home, reporter)
        except TrainreadyError as error:
            message = f"llama.cpp's converter is not available: {error.message}"
            raise TrainreadyError(
                message, details=error.details, hint=(error.advice, f"; {MERGED_HINT}")
            ) from None
        self._env = {name: value for name, value in runtime.env.items() if not name.startswith("PYTHON")}
        self._env |= {
            "PYTHONPATH": str(converter_packages(home, runtime.python, reporter)),
            "PYTHONUTF8": "1",
        }

    def require_support(self, model: str, scratch: Path) -> None:
        """Refuses an unknown architecture before gigabytes are merged. Other errors are left to `convert`."""
        arguments = [model, "--vocab-only", "--outfile", str(scratch / "vocabulary.gguf")]
        self._refuse_if_unknown(self._script("convert_hf_to_gguf.py", arguments, show_nothing))

    def convert(self, folder: str, output: Path, kind: str, *, base: str | None = None) -> None:
        """Converts a model's folder. With `base`, the folder holds an adapter, which is converted alone."""
        if base:
            self._convert("convert_lora_to_gguf.py", [folder, "--base", base], output, kind, "a model")
        else:
            self._convert("convert_hf_to_gguf.py", [folder], output, kind, "a model")

    def convert_projector(self, folder: str, output: Path, kind: str) -> None:
        """Converts a model's vision tower."""
        self._convert(
            "convert_hf_to_gguf.py", [folder, "--mmproj"], output, kind, "the vision tower of a model"
        )

    def _convert(self, script: str, inputs: list[str], output: Path, kind: str, what: str) -> None:
        arguments = [*inputs, "--outfile", str(output), "--outtype", kind]
        with self._reporter.working(f"Converting with llama.cpp's {script}") as show:
            ended = self._script(script, arguments, show)
        self._refuse_if_unknown(ended, what)
        if ended.signal_name:
            raise process_error("llama.cpp's converter", ended)
        if ended.status or not output.is_file():
            message = f"llama.cpp's converter failed on this `{self._model_type}` model"
            raise TrainreadyError(message, details=ended.last_line, hint=MERGED_HINT)

    def _script(self, name: str, arguments: list[str], show: Show) -> Exit:
        ended = _run([self._runtime.python, "-s", self._tree / name, *arguments], self._env, show)
        if not ended.ok:
            self._reporter.log(ended.output)
        return ended

    def _refuse_if_unknown(self, ended: Exit, what: str = "a model") -> None:
        if ended.status and re.search(r"Model \S+ is not supported", ended.output):
            raise BadInput(f"llama.cpp cannot convert {what} of type `{self._model_type}`", hint=MERGED_HINT)


def converter_packages(home: Home, python: Path, reporter: Reporter) -> Path:
    """Installs the converter's extra packages outside the environment, and returns their folder.

    Each generation gets its own copy, since it may have another Python.
    """
    folder = home.llama / "converter" / python.parents[1].name
    with llama_lock(home, reporter):
        if not folder.is_dir():
            survey(folder.parent, rules(home)[home.llama]).delete()
            settings = read_settings()
            options = ["--no-deps", "--only-binary", ":all:"]
            if settings.no_index:
                options.append("--no-index")
            with (
                reporter.working(f"Fetching {' and '.join(CONVERTER_PACKAGES)} for the converter"),
                staged_directory(folder) as staging,
            ):
                argv = ["--python", str(python), "--target", str(staging), *options, *CONVERTER_PACKAGES]
                Uv(home, settings, reporter).run("pip", "install", *argv, env=index_variables(settings))
    return folder


def _run(argv: Argv, env: Env, show: Show) -> Exit:
    return process.stream(argv, lambda line: show(line.strip()[:80]), env=env)
