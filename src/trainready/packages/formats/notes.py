"""Writes the comments that both formats begin with."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from trainready.resolve.plan import FEATURE_NAMES, Plan


def comments(lines: Iterable[str]) -> str:
    """Returns the lines as `#` comments. Control characters from a snapshot cannot start a new line."""
    printable = ("".join(each if each.isprintable() else " " for each in line) for line in lines)
    return "".join(f"# {line}".rstrip() + "\n" for line in printable)


def about(plan: Plan, *, locked: bool) -> Iterator[str]:
    candidate = plan.candidates[0]
    hardware = ", ".join(dict.fromkeys(gpu.title for gpu in plan.gpus)) or "the CPU"
    yield f"Written by trainready: {candidate.title} for {hardware} on {plan.machine.system.platform}."
    if not locked:
        yield "No index has confirmed this plan, so only torch's version is exact."
    for feature, reason in candidate.disabled.items():
        yield f"Do without {FEATURE_NAMES[feature]}: {reason}"
    for caution in candidate.cautions:
        yield f"Caution: {caution}"
    for build in candidate.source_builds:
        yield f"Not included: {build.package}, which `trainready install` compiles from source."
    for each in plan.profiles:
        if not candidate.profile(each.name):
            yield f"Not included: {each.name}; `trainready plan --with {each.name}` says where it goes."
    if plan.request.added:
        yield "Not included: the packages from `trainready add`."
