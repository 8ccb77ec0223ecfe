"""Exports a model: writes it to a staging folder, compares it with the trained model, then renames it."""

from __future__ import annotations

import shutil
from pathlib import Path

from msgspec import Struct

from trainready.core import receipts
from trainready.core.errors import REPORT_IT, TrainreadyError
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.core.text import download_size
from trainready.export import parity, replacing, runtime, staging
from trainready.export.card import Sight, model_card
from trainready.export.gguf import GgufWriter
from trainready.export.job import COMPARING, COMPARING_ON_IMAGE, Job
from trainready.export.parity import ParityCheck
from trainready.export.projector import plan_projector
from trainready.export.reporter import ExportReporter
from trainready.export.request import BITS, ExportRequest
from trainready.llamacpp.projector import Projector
from trainready_runtime.core.ownership import files_in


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
    projector: str | None = None
    image_check: ParityCheck | None = None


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
            return _run(Job(request, home, reporter, connection, work, request.type))


def _run(job: Job) -> Exported:
    request = job.request
    with job.stage(f"Reading {request.source.title}") as steps:
        job.model = steps.open(request.source.parts)
    plan = plan_projector(request, job.model)
    if plan.wanted:
        replacing.require_projector_free(request)
    if plan.warning:
        job.reporter.warn(plan.warning)
    repository = job.runtime.repository(request.repository) if request.repository else None

    projector = None
    if request.is_folder:
        _write_folder(job)
    else:
        writer = GgufWriter(job, plan)
        writer.write()
        projector = writer.projector
    card = model_card(request, job.check, repository, job.model["model_class"], _sight(job, projector))
    if request.is_folder:
        files = _publish_folder(job, card)
    else:
        files = _publish_gguf(job, projector, needs_projector=plan.required)
    return Exported(
        output=str(request.output),
        kind=request.format,
        type=job.type,
        bytes=sum(path.stat().st_size for path in files.values()),
        modelfile=str(request.modelfile) if request.modelfile else None,
        check=job.check,
        url=_push(job, repository, files, card) if repository else None,
        warnings=job.reporter.warnings,
        projector=str(request.projector) if projector else None,
        image_check=job.image_check,
    )


def _write_folder(job: Job) -> None:
    """Writes and checks an adapter or merged weights. If 16 bits lose the adapter, retries as f32."""
    job.staged.mkdir()
    if job.request.format == "adapter":
        stored = Path(job.request.source.parts["adapter"] or "").glob("adapter_model.*")
        job.require_disk_space(0, sum(path.stat().st_size for path in stored))
        with job.stage("Writing the adapter") as steps:
            steps.write_adapter(job.staged)
    else:
        job.require_disk_space(BITS.get(job.type or "", job.model["bits"]))
        with job.stage("Writing the weights") as steps:
            steps.write_merged(job.staged, job.type)
    try:
        _check_folder(job)
    except parity.AdapterLost:
        if job.type or job.request.format == "adapter":
            raise
        job.reporter.warn(
            "the adapter's change is too small for 16 bits to hold, so the weights are written as f32"
        )
        shutil.rmtree(job.staged)
        job.type = "f32"
        _write_folder(job)
    except parity.Deviates as error:
        raise parity.Deviates(error.message, details=error.details, hint=_folder_hint(job)) from None


def _folder_hint(job: Job) -> str:
    if job.request.format == "adapter" or job.type == "f32":  # nothing was rounded
        return REPORT_IT
    hint = "`--type f32` rounds less"
    return f"{hint}; `--format adapter` rounds nothing" if job.request.source.parts["adapter"] else hint


def _check_folder(job: Job) -> None:
    with job.stage(COMPARING) as steps:
        comparison = steps.compare_folder(job.staged)
    job.require_parity("transformers", comparison, job.type)
    vision = job.model["vision"]
    if not vision or not vision["learnt_from_images"]:  # then its tower and its processor are only copies
        return
    if vision["why_blind"]:
        job.reporter.warn(f"the export is not checked on an image, since {vision['why_blind']}")
        return
    with job.stage(COMPARING_ON_IMAGE) as steps:
        comparison = steps.compare_folder(job.staged, on_image=True)
    job.require_image_parity("transformers", comparison, job.type)


def _sight(job: Job, projector: Path | None) -> Sight | None:
    """Describes how the export takes images, if it does."""
    vision = job.model["vision"]
    if projector:
        options = Projector.read(projector).arguments()[2:]  # without `--mmproj FILE`
        return Sight(job.image_check, vision["image_size"], options)
    if job.request.is_folder and vision and not vision["why_blind"]:
        return Sight(job.image_check, vision["image_size"])
    return None


def _publish_folder(job: Job, card: str) -> dict[str, Path]:
    """Moves the staged folder to the output, and returns its files by name."""
    request = job.request
    (job.staged / "README.md").write_text(card, encoding="utf-8")
    names = files_in(job.staged)
    base_fingerprint = request.source.base_fingerprint if request.format == "adapter" else None
    receipts.write(job.staged / receipts.IN_FOLDER, names, base_fingerprint)
    replacing.require_free(request)  # again, since an hour may have passed
    staging.publish(job.staged, request.output)
    return {name: request.output / name for name in names}


def _publish_gguf(job: Job, projector: Path | None, *, needs_projector: bool) -> dict[str, Path]:
    """Moves the GGUF file, its projector and its Modelfile to the output, and returns them by name.

    A Modelfile that the user wrote or edited is kept, since it still names the right file.
    """
    request = job.request
    staged_by_target = {request.projector: projector} if projector else {}  # first, so that no model lacks it
    staged_by_target[request.output] = job.staged
    if request.modelfile:
        name = request.projector.name if projector else None
        text = job.runtime.modelfile(request.output.name, name, needs_projector=needs_projector).encode()
        if replacing.may_write_modelfile(request, text):
            (job.work / "Modelfile").write_bytes(text)
            staged_by_target[request.modelfile] = job.work / "Modelfile"
        else:
            job.reporter.warn(
                f"{request.modelfile} is kept, since it was edited or is not ours; "
                "to get a new one, move it away and export again"
            )
            if needs_projector:
                job.reporter.warn(f'for images, that Modelfile needs the line `FROM "./{name}"`')
    replacing.require_free(request)
    if projector:
        replacing.require_projector_free(request)
    elif not replacing.remove_earlier_projector(request):
        job.reporter.warn(f"{request.projector} is not of this export, but `chat` and `serve` will load it")
    for target, staged in staged_by_target.items():
        staging.publish(staged, target)
    files = {target.name: target for target in staged_by_target}
    receipts.write(receipts.beside(request.output), files)
    return files


def _push(job: Job, repository: str, files: dict[str, Path], card: str) -> str:
    size = download_size(sum(path.stat().st_size for path in files.values()))
    try:
        with job.stage(f"Pushing {size} to {repository}") as steps:
            return steps.push(repository, files, card, public=job.request.public)
    except TrainreadyError as error:
        output = job.request.output
        error.add_details(f"The export is in {output}, and `trainready run -- hf upload` can send it.")
        raise
