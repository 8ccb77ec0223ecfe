"""The runtime's error type, and how other exceptions are classified."""

from __future__ import annotations

import errno
import re
import subprocess
import traceback

from trainready_runtime.core.protocol import Blame

# The backends raise plain `RuntimeError`s for most of these, so only the message tells them apart.
_OUT_OF_MEMORY = (
    r"out of (device |host )?memory|OutOfMemory|OUT_OF_\w+_MEMORY|ALLOC_FAILED|can't allocate memory"
    r"|not enough memory|^MemoryError"
)
_PEER_LOST = (
    r"gloo.*(Connection (reset|closed)|Read error|Broken pipe|Timed out)|Connection closed by peer"
    r"|Dist(Network|Store)Error|ncclRemoteError"
)
_MACHINE_FAULTS = {
    _OUT_OF_MEMORY: "close other programs that hold memory, or try a smaller model",
    r"busy or unavailable|DevicesUnavailable": "wait for the program that holds the GPU, or end it",
    r"no NVIDIA driver|No (CUDA|HIP) GPUs are available": "`trainready doctor` examines the driver",
    rf"\[Errno {errno.ENOSPC}\]|No space left on device": "free some disk space, then run it again",
}
_DEVICE_FAULT = (
    r"\b(CUDA|HIP|HSA|XPU|MPS|SYCL|UR) (error|driver|backend|runtime|kernel)|AcceleratorError|Native API"
    r"|cublas|cudnn|cusparse|hipblas|rocblas|miopen|onednn|mkldnn|[nr]ccl|ptxas|Triton Error"
    r"|no kernel image|invalid device function|illegal (memory access|instruction)|primitive descriptor"
    r"|could not create a primitive|not implemented for|module '(torch|triton)[\w.]*' has no attribute"
)
_KERNEL_PACKAGES = ("triton", "bitsandbytes")


class Failure(Exception):
    """An error for the user: what went wrong, what is to blame, and a hint for the next step."""

    def __init__(self, cause: str, *, blame: Blame = "build", hint: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.blame: Blame = blame
        self.hint = hint


def describe(error: BaseException) -> str:
    """Describes an exception in one line, with its root cause if that says something else."""
    root = error
    while root.__cause__ is not None:
        root = root.__cause__
    outer, inner = _one_line(error), _one_line(root)
    return outer if str(root) in str(error) else f"{outer} (from {inner})"


def _one_line(error: BaseException) -> str:
    message = " ".join(str(error).split())
    if len(message) > 400:  # compilers put the reason last
        message = f"{message[:200]} ... {message[-200:]}"
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def is_out_of_memory(error: Exception) -> bool:
    return not isinstance(error, Failure) and bool(re.search(_OUT_OF_MEMORY, describe(error), re.IGNORECASE))


def as_failure(error: Exception, *, verifying: bool = False) -> Failure:
    """Blames the machine or the build where the error points to one, and otherwise a bug of ours.

    While `verifying`, the build is not yet known to work, so any error from torch counts against it.
    """
    if isinstance(error, Failure):
        return error
    cause = describe(error)
    if re.search(_PEER_LOST, cause):
        hint = "see what the others printed, and that the network between them is up"
        return Failure("another process or machine stopped", blame="machine", hint=hint)
    for pattern, hint in _MACHINE_FAULTS.items():
        if re.search(pattern, cause, re.IGNORECASE):
            return Failure(cause, blame="machine", hint=hint)
    if _points_to_build(error, verifying) or re.search(_DEVICE_FAULT, cause, re.IGNORECASE):
        return Failure(cause)
    return Failure(cause, blame="internal")


def _points_to_build(error: Exception, verifying: bool) -> bool:
    if isinstance(error, ImportError):
        return not (error.name or "").startswith("trainready")
    if isinstance(error, OSError | subprocess.SubprocessError):  # a library or a compiler that does not load
        return True
    packages = [
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    raised_in = packages[-1] if packages else ""
    if raised_in in _KERNEL_PACKAGES:
        return True
    # torch's native code has no frame of its own, and raises `RuntimeError`.
    return verifying and (raised_in == "torch" or isinstance(error, RuntimeError))
