"""Writes a GGUF model or adapter and its projector into the staging folder, and checks them."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from trainready.core.errors import TrainreadyError
from trainready.export import image_parity, parity, tools
from trainready.export.job import COMPARING, COMPARING_ON_IMAGE, Job
from trainready.export.parity import ParityCheck
from trainready.export.projector import ProjectorPlan, offer_text_only, projector_type, text_only
from trainready.export.request import BITS
from trainready.llamacpp import provide
from trainready.llamacpp.build import LlamaCpp


class GgufWriter:
    def __init__(self, job: Job, plan: ProjectorPlan) -> None:
        self._job, self._plan = job, plan
        self._type = str(job.type)
        # For a GGUF adapter, a base model is written only to test it on.
        self._adapter_only = job.request.format == "gguf-adapter"
        self._merged: dict[bool, Path] = {}  # the converter's input, by whether it is the base model
        self.projector = job.work / "mmproj-export.gguf" if plan.wanted else None  # None once it has failed

    def write(self) -> None:
        """A type that needs llama-quantize is made from an f16 file, which is checked first.

        The rounding of the quantised file could hide a wrong conversion. An adapter is checked on a q8_0
        base model.
        """
        job = self._job
        needs_quantize = self._type not in BITS
        if self._adapter_only:
            model_file, model_type = job.work / "whole.gguf", "q8_0"
        elif needs_quantize:
            model_file, model_type = job.work / "whole.gguf", "f16"
        else:
            model_file, model_type = job.staged, self._type
        self._require_disk_space(BITS[model_type] + (0 if model_file == job.staged else BITS["q8_0"]))

        llama: LlamaCpp | None
        if self._adapter_only or needs_quantize or self._needs_converter:
            llama = provide.require_llama(job.home, job.reporter)
            if needs_quantize:
                tools.require_type(llama, self._type)
        else:
            llama = provide.local_llama(job.home, job.reporter)

        self._convert(model_file, model_type, with_projector=True)
        if not llama:
            self._check_without_llama(model_file, model_type)
            return
        self._check_conversion(llama, model_file, model_type)
        if needs_quantize:
            tools.quantize(llama, model_file, job.staged, self._type, job.reporter)
            model_file.unlink()
            self._check_in_llama(llama, job.staged, self._type, lossy=True)

    @property
    def _needs_converter(self) -> bool:
        return bool(self._job.model["why_converter"] or self._plan.why_converter)

    def _require_disk_space(self, bits: float) -> None:
        model, tower_bytes = self._job.model, 0.0
        if self.projector:
            tower_bytes = model["vision"]["parameters"] * BITS[projector_type(self._type)] / 8
        self._job.require_disk_space(bits + (model["bits"] if self._needs_converter else 0), tower_bytes)

    def _check_conversion(self, llama: LlamaCpp, model_file: Path, kind: str) -> None:
        """Checks the file on text and on an image. Where q8_0's rounding may be the fault, f16 decides."""
        is_rounded = kind == "q8_0"
        # Rounding may make a router choose other experts. Under an adapter, the rounded file is not exported.
        may_retry = is_rounded and (self._job.model["has_experts"] or self._adapter_only)
        try:
            self._check_in_llama(llama, model_file, kind)
            # Once the text has passed, the image is a check of the projector, which is never rounded.
            may_retry = may_retry or (is_rounded and self._plan.required)
            self._check_image_in_llama(llama, model_file, kind, retried=may_retry)
        except parity.Deviates:
            if not may_retry:
                raise
            self._check_through_f16(llama, model_file)

    def _check_through_f16(self, llama: LlamaCpp, q8_file: Path) -> None:
        """Checks q8_0 as the smaller types are checked: the conversion, then the rounding."""
        job = self._job
        job.reporter.say("Rounding to q8_0 changes this model's answers, so the conversion is checked in f16")
        job.require_disk_space(BITS["f16"] + (job.model["bits"] if job.model["why_converter"] else 0))
        f16_file = job.work / "f16.gguf"
        self._convert(f16_file, "f16", with_projector=False)
        self._check_in_llama(llama, f16_file, "f16")
        self._check_image_in_llama(llama, f16_file, "f16")
        f16_file.unlink()
        if not self._adapter_only:  # else the q8_0 file was only a base to test on
            self._check_in_llama(llama, q8_file, "q8_0", lossy=True)

    def _convert(self, model_file: Path, kind: str, *, with_projector: bool) -> None:
        if self._job.model["why_converter"]:
            self._write_with_converter(model_file, kind)
        else:
            self._write_with_runtime(model_file, kind)
        if self.projector and with_projector:
            with self._projector_errors():
                self._write_projector(self.projector)
        while self._merged:
            shutil.rmtree(self._merged.popitem()[1])

    def _write_with_runtime(self, model_file: Path, kind: str) -> None:
        job = self._job
        name, title = job.request.source.name, f"Writing the model as {kind}"
        if self._adapter_only:
            title = "Writing the base model, to test the adapter on"
            with job.stage("Writing the adapter") as steps:
                steps.write_gguf_adapter(job.staged, self._type, name)
        with job.stage(title) as steps:
            steps.write_gguf(model_file, kind, name, base=self._adapter_only)

    def _write_with_converter(self, model_file: Path, kind: str) -> None:
        job = self._job
        job.reporter.say(f"Using llama.cpp's own converter, because {job.model['why_converter']}")
        self._converter.require_support(job.model["folder"], job.work)
        merged = str(self._merged_folder(base=self._adapter_only))
        if self._adapter_only:
            self._converter.convert(str(job.request.source.folder), job.staged, self._type, base=merged)
        self._converter.convert(merged, model_file, kind)

    def _write_projector(self, file: Path) -> None:
        job, kind = self._job, projector_type(self._type)
        if reason := self._plan.why_converter:
            job.reporter.say(f"Using llama.cpp's own converter for the projector, because {reason}")
            converted = file.with_name("mmproj-converted.gguf") if job.model["vision"]["image_size"] else file
            self._converter.convert_projector(str(self._merged_folder(base=False)), converted, kind)
            if converted != file:
                job.runtime.add_image_size(converted, file)
        else:
            with job.stage(f"Writing the projector as {kind}") as steps:
                steps.write_projector(file, kind, job.request.source.name)

    @cached_property
    def _converter(self) -> tools.Converter:
        job = self._job
        return tools.Converter(job.home, job.runtime, job.reporter, job.model["model_type"])

    def _merged_folder(self, *, base: bool) -> Path:
        if base not in self._merged:
            self._merged[base] = folder = self._job.work / ("base" if base else "merged")
            folder.mkdir()
            with self._job.stage("Writing the weights") as steps:
                steps.write_merged(folder, None, base=base)
        return self._merged[base]

    def _check_without_llama(self, model_file: Path, kind: str) -> None:
        job = self._job
        job.reporter.warn(
            "llama.cpp has not loaded this file, since no working build is installed: its weights were "
            "read back and compared, but not its vocabulary or its chat template; "
            "`trainready install --with llama-cpp` gets one"
        )
        with job.stage(COMPARING) as steps:
            comparison = steps.compare_gguf(model_file)
        job.require_parity("gguf", comparison, kind)
        if self.projector:
            with self._projector_errors():
                with job.stage(COMPARING_ON_IMAGE) as steps:
                    comparison = steps.compare_projector(model_file, self.projector)
                job.require_image_parity("gguf", comparison, kind)

    def _check_in_llama(self, llama: LlamaCpp, model_file: Path, kind: str, *, lossy: bool = False) -> None:
        job = self._job
        adapter = job.staged if self._adapter_only else None
        with job.reporter.working(f"Comparing {kind} in llama.cpp with the trained model"):
            replies, warnings = parity.query_server(llama, model_file, adapter, job.runtime.questions())
            comparison = job.runtime.compare(replies)
        job.require_parity("llama.cpp", comparison, kind, warnings, lossy=lossy)

    def _check_image_in_llama(
        self, llama: LlamaCpp, model_file: Path, kind: str, *, retried: bool = False
    ) -> None:
        if not self.projector:
            return
        job, tolerance = self._job, parity.tolerance_of(kind, lossy=False)
        adapter = job.staged if self._adapter_only else None
        with self._projector_errors(retried=retried):
            with job.reporter.working(COMPARING_ON_IMAGE):
                question = job.runtime.image_question()
                reply, tokens, warnings = image_parity.query_server(
                    llama, model_file, adapter, self.projector, question
                )
                result = job.runtime.compare_image(reply, tokens, tolerance)
            job.reporter.log(f"{kind}, on an image: {result}")
            tolerance, differences = image_parity.judge_reply(
                result, kind, (tokens, question["prompt_tokens"])
            )
            for warning in (*warnings, *differences):
                job.reporter.warn(warning)
            job.image_check = ParityCheck.of("llama.cpp", result["comparison"], tolerance)

    @contextmanager
    def _projector_errors(self, *, retried: bool = False) -> Iterator[None]:
        """Leaves out a projector that fails, with a warning, unless the export requires it.

        `retried` says that the caller answers a deviation with another check.
        """
        try:
            yield
        except TrainreadyError as error:
            if self._plan.required or (retried and isinstance(error, parity.Deviates)):
                offer_text_only(error)
                raise
            self._job.reporter.log(error.details)
            self._job.reporter.warn(text_only(error.message))
            self.projector = None
