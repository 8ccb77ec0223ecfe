"""llama.cpp's own tools: `llama-quantize`, and the pinned release's converters."""

from __future__ import annotations

import re
from pathlib import Path

from trainready.core import process
from trainready.core.errors import BadInput, TrainreadyError
from trainready.core.home import Home
from trainready.core.process import Argv, Env, Exit
from trainready.core.reporter import Reporter
from trainready.env.store.deleting import survey
from trainready.env.store.home_layout import rules
from trainready.export.request import needs_imatrix
from trainready.export.runtime import Runtime, Show, process_error, show_nothing
from trainready.llamacpp.build import LlamaCpp
from trainready.llamacpp.locking import taking_turns
from trainready.llamacpp.source import pinned_source
from trainready.packages.sources.settings import read_settings
from trainready.packages.sources.uv import Uv, index_variables
from trainready_runtime.core.protocol import MERGED_HINT
from trainready_runtime.core.storage import staged_directory

CONVERTER_PACKAGES = ("sentencepiece", "protobuf")  # all that it needs and an environment lacks


def require_type(llama: LlamaCpp, kind: str) -> None:
    program = llama.program("llama-quantize")
    if not program.is_file():
        hint = "give `--type q8_0`, or adopt a whole build with `trainready install --llama-cpp PATH`"
        raise TrainreadyError(f"the llama.cpp in {llama.folder} has no `llama-quantize`", hint=hint)
    ended = _run([program, "--help"], llama.variables(), show_nothing)
    if not (known := re.findall(r"^ *\d+ +or +(\w+)", ended.output.lower(), re.MULTILINE)):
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
        if not ended.signal_name and (cause := re.search(r".*(failed to|error).*", ended.output)):
            hint = "give `--type q8_0` or `f16`, which suit a matrix of any size"
            raise TrainreadyError(f"llama.cpp cannot make {kind} of this model", details=cause[0], hint=hint)
        raise process_error("llama-quantize", ended)


class Converter:
    """It runs on the environment's torch. Its own list of requirements, which pins another, is not read."""

    def __init__(self, home: Home, runtime: Runtime, reporter: Reporter, model_type: str) -> None:
        self._runtime, self._reporter, self._model_type = runtime, reporter, model_type
        try:
            self._tree = pinned_source(home, reporter)
        except TrainreadyError as error:
            message = f"llama.cpp's converter cannot be had: {error.message}"
            raise TrainreadyError(
                message, details=error.details, hint=f"{error.hint}; {MERGED_HINT}"
            ) from None
        self._env = {name: value for name, value in runtime.env.items() if not name.startswith("PYTHON")}
        self._env |= {
            "PYTHONPATH": str(converter_packages(home, runtime.python, reporter)),
            "PYTHONUTF8": "1",
        }

    def require_support(self, model: str, scratch: Path) -> None:
        """Before gigabytes are merged for it. Any other trouble is for the real conversion to meet."""
        arguments = [model, "--vocab-only", "--outfile", str(scratch / "vocabulary.gguf")]
        self._refuse_if_unknown(self._script("convert_hf_to_gguf.py", arguments, show_nothing))

    def convert(self, folder: str, output: Path, kind: str, *, base: str | None = None) -> None:
        """With `base`, the folder holds an adapter, which is converted alone."""
        script = "convert_lora_to_gguf.py" if base else "convert_hf_to_gguf.py"
        arguments = [folder, "--outfile", str(output), "--outtype", kind, *(["--base", base] if base else [])]
        with self._reporter.working(f"Converting with llama.cpp's {script}") as show:
            ended = self._script(script, arguments, show)
        self._refuse_if_unknown(ended)
        if ended.signal_name:
            raise process_error("llama.cpp's converter", ended)
        if ended.status or not output.is_file():
            message = f"llama.cpp's converter failed on this `{self._model_type}` model"
            raise TrainreadyError(message, details=ended.last_line, hint=MERGED_HINT)

    def _script(self, name: str, arguments: list[str], show: Show) -> Exit:
        ended = _run([self._runtime.python, "-s", self._tree / name, *arguments], self._env, show)
        self._reporter.log(ended.output if ended.status else "")
        return ended

    def _refuse_if_unknown(self, ended: Exit) -> None:
        if ended.status and re.search(r"Model \S+ is not supported", ended.output):
            raise BadInput(f"llama.cpp cannot convert a model of type `{self._model_type}`", hint=MERGED_HINT)


def converter_packages(home: Home, python: Path, reporter: Reporter) -> Path:
    """Beside the environment and not in it; anew for each environment, whose Python may be another."""
    folder = home.llama / "converter" / python.parents[1].name
    with taking_turns(home, reporter):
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
