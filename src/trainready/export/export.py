"""Exports a model: writes it to a staging folder, compares it with the trained model, then renames it."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import Struct

from trainready.core import receipts
from trainready.core.errors import TrainreadyError
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.core.text import download_size
from trainready.export import parity, replacing, runtime, staging, tools
from trainready.export.card import model_card
from trainready.export.reporter import ExportReporter
from trainready.export.request import BITS, ExportRequest
from trainready.export.runtime import Runtime
from trainready.llamacpp import provide
from trainready.llamacpp.build import LlamaCpp
from trainready_runtime.core.ownership import files_in
from trainready_runtime.core.protocol import Comparison

_MAX_METADATA_BYTES = 50 * 10**6  # a large vocabulary
_COMPARING = "Comparing it with the trained model"


class ParityCheck(Struct, frozen=True):
    """How closely the export's logits match the trained model's."""

    loaded_by: str  # `llama.cpp`, `transformers`, or `gguf` for the Python package
    positions: int
    same_tokens: int
    deviation: float
    tolerance: float


class Exported(Struct, frozen=True):
    """The result of an export, as `export --json` prints it."""

    output: str
    kind: str
    type: str | None
    bytes: int
    modelfile: str | None
    check: ParityCheck
    url: str | None
    warnings: list[str]


def export(request: ExportRequest, home: Home, reporter: Reporter) -> Exported:
    """Carries out the request. The output is replaced only once the new export has passed its check."""
    reporter = ExportReporter(reporter)
    source = request.source
    with staging.staging_folder(request.output) as work, reporter.warning_on_stall():
        replacing.require_free(request)
        if source.warning:
            reporter.warn(source.warning)
        if source.run and source.run.status != "finished" and not source.is_checkpoint:
            reporter.warn("the run has gone on since it saved this result; its checkpoints are newer")
        with runtime.started(home, reporter) as connection:
            return _Export(request, home, reporter, connection, work, request.type).run()


@dataclass
class _Export:
    request: ExportRequest
    home: Home
    reporter: ExportReporter
    runtime: Runtime
    work: Path  # the staging folder
    type: str | None
    model: dict[str, Any] = field(init=False)  # the runtime's description of the source
    tolerance: float = field(init=False)
    loaded_by: str = "transformers"

    @property
    def staged(self) -> Path:
        """The export, before it is renamed to its output."""
        return self.work / ("export" if self.request.is_folder else "export.gguf")

    @property
    def adapter_only(self) -> bool:
        """Whether the export is a GGUF adapter, for which a base model is written only to test it."""
        return self.request.format == "gguf-adapter"

    def run(self) -> Exported:
        request = self.request
        with self._stage(f"Reading {request.source.title}") as steps:
            self.model = steps.open(request.source.parts)
        repository = self.runtime.repository(request.repository) if request.repository else None
        comparison = self._write_folder() if request.is_folder else self._write_gguf()
        card = model_card(request, comparison, repository, self.model["model_class"])
        files = self._publish_folder(card) if request.is_folder else self._publish_gguf()
        check = ParityCheck(
            loaded_by=self.loaded_by,
            positions=comparison["positions"],
            same_tokens=comparison["same_tokens"],
            deviation=comparison["deviation"],
            tolerance=self.tolerance,
        )
        return Exported(
            output=str(request.output),
            kind=request.format,
            type=self.type,
            bytes=sum(path.stat().st_size for path in files.values()),
            modelfile=str(request.modelfile) if request.modelfile else None,
            check=check,
            url=self._push(repository, files, card) if repository else None,
            warnings=self.reporter.warnings,
        )

    def _publish_folder(self, card: str) -> dict[str, Path]:
        """Moves the staged folder to the output, and returns its files by name."""
        request = self.request
        (self.staged / "README.md").write_text(card, encoding="utf-8")
        names = files_in(self.staged)
        base_fingerprint = request.source.base_fingerprint if request.format == "adapter" else None
        receipts.write(self.staged / receipts.IN_FOLDER, names, base_fingerprint)
        replacing.require_free(request)  # again, since an hour may have passed
        staging.publish(self.staged, request.output)
        return {name: request.output / name for name in names}

    def _publish_gguf(self) -> dict[str, Path]:
        """Moves the GGUF file and its Modelfile to the output, and returns them by name.

        A Modelfile that the user wrote or edited is kept, since it still names the right file.
        """
        request = self.request
        staged_by_target = {request.output: self.staged}
        if request.modelfile:
            text = self.runtime.modelfile(request.output.name).encode()
            if replacing.may_write_modelfile(request, text):
                (self.work / "Modelfile").write_bytes(text)
                staged_by_target[request.modelfile] = self.work / "Modelfile"
            else:
                self.reporter.warn(
                    f"{request.modelfile} is kept, since it was edited or is not ours; "
                    "to get a new one, move it away and export again"
                )
        replacing.require_free(request)
        for target, staged in staged_by_target.items():
            staging.publish(staged, target)
        files = {target.name: target for target in staged_by_target}
        receipts.write(receipts.beside(request.output), files)
        return files

    def _write_folder(self) -> Comparison:
        """Writes and checks an adapter or merged weights. If 16 bits lose the adapter, retries as f32."""
        self.staged.mkdir()
        if self.request.format == "adapter":
            stored = Path(self.request.source.parts["adapter"] or "").glob("adapter_model.*")
            self._require_disk_space(0, sum(path.stat().st_size for path in stored))
            with self._stage("Writing the adapter") as steps:
                steps.write_adapter(self.staged)
        else:
            self._require_disk_space(BITS.get(self.type or "", self.model["bits"]))
            with self._stage("Writing the weights") as steps:
                steps.write_merged(self.staged, self.type)
        with self._stage(_COMPARING) as steps:
            comparison = steps.compare_folder(self.staged)
        try:
            return self._require_parity(comparison, self.type)
        except parity.AdapterLost:
            if self.type or self.request.format == "adapter":
                raise
        self.reporter.warn(
            "the adapter's change is too small for 16 bits to hold, so the weights are written as f32"
        )
        shutil.rmtree(self.staged)
        self.type = "f32"
        return self._write_folder()

    def _write_gguf(self) -> Comparison:
        """Writes and checks a GGUF model or adapter.

        A type that needs llama-quantize is made from an f16 file, which is checked first: the rounding of
        the quantised file could hide a wrong conversion. An adapter is checked on a q8_0 base model.
        """
        assert self.type
        needs_quantize = self.type not in BITS
        needs_converter = bool(self.model["why_converter"])
        if self.adapter_only:
            model_file, model_type = self.work / "whole.gguf", "q8_0"
        elif needs_quantize:
            model_file, model_type = self.work / "whole.gguf", "f16"
        else:
            model_file, model_type = self.staged, self.type

        bits = BITS[model_type]
        if model_file != self.staged:
            bits += BITS["q8_0"]
        if needs_converter:
            bits += self.model["bits"]
        self._require_disk_space(bits)

        llama: LlamaCpp | None
        if self.adapter_only or needs_quantize or needs_converter:
            llama = provide.require_llama(self.home, self.reporter)
            if needs_quantize:
                tools.require_type(llama, self.type)
        else:
            llama = provide.local_llama(self.home, self.reporter)

        self._convert(model_file, model_type)
        if not llama:
            return self._check_without_llama(model_file, model_type)
        self.loaded_by = "llama.cpp"
        try:
            comparison = self._check_in_llama(llama, model_file, model_type)
        except parity.Deviates:
            if model_type != "q8_0" or not self.model["has_experts"]:
                raise
            comparison = self._check_through_f16(llama, model_file)
        if needs_quantize:
            tools.quantize(llama, model_file, self.staged, self.type, self.reporter)
            model_file.unlink()
            comparison = self._check_in_llama(llama, self.staged, self.type, lossy=True)
        return comparison

    def _check_through_f16(self, llama: LlamaCpp, q8_file: Path) -> Comparison:
        """Checks a mixture of experts as the smaller types are checked: the conversion, then the rounding.

        Rounding makes a router choose other experts now and then, which can look like a wrong conversion.
        """
        self.reporter.say(
            "Rounding to q8_0 changes this model's answers, so the conversion is checked in f16"
        )
        self._require_disk_space(BITS["f16"] + (self.model["bits"] if self.model["why_converter"] else 0))
        f16_file = self.work / "f16.gguf"
        self._convert(f16_file, "f16")
        comparison = self._check_in_llama(llama, f16_file, "f16")
        f16_file.unlink()
        if self.adapter_only:  # the q8_0 file was only a base to test on
            return comparison
        return self._check_in_llama(llama, q8_file, "q8_0", lossy=True)

    def _convert(self, model_file: Path, kind: str) -> None:
        if self.model["why_converter"]:
            self._write_with_converter(model_file, kind)
        else:
            self._write_with_runtime(model_file, kind)

    def _write_with_runtime(self, model_file: Path, kind: str) -> None:
        name = self.request.source.name
        title = f"Writing the model as {kind}"
        if self.adapter_only:
            title = "Writing the base model, to test the adapter on"
            with self._stage("Writing the adapter") as steps:
                steps.write_gguf_adapter(self.staged, str(self.type), name)
        with self._stage(title) as steps:
            steps.write_gguf(model_file, kind, name, base=self.adapter_only)

    def _write_with_converter(self, model_file: Path, kind: str) -> None:
        self.reporter.say(f"Using llama.cpp's own converter, because {self.model['why_converter']}")
        converter = tools.Converter(self.home, self.runtime, self.reporter, self.model["model_type"])
        converter.require_support(self.model["folder"], self.work)
        merged = self.work / "merged"
        merged.mkdir()
        with self._stage("Writing the weights") as steps:
            steps.write_merged(merged, None, base=self.adapter_only)
        if self.adapter_only:
            converter.convert(str(self.request.source.folder), self.staged, str(self.type), base=str(merged))
        converter.convert(str(merged), model_file, kind)
        shutil.rmtree(merged)

    def _check_without_llama(self, model_file: Path, kind: str) -> Comparison:
        self.loaded_by = "gguf"
        self.reporter.warn(
            "llama.cpp has not loaded this file, since no working build is installed: its weights were "
            "read back and compared, but not its vocabulary or its chat template; "
            "`trainready install --with llama-cpp` gets one"
        )
        with self._stage(_COMPARING) as steps:
            comparison = steps.compare_gguf(model_file)
        return self._require_parity(comparison, kind)

    def _check_in_llama(
        self, llama: LlamaCpp, model_file: Path, kind: str, *, lossy: bool = False
    ) -> Comparison:
        adapter = self.staged if self.adapter_only else None
        with self.reporter.working(f"Comparing {kind} in llama.cpp with the trained model"):
            replies, warnings = parity.query_server(llama, model_file, adapter, self.runtime.questions())
            comparison = self.runtime.compare(replies)
        return self._require_parity(comparison, kind, warnings, lossy=lossy)

    def _require_parity(
        self, comparison: Comparison, kind: str | None, warnings: Sequence[str] = (), *, lossy: bool = False
    ) -> Comparison:
        self.reporter.log(f"{kind}: {comparison}")
        self.tolerance = parity.tolerance_of(kind, lossy=lossy)
        for warning in (*warnings, *parity.require_parity(comparison, kind, lossy=lossy)):
            self.reporter.warn(warning)
        return comparison

    def _push(self, repository: str, files: dict[str, Path], card: str) -> str:
        size = download_size(sum(path.stat().st_size for path in files.values()))
        try:
            with self._stage(f"Pushing {size} to {repository}") as steps:
                return steps.push(repository, files, card, public=self.request.public)
        except TrainreadyError as error:
            output = self.request.output
            error.add_details(f"The export is in {output}, and `trainready run -- hf upload` can send it.")
            raise

    def _require_disk_space(self, bits_per_parameter: float, more_bytes: int = 0) -> None:
        parameters = self.model["parameters"]
        needed = parameters * bits_per_parameter / 8 + more_bytes + min(_MAX_METADATA_BYTES, parameters)
        free = shutil.disk_usage(self.work).free
        if free < needed:
            sizes = f"{download_size(needed)} needed, {download_size(free)} free"
            hint = f"free some space, or {replacing.ANOTHER_PLACE}"
            raise TrainreadyError(
                f"not enough disk space in {self.request.output.parent}: {sizes}", hint=hint
            )

    @contextmanager
    def _stage(self, title: str) -> Iterator[Runtime]:
        """Shows `title` during the block, with the progress of the steps that run in it."""
        with self.reporter.working(title) as show:
            yield self.runtime.showing(show)
