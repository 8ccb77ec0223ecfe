"""Prints the result of a verification."""

from __future__ import annotations

from collections.abc import Iterator

from trainready.cli.render import output
from trainready.core.text import joined, listed, memory_size
from trainready.env.store.evidence import Check, Evidence

KERNELS = {
    "interpreter": "PyTorch operations; our Triton kernels were checked in Triton's interpreter",
    "reference": "PyTorch operations",
}


def show_evidence(evidence: Evidence, environment: str | None = None) -> None:
    output.table((f"  {check.name}", check.status, _detail(check)) for check in evidence.checks)
    output.table(
        (f"  {profile.name}", "passed" if profile.passed else "failed", profile.detail)
        for profile in evidence.profiles
    )
    output.say()
    output.table((name, text) for name, text in _summary_rows(evidence) if text)
    output.show_findings(evidence.findings(), environment=environment)
    if evidence.passed and evidence.failed_checks:
        output.say(f"\nTraining works, but {listed(check.name for check in evidence.failed_checks)} failed.")
    elif evidence.passed:
        output.say()
        output.say_styled("Verified", "good", f" in {evidence.seconds:.0f} s.")


def _detail(check: Check) -> str:
    if check.error is None or check.tolerance is None:
        return joined(check.detail)
    return joined(f"error {check.error:.2g} (limit {check.tolerance:.3g})", check.detail)


def _summary_rows(evidence: Evidence) -> Iterator[tuple[str, str]]:
    yield "Device", joined(evidence.device, evidence.device_name, evidence.arch)
    yield "Versions", joined(*(f"{name} {version}" for name, version in evidence.versions.items()))
    revision = f"revision {evidence.model_revision[:8]}" if evidence.model_revision else None
    attention = f"{evidence.attention} attention" if evidence.attention else None
    yield "Model", joined(evidence.model, revision, evidence.dtype, attention)
    if evidence.kernels:
        yield "Kernels", KERNELS.get(evidence.kernels, evidence.kernels)
    if losses := [loss for loss in evidence.losses if loss is not None]:
        yield "Loss", f"{losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps"
    speed = f"{evidence.tokens_per_second:,.0f} tokens/s" if evidence.tokens_per_second else None
    memory = f"{memory_size(evidence.peak_memory_bytes)} at peak" if evidence.peak_memory_bytes else None
    yield "Speed", joined(speed, memory)
