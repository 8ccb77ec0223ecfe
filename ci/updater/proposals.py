"""Proposes a `build` row for one offer: the most similar known row, updated with what the index says."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from datetime import date

from msgspec.structs import replace

from trainready.core.versions import ANY, at_least, numbers, within
from trainready.hardware.manifests import Build, Release
from trainready.packages.sources.files import without_login
from updater.releases import span
from updater.survey import VARIANT, Offer, Survey, parent


def runtime_of(label: str) -> str | None:
    """Returns the CUDA or ROCm version in a label: 12.8 for `cu128`, and 7.1 for `rocm7.1.0`."""
    if label.startswith("cu"):
        return f"{label[2:-1]}.{label[-1]}"
    if label.startswith("rocm"):
        return ".".join(label.removeprefix("rocm").split(".")[:2])
    return None


def is_related(row: Build, offer: Offer) -> bool:
    """Returns whether the row can serve as a template for the offer."""
    if (row.index, row.label) == (offer.index, offer.label):
        return bool(row.label) or offer.platform in row.platforms  # no label, so no telling what else it is
    if not re.fullmatch(VARIANT, offer.label) or row.label[:2] != offer.label[:2]:
        return False
    same_vendor = offer.index in (row.index, f"{parent(row.index)}/{offer.label}")
    same_layout = offer.index.endswith(f"/{offer.label}") == row.index.endswith(f"/{row.label}")
    return same_vendor and same_layout


def same_arch(row: Build, platform: str) -> bool:
    """Returns whether the row covers that processor. A CUDA build's targets depend on it, not on the OS."""
    return any(each.partition("-")[2] == platform.partition("-")[2] for each in row.platforms)


def nearest(related: Sequence[Build], offer: Offer) -> Build:
    """Returns the row that is most like the offer."""

    def closeness(row: Build) -> tuple[object, ...]:
        return (
            same_arch(row, offer.platform),
            row.label == offer.label,
            offer.platform in row.platforms,
            _from_below(row.runtime or "", runtime_of(offer.label) or ""),
            _from_below(row.torch[0], offer.torch),
        )

    return max(related, key=closeness)


def _from_below(version: str, wanted: str) -> tuple[bool, list[int]]:
    """Returns a sort key that prefers the newest version up to `wanted`, and then the oldest above it."""
    below = at_least(wanted, version)
    return below, [part if below else -part for part in numbers(version)]


def propose_row(
    offer: Offer, template: Build, release: Release, rows: Sequence[Build], survey: Survey, today: date
) -> Build | None:
    """Returns the row for this offer alone, or None if its wheel's metadata cannot be read."""
    targets, triton = template.targets, None
    if template.backend not in ("cpu", "mps"):
        linux = dataclasses.replace(offer, platform="linux-x86_64")  # Windows wheels pin no Triton
        own = survey.metadata(offer)
        pinning = survey.metadata(linux if linux in survey.offers else offer)
        if not own or not pinning:
            return None
        if pinning.triton != release.triton:
            triton = pinning.triton
        if template.per_device:
            if not own.devices:
                survey.unchecked[survey.offers[offer].sample.filename] = "its metadata names no device"
                return None
            targets = own.devices

    runtime = template.runtime if template.label == offer.label else runtime_of(offer.label)
    hip, borrowed = template.hip, []
    if guesses_targets(template):
        borrowed.append(f"the targets from {template.id}")
    if template.backend == "rocm" and runtime != template.runtime:
        source = _newest_with_hip(rows, runtime or "")
        if source:
            hip = source.hip
            borrowed.append(f"the HIP version from {source.id}")
    python = span(survey.offers[offer].pythons)
    # Which CUDA the default index's torch has changes by release, and no vendor's index tells.
    default_index = template.default_index if template.backend in ("cpu", "mps") else {}
    return replace(
        template,
        runtime=runtime,
        hip=hip,
        label=offer.label,
        index=offer.index,
        torch=(offer.torch, offer.torch),
        python=ANY if all(within(end, python) for end in release.python) else python,
        triton=triton,
        platforms=(offer.platform,),
        default_index={name: bounds for name, bounds in default_index.items() if name == offer.platform},
        targets=targets,
        status="inferred" if borrowed else "confirmed",
        source="; ".join([without_login(offer.index), *borrowed]),
        checked=today,
    )


def _newest_with_hip(rows: Sequence[Build], runtime: str) -> Build | None:
    """Returns the newest row that names a HIP version, among those of this ROCm release or an older one."""
    older = [row for row in rows if row.hip and at_least(runtime, row.runtime or "")]
    return max(older, key=lambda row: numbers(row.runtime or ""), default=None)


def guesses_targets(row: Build) -> bool:
    """Returns whether the GPU targets of such a build are absent from its wheels' metadata."""
    return row.backend not in ("cpu", "mps") and not row.per_device
