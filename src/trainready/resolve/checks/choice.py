"""Checks that explain which GPUs the plan uses or leaves out, and what the selected ones cannot do."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from trainready.core.errors import Command
from trainready.core.findings import Finding, Severity
from trainready.core.text import counted, listed, memory_size
from trainready.hardware.machine import BACKEND_OF, Gpu
from trainready.resolve.coverage import is_unknown
from trainready.resolve.plan import FEATURE_COSTS, FEATURE_NAMES, Plan
from trainready.resolve.selection import Rankings

FAR_LARGER = 3  # an iGPU is suggested if it has this many times the card's memory


def untrainable(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    # An old Intel iGPU is in most laptops, and nobody bought it to train on.
    present = [gpu for gpu in plan.machine.gpus if not (gpu.vendor == "intel" and gpu.legacy)]
    if not present and not plan.machine.gpu_suspected:
        advice = "if there is one, check that the system detects it, and pass it in to any container or VM"
        if plan.machine.system.os == "wsl":
            advice = "if there is one, update its driver on Windows, and give any container the GPU"
        elif plan.machine.system.os == "linux":
            advice += "; on a cluster's login node, `trainready install --for NAME` builds for a compute node"
        yield Finding("no-gpu", "info", "no suitable GPU was found, so this is a CPU build", advice)
    for gpu in present:
        if not rankings.trainable(gpu) and not (plan.selected and gpu.unified_memory):
            outcome = "it is left out" if plan.selected else "this is a CPU build"
            message = f"{gpu.title} cannot train: {rankings.why_untrainable(gpu)}; {outcome}"
            advice = "no setting fixes this: training on a GPU needs another one, or another system"
            yield Finding("gpu-unsupported", "warning", message, advice)
        elif plan.request.backend == "cpu" and rankings.trainable(gpu):
            message = f"{gpu.title} stays idle, since `--backend cpu` was asked for"
            yield Finding("gpu-unused", "info", message, "to use it", Command("install", "--backend", "auto"))


def unknown(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    for gpu in {gpu.title: gpu for gpu in plan.gpus}.values():
        if is_unknown(gpu, rankings.manifests):
            state = "is newer than this release of trainready" if gpu.arch else "is of an unknown kind"
            message = f"{gpu.title} {state}; the plan is a best attempt"
            advice = "verification will tell; if it fails, update trainready or set TRAINREADY_MANIFESTS"
            yield Finding("gpu-unknown", "warning", message, advice)


def limits(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    best = plan.candidates[0]
    lacks = {part: why for part, why in best.disabled.items() if plan.request.kernels or part != "triton"}
    if best.backend == "mps":  # no Mac has Triton, so that is not worth a warning
        lacks.pop("triton", None)
    # The fallback for fused attention is just as accurate, so lacking only that is not worth a warning.
    if plan.gpus and (lacks.keys() - {"fused_attention"} or best.cautions):
        reasons = [f"no {FEATURE_NAMES[part]} ({why})" for part, why in lacks.items()] + list(best.cautions)
        message = f"{listed(gpu.title for gpu in plan.gpus)} trains with limits: {'; '.join(reasons)}"
        advice = "; ".join(FEATURE_COSTS[part] for part in lacks) or "verification will tell"
        yield Finding("gpu-limited", "warning", message, f"nothing to do: {advice}")


def hidden(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    machine = plan.machine
    for variable in sorted({gpu.hidden_by for gpu in machine.gpus if gpu.hidden_by}):
        gpus = [gpu for gpu in machine.gpus if gpu.hidden_by == variable]
        severity: Severity = "error" if any(gpu.hidden_by == variable for gpu in plan.gpus) else "info"
        message = f"`{variable}={machine.env[variable]}` hides {counted(gpu.title for gpu in gpus)}"
        unset = f"Remove-Item Env:{variable}" if machine.system.os == "windows" else f"unset {variable}"
        yield Finding("gpus-hidden", severity, message, "unless that is meant", unset)


def _suggesting_larger_igpu(gpu: Gpu, finding: Finding, plan: Plan, rankings: Rankings) -> Finding:
    """Changes the finding to suggest an integrated GPU with far more memory and no fewer features."""
    card = plan.gpus[0]
    shared_bytes = gpu.memory_bytes or 0
    vram_bytes = 0 if card.memory_is_floor else card.memory_bytes or 0
    if not (gpu.unified_memory and 0 < FAR_LARGER * vram_bytes <= shared_bytes and rankings.trainable(gpu)):
        return finding
    if len(rankings.ideal(gpu).candidates[0].disabled) > len(plan.candidates[0].disabled):
        return finding
    advice = (
        f"it has {memory_size(shared_bytes)} against the card's {memory_size(vram_bytes)}; to train on it"
    )
    return replace(
        finding, advice=advice, command=Command("install", "--gpu", str(plan.machine.gpus.index(gpu)))
    )


def left_out(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    if not plan.gpus:
        return
    lead = plan.gpus[0]
    chosen = set(plan.gpus)
    visible = [gpu for gpu in plan.machine.gpus if gpu.offered or gpu in chosen]
    for gpu in visible:
        if gpu.vendor == lead.vendor == "amd" and gpu.unified_memory and not lead.unified_memory:
            if gpu not in chosen:
                message = f"the integrated {gpu.arch or gpu.name} is left out: it can crash work on the card"
                finding = Finding("integrated-gpu-skipped", "info", message, "nothing to do")
                yield _suggesting_larger_igpu(gpu, finding, plan, rankings)
        elif gpu.vendor != lead.vendor and rankings.trainable(gpu):
            message = f"one torch serves one vendor: {lead.title} was chosen over {gpu.title}"
            command = Command("install", "--backend", BACKEND_OF[gpu.vendor])
            finding = Finding("mixed-vendors", "info", message, "to train on the other", command)
            yield _suggesting_larger_igpu(gpu, finding, plan, rankings)
    cards = [g for g in visible if g.vendor == lead.vendor and not g.unified_memory and rankings.trainable(g)]
    if len({gpu.arch for gpu in cards}) > 1:
        archs, taken = listed(g.arch or g.name for g in cards), listed(g.arch or g.name for g in plan.gpus)
        message = f"the cards differ in architecture ({archs}), and the plan serves {taken}"
        yield Finding(
            "mixed-archs", "info", message, "to choose yourself", Command("install", "--gpu", "NUMBER")
        )


def several_on_windows(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    if len(plan.gpus) > 1 and plan.machine.system.os == "windows":
        message = "Windows has no NCCL or RCCL, so one run trains on one GPU"
        yield Finding("multi-gpu-limited", "info", message, "use Linux to train on all of them at once")
