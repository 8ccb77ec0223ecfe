"""Adds `release` rows for versions of torch that the manifests do not know."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from datetime import date

from trainready.core.versions import at_least, numbers
from trainready.hardware.manifests import Release
from updater.survey import Survey


def with_new(known: Sequence[Release], survey: Survey, today: date) -> list[Release]:
    rows = list(known)
    oldest = min(numbers(row.id) for row in known)
    for torch in sorted({offer.torch for offer in survey.offers} - {row.id for row in known}, key=numbers):
        if numbers(torch) > oldest:
            older = [row for row in rows if numbers(row.id) < numbers(torch)]
            previous = max(older, key=lambda row: numbers(row.id))
            if row := _release(torch, previous, survey, today):
                rows.insert(rows.index(previous) + 1, row)
    return rows


def span(versions: Iterable[str]) -> tuple[str, str]:
    """Returns the oldest and the newest of the versions."""
    ordered = sorted(versions, key=numbers)
    return ordered[0], ordered[-1]


def _release(torch: str, previous: Release, survey: Survey, today: date) -> Release | None:
    """Returns the row for a new version, or None if its wheel's metadata cannot be read."""
    offers = {offer: wheels for offer, wheels in survey.offers.items() if offer.torch == torch}
    # The CUDA build for Linux pins the release's own Triton; other vendors may take a later one.
    sample = max(offers, key=lambda o: (o.platform == "linux-x86_64", o.label[:2] == "cu", o.label != "cpu"))
    metadata = survey.metadata(sample)
    if not metadata:
        return None
    pythons = {python for wheels in offers.values() for python in wheels.pythons}
    tags = (re.search(r"macosx_(\d+)", wheels.sample.filename) for wheels in offers.values())
    supported = [python for python in pythons if at_least(python, metadata.oldest_python)]
    borrowed = "the floor for MPS" if metadata.triton else "Triton and the floor for MPS"
    return Release(
        id=torch,
        python=span(supported or pythons),
        triton=metadata.triton or previous.triton,
        macos=max([previous.macos, *(tag[1] for tag in tags if tag)], key=numbers),
        status="confirmed" if metadata.triton else "inferred",
        source=f"the metadata of torch's wheels; {borrowed} from {previous.id}",
        checked=today,
    )
