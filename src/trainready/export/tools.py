"""llama.cpp's own tools: `llama-quantize`, and the pinned release's converters."""

from __future__ import annotations

import re
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from trainready.core import documents
from trainready.core.errors import BadInput, TrainreadyError
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.env.store.deleting import survey
from trainready.env.store.home_layout import rules
from trainready.env.verify.child import Ending
from trainready.export.request import needs_imatrix
from trainready.export.runtime import Runtime, death
from trainready.llamacpp.build import LlamaCpp
from trainready.llamacpp.locking import taking_turns
from trainready.llamacpp.source import pinned_source
from trainready.packages.sources.settings import read_settings
from trainready.packages.sources.uv import Uv, index_variables
from trainready_runtime.core.protocol import MERGED_HINT

CONVERTER_PACKAGES = ("sentencepiece", "protobuf")  # all that it needs and an environment lacks

Show = Callable[[str], None]


def require_type(llama: LlamaCpp, kind: str) -> None:
    program = llama.program("llama-quantize")
    if not program.is_file():
        hint = "give `--type q8_0`, or adopt a whole build with `trainready install --llama-cpp PATH`"
        raise TrainreadyError(f"the llama.cpp in {llama.folder} has no `llama-quantize`", hint=hint)
    ending = _run([program, "--help"], llama.variables(), lambda _: None)
    if not (known := re.findall(r"^ *\d+ +or +(\w+)", ending.output.lower(), re.MULTILINE)):
        raise death("llama-quantize", ending)
    if kind not in known:
        raise BadInput(f"this llama.cpp has no type {kind!r}", hint=f"it has {', '.join(sorted(known))}")


def quantize(llama: LlamaCpp, model: Path, output: Path, kind: str, reporter: Reporter) -> None:
    with reporter.working(f"Quantising to {kind}") as show:
        ending = _run([llama.program("llama-quantize"), model, output, kind.upper()], llama.variables(), show)
    if ending.status:
        reporter.log(ending.output)
        if re.search("importance matrix|imatrix", ending.output):
            raise needs_imatrix(kind)
        if not ending.signal_name and (cause := re.search(r".*(failed to|error).*", ending.output)):
            hint = "give `--type q8_0` or `f16`, which suit a matrix of any size"
            raise TrainreadyError(f"llama.cpp cannot make {kind} of this model", details=cause[0], hint=hint)
        raise death("llama-quantize", ending)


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
        self._refuse_if_unknown(self._script("convert_hf_to_gguf.py", arguments, lambda _: None))

    def convert(self, folder: str, output: Path, kind: str, *, base: str | None = None) -> None:
        """With `base`, the folder holds an adapter, which is converted alone."""
        script = "convert_lora_to_gguf.py" if base else "convert_hf_to_gguf.py"
        arguments = [folder, "--outfile", str(output), "--outtype", kind, *(["--base", base] if base else [])]
        with self._reporter.working(f"Converting with llama.cpp's {script}") as show:
            ending = self._script(script, arguments, show)
        self._refuse_if_unknown(ending)
        if ending.signal_name:
            raise death("llama.cpp's converter", ending)
        if ending.status or not output.is_file():
            message = f"llama.cpp's converter failed on this `{self._model_type}` model"
            raise TrainreadyError(message, details=ending.last_line, hint=MERGED_HINT)

    def _script(self, name: str, arguments: list[str], show: Show) -> Ending:
        ending = _run([self._runtime.python, "-s", self._tree / name, *arguments], self._env, show)
        self._reporter.log(ending.output if ending.status else "")
        return ending

    def _refuse_if_unknown(self, ending: Ending) -> None:
        if ending.status and re.search(r"Model \S+ is not supported", ending.output):
            raise BadInput(f"llama.cpp cannot convert a model of type `{self._model_type}`", hint=MERGED_HINT)


def converter_packages(home: Home, python: Path, reporter: Reporter) -> Path:
    """Beside the environment and not in it; anew for each environment, whose Python may be another."""
    folder = home.llama / "converter" / python.parents[1].name
    with taking_turns(home, reporter):
        if not folder.is_dir():
            survey(folder.parent, rules(home)[home.llama]).delete()
            draft, settings = folder.with_name("partial"), read_settings()
            with reporter.working(f"Fetching {' and '.join(CONVERTER_PACKAGES)} for the converter"):
                Uv(home, settings, reporter).run(
                    "pip", "install", "--python", python, "--target", draft, "--no-deps",
                    "--only-binary", ":all:", *["--no-index"] * settings.no_index, *CONVERTER_PACKAGES,
                    env=index_variables(settings),
                )  # fmt: skip
            documents.rename(draft, folder)
    return folder


def _run(command: Sequence[str | Path], env: Mapping[str, str], show: Show) -> Ending:
    lines: deque[str] = deque(maxlen=200)
    with subprocess.Popen(
        command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        encoding="utf-8", errors="replace",
    ) as child:  # fmt: skip
        try:
            for line in child.stdout or ():
                lines.append(line)
                show(line.strip()[:80])
        except BaseException:
            child.kill()
            raise
    return Ending(child.returncode, "".join(lines))
