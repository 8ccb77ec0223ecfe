"""`python -I -m trainready_runtime.profiles`: runs the check that the job on stdin names."""

from __future__ import annotations

import json
import os
import pkgutil
import sys
import tempfile
import traceback

from trainready_runtime.core.errors import as_failure
from trainready_runtime.core.protocol import Finished
from trainready_runtime.jobs.channel import Channel

# A check proves the machine, so it fetches nothing and reports to nobody.
QUIET = {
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
    os.environ.update(QUIET)
    os.chdir(tempfile.gettempdir())  # the manager's scratch folder
    outcome = Finished(event="finished", passed=True, blame=None, cause="", hint="")
    try:
        from trainready_runtime.core import devices
        from trainready_runtime.verify.device import check_architecture, visible_devices

        device = visible_devices(job["device"])[0]
        check_architecture(device, job["archs"])
        arch = job["archs"][0] if device.type == "xpu" and job["archs"] else devices.architecture(device)
        channel.facts(device_name=devices.device_name(device), arch=arch)
        channel.facts(detail=str(pkgutil.resolve_name(job["check"])(device)))
    except Exception as error:
        traceback.print_exc()
        fault = as_failure(error, verifying=True)
        # A check runs the profile's own libraries, which may raise anything.
        blame = "build" if fault.blame == "internal" else fault.blame
        outcome = Finished(event="finished", passed=False, blame=blame, cause=fault.cause, hint=fault.hint)
    sys.stderr.flush()
    channel.send(outcome)


if __name__ == "__main__":
    main()
