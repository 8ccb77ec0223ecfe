"""Carries an order out: write beside the output, compare with the trained model, then rename."""

from __future__ import annotations

import shutil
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
from trainready.export.reporter import Watcher
from trainready.export.request import BITS, ExportRequest
from trainready.export.server_check import try_out
from trainready.llamacpp import provide
from trainready.llamacpp.build import LlamaCpp
from trainready_runtime.core.ownership import files_in
from trainready_runtime.core.protocol import Comparison

_BESIDES_WEIGHTS = 50 * 10**6  # a large vocabulary


class ParityCheck(Struct, frozen=True):
    loaded_by: str  # `llama.cpp`, `transformers`, or `gguf` for the Python package
    positions: int
    same_tokens: int
    deviation: float
    tolerance: float


class Exported(Struct, frozen=True):
    output: str
    kind: str
    type: str | None
    bytes: int
    modelfile: str | None
    check: ParityCheck
    url: str | None
    warnings: list[str]


def export(order: ExportRequest, home: Home, reporter: Reporter) -> Exported:
    watcher = Watcher(reporter)
    with staging.drafting(order.output) as work, watcher.watching():
        replacing.require_free(order)
        if order.source.warning:
            watcher.warn(order.source.warning)
        if (run := order.source.run) and run.status != "finished" and not order.source.is_checkpoint:
            watcher.warn("the run has gone on since it saved this result; its checkpoints are newer")
        with runtime.started(home, watcher) as started:
            return _Export(order, home, watcher, started, work, order.type).run()


