"""Defines findings: the problems and remarks that `plan`, `install` and `doctor` report."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from trainready.core.errors import Command, Hint, hint_text

Severity = Literal["error", "warning", "info"]

CODES = {
    "no-gpu": "no GPU that is suitable for training was found",
    "driver-missing": "a GPU is present, and its compute driver is not bound or not installed",
    "driver-too-old": "the driver, kernel or macOS is older than the best build for this GPU needs",
    "driver-mismatch": "the loaded kernel module and its user-space library differ",
    "device-permission": "a device node exists, and this user may not open it",
    "device-not-passed": "a container sees the GPU, and has no device node for it",
    "wsl-runtime-missing": "WSL lacks the user-space part that reaches the Windows driver",
    "gpu-unsupported": "no build exists for a present GPU on this operating system",
    "gpu-unknown": "the GPU is newer than the manifests, and the plan is a best attempt",
    "gpu-limited": "the selected GPU trains, with limits (no bf16, no Triton, no 4-bit, community builds)",
    "gfx-override-needed": "the plan sets `HSA_OVERRIDE_GFX_VERSION`: the build lacks this GPU's own code",
    "gfx-override-harmful": "the user's `HSA_OVERRIDE_GFX_VERSION` is wrong for this GPU or build",
    "gfx-override-ignored": "`HSA_OVERRIDE_GFX_VERSION` is set on Windows, where it does nothing",
    "integrated-gpu-skipped": "an integrated AMD GPU is left out in favour of a discrete one",
    "mixed-vendors": "trainable GPUs of two vendors are present, and the plan chose one",
    "mixed-archs": "trainable discrete GPUs of one vendor differ in architecture",
    "gpus-hidden": "a `*_VISIBLE_DEVICES` variable hides some or all GPUs",
    "gpu-unused": "a usable GPU is left idle, because you chose `--backend cpu`",
    "unified-memory-small": "a unified-memory GPU may use far less than the RAM; a setting would raise it",
    "multi-gpu-limited": "several GPUs are selected where no RCCL or NCCL exists (Windows)",
    "probe-failed": "a vendor tool crashed, hung or printed unreadable output, and other evidence was used",
    "translated-process": "the process runs under Rosetta or x64 emulation",
    "platform-unsupported": "no current torch exists for this system",
    "source-build": "no wheel fits, so a package is compiled on this machine from a pinned source",
    "request-unmet": "no build matches what `--backend`, `--gpu`, `--torch` or `--with` asked for",
    "profile-unavailable": "a profile has no build for this machine; the fix says what it needs",
    "profile-missing": "a profile was asked for, and no environment contains it",
    "profile-failed": "a profile is installed, and failed its check",
    "profile-container": "a profile is its makers' image, which the fix starts",
    "named-environment-broken": "a named environment is damaged or unverified; see `doctor --name`",
    "source-unreachable": "an index did not answer, or lacks the builds, so the plan was not confirmed there",
    "part-switched-off": "Triton, fused attention, bf16 or 4-bit failed verification, and has a fallback",
    "not-installed": "no environment is installed",
    "state-damaged": "`state.json` is gone, unreadable, or names an environment that is gone",
    "record-damaged": "the environment's record, lock or variables are gone or unreadable",
    "link-broken": "the path that editors use does not lead to the active environment",
    "unverified": "the environment is installed, and has not passed the smoke fine-tune",
    "variable-overridden": "a variable of the user's overrides the value that the plan sets",
    "check-failed": "the smoke fine-tune passed, but a later check, such as the GGUF export, failed",
    "specimen-missing": "the smoke test's GGUF model, on which llama.cpp is verified, is missing",
    "verification-failed": "the last smoke fine-tune failed",
    "python-missing": "the environment's Python is gone, does not start, or is another version now",
    "python-bad": "torch cannot be imported on this patch release of Python",
    "torch-missing": "an external environment has no torch",
    "torch-replaced": "the planned torch is gone, or another has replaced it",
    "torch-unsuited": "the installed torch is for another backend, GPU or driver than this machine's",
    "torch-unknown": "the manifests do not list the installed torch",
    "extension-mismatch": "torchvision, flash-attn or the like was compiled for another torch",
    "import-failed": "torch, transformers or NumPy's bridge to torch fails in a child process",
    "bitsandbytes-unsuited": "bitsandbytes has no library for torch's CUDA or ROCm",
    "files-missing": "files that a package's `RECORD` lists are gone",
    "files-changed": "files differ from their `RECORD` in size or, with `--deep`, in hash",
    "package-missing": "a package of the lock is gone",
    "package-changed": "a package of the lock has another version than was verified",
    "package-known-bad": "a package's version is known not to work with this torch",
    "dependency-conflict": "a package's requirement is not met",
    "triton-conflict": "two Triton distributions have overwritten each other",
    "runtime-conflict": "NVIDIA's libraries for two CUDA majors share one folder",
    "triton-cache-stale": "Triton's cache contains modules for another Python",
    "compiler-missing": "Triton finds no C compiler",
    "python-headers-missing": "Triton finds no `Python.h`",
    "packages-shadowed": "`PYTHONPATH`, `PYTHONHOME` or the user's site folder comes before the environment",
    "libraries-shadowed": "`LD_LIBRARY_PATH`, `ROCM_PATH` or `HIP_PATH` leads to another CUDA, ROCm or torch",
    "installer-settings": "a pip or uv variable can redirect installs that trainready does not make",
    "disk-low": "under 1 GB is free beside the environment",
    "firmware-broken": "the installed `linux-firmware` is known to break this GPU",
    "llama-cpp-missing": "no llama.cpp has been verified here yet; the first command that needs it gets one",
    "llama-cpp-broken": "llama.cpp's files are gone or changed or, with `--deep`, it fails verification",
    "llama-cpp-on-cpu": "llama.cpp computes on the CPU, though a GPU trains",
    "path-too-long": "paths in the environment can pass Windows' limit of 260 characters",
    "vc-runtime-missing": "Windows lacks the Visual C++ runtime that torch needs",
}


class Finding(Struct, frozen=True):
    """One problem or remark. `command` is a `Command` of ours, or a shell line such as `sudo ...`."""

    code: str
    severity: Severity
    message: str
    advice: str
    command: Command | str | None = None

    def __post_init__(self) -> None:
        if self.code not in CODES:
            raise ValueError(f"the finding code {self.code} is not in CODES")

    @property
    def remedy(self) -> Hint:
        """The advice and its command, as the hint of an error."""
        if isinstance(self.command, Command):
            return f"{self.advice}: ", self.command
        return f"{self.advice}: `{self.command}`" if self.command else self.advice

    @property
    def fix(self) -> str:
        return hint_text(self.remedy)

    def for_environment(self, name: str | None) -> Finding:
        """Returns this finding with its command directed at a named environment."""
        if not isinstance(self.command, Command):
            return self
        return replace(self, command=self.command.for_environment(name))

    def document(self) -> dict[str, object]:
        return {
            "code": self.code,
            "severity": self.severity,
            "message": self.message,
            "fix": self.fix,
            "command": str(self.command) if self.command else None,
        }


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Sorts findings by severity and drops duplicates, such as the same fault on eight identical GPUs."""
    order = ("error", "warning", "info")
    return tuple(sorted(dict.fromkeys(findings), key=lambda finding: order.index(finding.severity)))


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]
