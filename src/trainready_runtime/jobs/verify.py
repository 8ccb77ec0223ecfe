"""The verification job. This module imports without torch, since importing torch is the first check."""

from __future__ import annotations

import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

from trainready_runtime.core import imports
from trainready_runtime.core.protocol import VerifyJob
from trainready_runtime.jobs.channel import Channel
from trainready_runtime.verify.grading import Grader
from trainready_runtime.verify.torchvision_ops import check_torchvision

_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "AMD_COMGR_CACHE_DIR")


def verify(job: VerifyJob, channel: Channel) -> None:
    scratch = Path(tempfile.mkdtemp(prefix="trainready-"))
    remove_scratch = partial(shutil.rmtree, scratch, ignore_errors=True)
    channel.before_sudden_exit.append(remove_scratch)
    try:
        _run_checks(job, channel, scratch)
    finally:
        remove_scratch()


def _run_checks(job: VerifyJob, channel: Channel, scratch: Path) -> None:
    _set_variables(job, scratch)
    grader = Grader(channel, job["disabled"], abort=channel.abort)
    try:
        hint = "`trainready doctor` examines the packages"
        grader.require("imports", partial(_check_imports, grader), hint=hint)
    finally:
        channel.facts(versions=imports.versions())

    from trainready_runtime.verify.smoke import SmokeTest

    SmokeTest(job, channel, grader, scratch).run()


def _check_imports(grader: Grader) -> None:
    imports.import_torch()
    # Before PEFT, which imports any bitsandbytes that it finds.
    grader.attempt("bitsandbytes_import", "four_bit", partial(imports.import_optional, "bitsandbytes"))
    grader.record("torchvision", check_torchvision)
    grader.announce("imports")
    imports.import_model_libraries()


def _set_variables(job: VerifyJob, scratch: Path) -> None:
    """Sets the variables that the libraries read as they are imported."""
    for number, variable in enumerate(_CACHES):  # numbered, because paths on Windows must stay short
        os.environ.setdefault(variable, str(scratch / str(number)))
    os.environ["TRITON_INTERPRET"] = "1" if job["device"] == "cpu" else "0"
    # bitsandbytes would compile its CPU operations, which is slow.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    if job["model"] is None:
        os.environ["HF_HUB_OFFLINE"] = "1"