@dataclass
class _Export:
    order: ExportRequest
    home: Home
    reporter: Watcher
    runtime: runtime.Runtime
    work: Path
    type: str | None
    model: dict[str, Any] = field(init=False)
    tolerance: float = field(init=False)
    loaded_by: str = "transformers"

    @property
    def made(self) -> Path:
        return self.work / ("export" if self.order.is_folder else "export.gguf")

    def run(self) -> Exported:
        order = self.order
        self.model = self._do(
            f"Reading {order.source.folder or order.source.name}", "open", source=order.source.parts
        )
        repository = order.repository and self.runtime.ask("repository", name=order.repository)
        comparison = self._folder() if order.is_folder else self._gguf()
        card = model_card(order, comparison, repository, self.model["model_class"])
        if order.is_folder:
            (self.made / "README.md").write_text(card, encoding="utf-8")
        files = self._publish_folder() if order.is_folder else self._publish_gguf()
        check = ParityCheck(
            self.loaded_by, comparison["positions"], comparison["same_tokens"], comparison["deviation"],
            self.tolerance,
        )  # fmt: skip
        return Exported(
            output=str(order.output),
            kind=order.format,
            type=self.type,
            bytes=sum(path.stat().st_size for path in files.values()),
            modelfile=str(order.modelfile) if order.modelfile else None,
            check=check,
            url=self._push(repository, files, card) if repository else None,
            warnings=self.reporter.warnings,
        )

    def _publish_folder(self) -> dict[str, Path]:
        """Puts the export in its place, and returns its files by name."""
        names = files_in(self.made)
        base = self.order.source.base_fingerprint if self.order.format == "adapter" else None
        receipts.write(self.made / receipts.IN_FOLDER, names, base)
        replacing.require_free(self.order)  # it may have been an hour
        staging.publish(self.made, self.order.output)
        return {name: self.order.output / name for name in names}

    def _publish_gguf(self) -> dict[str, Path]:
        """Likewise. A Modelfile of the user's stays, since it still names the right file."""
        order = self.order
        drafts = {order.output: self.made}
        if order.modelfile:
            text = self.runtime.ask("modelfile", file=order.output.name).encode()
            if replacing.may_write_modelfile(order, text):
                drafts[order.modelfile] = self.work / "Modelfile"
                drafts[order.modelfile].write_bytes(text)
            else:
                self.reporter.warn(
                    f"{order.modelfile} is kept, since it was edited or is not ours; "
                    "to get a new one, move it away and export again"
                )
        replacing.require_free(order)
        for place, made in drafts.items():
            staging.publish(made, place)
        files = {place.name: place for place in drafts}
        receipts.write(receipts.beside(order.output), files)
        return files

    def _folder(self) -> Comparison:
        self.made.mkdir()
        if self.order.format == "adapter":
            stored = Path(self.order.source.parts["adapter"] or "").glob("adapter_model.*")
            self._require_room(0, sum(path.stat().st_size for path in stored))
            self._do("Writing the adapter", "write_adapter", folder=str(self.made))
        else:
            self._require_room(BITS.get(self.type or "", self.model["bits"]))
            self._do("Writing the weights", "write_merged", folder=str(self.made), kind=self.type)
        comparison = self._do("Comparing it with the trained model", "compare_folder", folder=str(self.made))
        try:
            return self._judged(comparison, self.type)
        except parity.AdapterLost:
            if self.type or self.order.format == "adapter":
                raise
        self.reporter.warn(
            "the adapter's change is too small for 16 bits to hold, so the weights are written as f32"
        )
        shutil.rmtree(self.made)
        self.type = "f32"
        return self._folder()

    def _gguf(self) -> Comparison:
        """A lossy type is made from an f16 file, which proves the conversion as the lossy one could not."""
        assert self.type
        alone, lossy, foreign = (
            self.order.format == "gguf-adapter",
            self.type not in BITS,
            self.model["foreign"],
        )
        first = "q8_0" if alone else "f16" if lossy else self.type
        self._require_room(BITS[first] + (lossy or alone) * BITS["q8_0"] + bool(foreign) * self.model["bits"])
        get = provide.require_llama if alone or lossy or foreign else provide.llama_at_hand
        llama = get(self.home, self.reporter)
        if llama and lossy:
            tools.require_type(llama, self.type)
        whole = self.work / "whole.gguf" if alone or lossy else self.made
        if foreign:
            self._convert(whole, first, alone=alone)
        else:
            name = self.order.source.name
            if alone:
                self._do(
                    "Writing the adapter",
                    "write_gguf_adapter",
                    path=str(self.made),
                    kind=self.type,
                    name=name,
                )
            doing = "Writing the base model, to try it on" if alone else f"Writing the model as {first}"
            self._do(doing, "write_gguf", path=str(whole), kind=first, name=name, base=alone)

        if not llama:
            self.loaded_by = "gguf"
            self.reporter.warn(
                "llama.cpp has not loaded this file, since no working build is installed: its weights were "
                "read back and compared, but not its vocabulary or its chat template; "
                "`trainready install --with llama-cpp` gets one"
            )
            return self._judged(
                self._do("Comparing it with the trained model", "compare_gguf", path=str(whole)), first
            )
        self.loaded_by = "llama.cpp"
        comparison = self._tried(llama, whole, first, self.made if alone else None)
        if lossy:
            tools.quantize(llama, whole, self.made, self.type, self.reporter)
            whole.unlink()
            comparison = self._tried(llama, self.made, self.type)
        return comparison

    def _convert(self, whole: Path, kind: str, *, alone: bool) -> None:
        self.reporter.say(f"This takes llama.cpp's own converter, as {self.model['foreign']}")
        converter = tools.Converter(self.home, self.runtime, self.reporter, self.model["model_type"])
        converter.require_support(self.model["folder"], self.work)
        (merged := self.work / "merged").mkdir()
        self._do("Writing the weights", "write_merged", folder=str(merged), kind=None, base=alone)
        if alone:
            converter.convert(str(self.order.source.folder), self.made, str(self.type), base=str(merged))
        converter.convert(str(merged), whole, kind)
        shutil.rmtree(merged)

    def _tried(self, llama: LlamaCpp, model: Path, kind: str, adapter: Path | None = None) -> Comparison:
        with self.reporter.working(f"Comparing {kind} in llama.cpp with the trained model"):
            replies, warnings = try_out(llama, model, adapter, self.runtime.ask("questions"))
            comparison = self.runtime.ask("compare", replies=replies)
        return self._judged(comparison, kind, warnings)

    def _judged(
        self, comparison: Comparison, kind: str | None, warnings: list[str] | None = None
    ) -> Comparison:
        self.reporter.log(f"{kind}: {comparison}")
        self.tolerance = parity.tolerance_of(kind)
        for warning in (*(warnings or ()), *parity.judge(comparison, kind)):
            self.reporter.warn(warning)
        return comparison

    def _push(self, repository: str, files: dict[str, Path], card: str) -> str:
        names = {name: str(path) for name, path in files.items()}
        size = download_size(sum(path.stat().st_size for path in files.values()))
        arguments = {"name": repository, "files": names, "card": card, "public": self.order.public}
        try:
            return str(self._do(f"Pushing {size} to {repository}", "push", **arguments))
        except TrainreadyError as error:
            error.details = (
                f"The export is in {self.order.output}, and `trainready run -- hf upload` can send it."
            )
            raise

    def _require_room(self, bits: float, more: int = 0) -> None:
        needed = self.model["parameters"] * bits / 8 + more + min(_BESIDES_WEIGHTS, self.model["parameters"])
        if (free := shutil.disk_usage(self.work).free) < needed:
            sizes = f"{download_size(needed)} needed, {download_size(free)} free"
            hint = f"free some space, or {replacing.ANOTHER_PLACE}"
            raise TrainreadyError(f"not enough disk space in {self.order.output.parent}: {sizes}", hint=hint)

    def _do(self, doing: str, step: str, /, **arguments: Any) -> Any:
        with self.reporter.working(doing) as show:
            return self.runtime.ask(step, show, **arguments)
