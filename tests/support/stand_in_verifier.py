"""Answers the manager's verification jobs in a tiny environment, where no fine-tune can run.

`tiny_stack` ships this module in a wheel, with a .pth file that calls `take_over`. It speaks the runtime's
protocol, so all of the manager runs unchanged. It judges the environment by importing its libraries, which
lets a test plant a fault by changing a package.
"""

import importlib
import json
import os
import pkgutil
import sys
import time
from pathlib import Path

# A test that interrupts a verification sets this to a file. The verifier creates it, and then hangs.
HANG_MARKER = "STAND_IN_HANG_MARKER"


def take_over():
    """Runs the job and exits, if this Python was started as the runtime. Otherwise does nothing."""
    if sys.orig_argv[-2:] == ["trainready_runtime", "verify"]:
        run = verify
    elif sys.orig_argv[-1] == "trainready_runtime.profiles":
        run = check_profile
    else:
        return
    try:
        run(json.loads(sys.stdin.readline()))
    except FileNotFoundError as error:
        send("finished", passed=False, blame="input", cause=str(error), hint="")
    except Exception as error:
        send("finished", passed=False, blame="build", cause=describe(error), hint="")
    else:
        send("finished", passed=True, blame=None, cause="", hint="")
    os._exit(0)


def send(event, **fields):
    print(json.dumps({"format": 1, "event": event, **fields}), flush=True)


def describe(error):
    return f"{type(error).__name__}: {error}"


def check_imports(name, *modules):
    """Reports the imports as one check, and returns the error if one fails."""
    send("check_started", name=name, feature=None)
    try:
        for module in modules:
            importlib.import_module(module)
    except Exception as error:
        send("check_finished", name=name, status="failed", detail=describe(error))
        return error
    send("check_finished", name=name, status="passed")
    return None


def verify(job):
    if HANG_MARKER in os.environ:
        Path(os.environ[HANG_MARKER]).touch()
        time.sleep(600)
    error = check_imports("imports", "torch", "numpy", "transformers", "peft")
    if error:
        raise error
    kernels = "reference" if "triton" in job["disabled"] else "interpreter"
    send("facts", facts={"versions": {"torch": sys.modules["torch"].__version__}, "kernels": kernels})
    if job["model"]:
        Path(job["model"], "config.json").stat()
    if not check_imports("gguf_export", "gguf") and job["specimen"]:
        Path(job["specimen"]).mkdir(exist_ok=True)
        for name in ("smoke.gguf", "smoke.json"):
            Path(job["specimen"], name).touch()


def check_profile(job):
    importlib.import_module("torch")
    if not job["check"].startswith("trainready_runtime."):  # the built-in checks need a real torch
        send("facts", facts={"detail": pkgutil.resolve_name(job["check"])(job["device"])})
