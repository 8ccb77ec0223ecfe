"""Brings the `build` rows up to what is served. Rows are widened or added, and never narrowed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import date
from itertools import count

from msgspec.structs import replace

from trainready.core.versions import at_least, numbers, within
from trainready.hardware.manifests import Build, Manifests, Platform, Range, Release
from trainready.packages.sources.files import without_login
from updater.proposals import draft, guesses_targets, is_kin, nearest, runtime_of, same_arch
from updater.survey import Offer, Survey

RECENT_MINORS = 3  # what older ones leave out, they leave out on purpose


def with_new(known: Manifests, releases: Sequence[Release], survey: Survey, today: date) -> list[Build]:
    rows = list(known.build)
    floor = sorted({numbers(release.id)[:2] for release in known.release})[-RECENT_MINORS:][0]
    for release in sorted(releases, key=lambda release: numbers(release.id)):
        if numbers(release.id) >= floor:
            for model, new in _drafts(release, rows, known.build, survey, today):
                if not any(_widen(rows, row, new, releases, survey) for row in tuple(rows)):
                    _insert(rows, model, new)
    return rows


def lacking(rows: Sequence[Build], releases: Sequence[Release], survey: Survey) -> Iterator[str]:
    for row in rows:
        if without_login(row.index) not in survey.unchecked:
            absent = [offer for offer in _claims(row, releases) if offer not in survey.offers]
            for platform in dict.fromkeys(offer.platform for offer in absent):
                versions = ", ".join(offer.torch for offer in absent if offer.platform == platform)
                yield f"{row.id} lists torch {versions} for {platform}, and its index has no such wheel"


def _claims(row: Build, releases: Sequence[Release]) -> list[Offer]:
    versions = [release.id for release in releases if within(release.id, row.torch)]
    return [Offer(row.index, row.label, torch, platform) for torch in versions for platform in row.platforms]


def _facts(row: Build) -> tuple[object, ...]:
    """What two rows must share to become one."""
    return row.backend, row.index, row.label, row.python, row.triton, frozenset(row.targets)


def _drafts(
    release: Release, rows: Sequence[Build], known: Sequence[Build], survey: Survey, today: date
) -> list[tuple[str, Build]]:
    """For what no row covers: the id of its model, and one draft for all the platforms that agree."""
    drafts: dict[tuple[object, ...], tuple[str, Build]] = {}
    offers = (offer for offer in survey.offers if offer.torch == release.id)
    for offer in sorted(offers, key=lambda o: (numbers(runtime_of(o.label) or ""), o.label, o.platform)):
        for backend in dict.fromkeys(row.backend for row in known if is_kin(row, offer)):
            if any(row.backend == backend and offer in _claims(row, [release]) for row in rows):
                continue
            model = nearest([row for row in known if row.backend == backend and is_kin(row, offer)], offer)
            if new := draft(offer, model, release, known, survey, today):
                key = model.id, *_facts(new)
                drafts[key] = model.id, _with_platforms(drafts[key][1], new) if key in drafts else new
    return list(drafts.values())


def _with_platforms(row: Build, new: Build) -> Build:
    platforms = tuple(dict.fromkeys(row.platforms + new.platforms))
    return replace(row, platforms=platforms, default_index=new.default_index | row.default_index)


def _wider(row: Build, new: Build) -> Iterator[Build]:
    """The ways in which the row could take in the draft."""
    torch, (low, high) = new.torch[0], row.torch
    if within(torch, row.torch):
        if all(same_arch(row, platform) for platform in new.platforms) or not row.targets:
            yield _with_platforms(row, new)
    elif set(new.platforms) == set(row.platforms):
        if not at_least(torch, low):
            yield replace(row, torch=(torch, high), default_index=_pinned(row))
            return
        for end in (torch.rpartition(".")[0], torch) if high.count(".") == 1 else (torch,):
            yield replace(row, torch=(low, end), default_index=_pinned(row))


def _pinned(row: Build) -> dict[Platform, Range]:
    """An open end would claim that the default index's torch has the same CUDA in the added releases."""
    if row.backend != "cuda":
        return row.default_index
    return {
        name: (low or row.torch[0], high or row.torch[1]) for name, (low, high) in row.default_index.items()
    }


def _widen(rows: list[Build], row: Build, new: Build, releases: Sequence[Release], survey: Survey) -> bool:
    if set(_claims(new, releases)) <= set(_claims(row, releases)) and row.backend == new.backend:
        return True  # an earlier draft's widening has taken this one in
    if _facts(row) != _facts(new):
        return False
    for wider in _wider(row, new):
        if set(_claims(wider, releases)) - set(_claims(row, releases)) <= survey.offers.keys():
            index = without_login(row.index)
            rows[rows.index(row)] = replace(
                wider,
                status="inferred" if guesses_targets(row) else row.status,
                source=row.source if index in row.source else f"{row.source}; widened from {index}",
                checked=new.checked,
            )
            return True
    return False


def _insert(rows: list[Build], model_id: str, new: Build) -> None:
    place, model = next((place, row) for place, row in enumerate(rows) if row.id == model_id)
    stem = model.id
    if new.label != model.label:
        arm = "-arm" * all(platform.endswith("aarch64") for platform in new.platforms)
        stem = f"amd-rocm{new.runtime}" if new.per_device else f"{new.label}{arm}"
    taken = {row.id for row in rows}
    names = (f"{stem}-{new.torch[0]}{f'-{n}' * (n > 1)}" if n else stem for n in count())
    # Of two builds that rank alike the plan takes the earlier row, and AMD's newer ROCm should win.
    ahead = new.per_device and numbers(new.label[4:]) > numbers(model.label[4:])
    if ahead:
        newer = (p for p, row in enumerate(rows) if row.index == new.index and p <= place)
        place = next(p for p in newer if numbers(rows[p].label[4:]) < numbers(new.label[4:]))
    rows.insert(place + (not ahead), replace(new, id=next(name for name in names if name not in taken)))
