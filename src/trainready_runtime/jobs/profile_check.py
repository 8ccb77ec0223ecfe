"""The job that runs one profile's check."""

from __future__ import annotations

import json
import os
import pkgutil
import sys
import tempfile
import traceback
from typing import Any

from trainready_runtime.core.errors import as_failure
from trainready_runtime.core.protocol import Finished
from trainready_runtime.jobs.channel import Channel

# A check tests this machine, so it downloads nothing and sends no telemetry.
OFFLINE_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "UNSLOTH_DISABLE_STATISTICS": "1",
    "WANDB_MODE": "disabled",
}


def main() -> None:
    channel = Channel.take_stdout()
    job = json.loads(sys.stdin.buffer.read())
    os.environ.update(OFFLINE_VARIABLES)
    os.chdir(tempfile.gettempdir())  # the manager's scratch folder
    outcome = Finished(event="finished", passed=True, blame=None, cause="", hint="")
    try:
        _run_check(job, channel)
    except Exception as error:
        traceback.print_exc()
        failure = as_failure(error, verifying=True)
        # A check runs the profile's own libraries, which may raise anything.
        blame = "build" if failure.blame == "internal" else failure.blame
        outcome = Finished(
            event="finished", passed=False, blame=blame, cause=failure.cause, hint=failure.hint
        )
    sys.stderr.flush()
    channel.send(outcome)


def _run_check(job: dict[str, Any], channel: Channel) -> None:
    from trainready_runtime.core import devices
    from trainready_runtime.verify.device import check_architecture, visible_devices

    device = visible_devices(job["device"])[0]
    check_architecture(device, job["archs"])
    arch = devices.architecture(device)
    if device.type == "xpu" and job["archs"]:  # torch does not name an Intel GPU's architecture
        arch = job["archs"][0]
    channel.facts(device_name=devices.device_name(device), arch=arch)
    check = pkgutil.resolve_name(job["check"])
    channel.facts(detail=str(check(device)))
