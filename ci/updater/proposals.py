"""The `build` row that would describe one offer alone: what its index tells, over the nearest known row."""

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
    if label.startswith("cu"):
        return f"{label[2:-1]}.{label[-1]}"
    return ".".join(label.removeprefix("rocm").split(".")[:2]) if label.startswith("rocm") else None


def is_kin(row: Build, offer: Offer) -> bool:
    """Whether the row can stand as a model for the offer."""
    if (row.index, row.label) == (offer.index, offer.label):
        return bool(row.label) or offer.platform in row.platforms  # no label, so no telling what else it is
    if not re.fullmatch(VARIANT, offer.label) or row.label[:2] != offer.label[:2]:
        return False
    return offer.index in (row.index, f"{parent(row.index)}/{offer.label}") and (
        offer.index.endswith(f"/{offer.label}") == row.index.endswith(f"/{row.label}")
    )


def same_arch(row: Build, platform: str) -> bool:
    """The targets of a CUDA build differ by processor, and not by system."""
    return any(each.partition("-")[2] == platform.partition("-")[2] for each in row.platforms)


def nearest(kin: Sequence[Build], offer: Offer) -> Build:
    def closeness(row: Build) -> tuple[object, ...]:
        return (
            same_arch(row, offer.platform),
            row.label == offer.label,
            offer.platform in row.platforms,
            _from_below(row.runtime or "", runtime_of(offer.label) or ""),
            _from_below(row.torch[0], offer.torch),
        )

    return max(kin, key=closeness)


def _from_below(version: str, wanted: str) -> tuple[bool, list[int]]:
    below = at_least(wanted, version)
    return below, [part if below else -part for part in numbers(version)]


def draft(
    offer: Offer, model: Build, release: Release, rows: Sequence[Build], survey: Survey, today: date
) -> Build | None:
    """None where metadata that it needs cannot be read."""
    targets, triton = model.targets, None
    if model.backend not in ("cpu", "mps"):
        linux = dataclasses.replace(offer, platform="linux-x86_64")  # Windows wheels pin no Triton
        own, pinning = survey.metadata(offer), survey.metadata(linux if linux in survey.offers else offer)
        if not own or not pinning:
            return None
        triton = pinning.triton if pinning.triton != release.triton else None
        if model.per_device and not own.devices:
            survey.unchecked[survey.offers[offer].sample.filename] = "its metadata names no device"
            return None
        targets = own.devices if model.per_device else targets

    runtime = model.runtime if model.label == offer.label else runtime_of(offer.label)
    with_hip = [row for row in rows if row.hip and at_least(runtime or "", row.runtime or "")]
    hip = max(with_hip, key=lambda row: numbers(row.runtime or "")) if with_hip else None
    hip = hip if model.backend == "rocm" and runtime != model.runtime else None
    borrowed = [f"the targets from {model.id}"] if guesses_targets(model) else []
    borrowed += [f"the HIP version from {hip.id}"] if hip else []
    python = span(survey.offers[offer].pythons)
    # Which CUDA the default index's torch has changes by release, and no vendor's index tells.
    default_index = model.default_index if model.backend in ("cpu", "mps") else {}
    return replace(
        model,
        runtime=runtime,
        hip=hip.hip if hip else model.hip,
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


def guesses_targets(row: Build) -> bool:
    return row.backend not in ("cpu", "mps") and not row.per_device
