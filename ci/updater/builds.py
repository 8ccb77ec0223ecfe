"""Updates the `build` rows to what the indexes serve. Rows are widened or added, and never narrowed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import date
from itertools import chain, count

from msgspec.structs import replace

from trainready.core.versions import at_least, numbers, within
from trainready.hardware.manifests import Build, Manifests, Platform, Range, Release
from trainready.packages.sources.files import without_login
from updater.proposals import guesses_targets, is_related, nearest, propose_row, runtime_of, same_arch
from updater.survey import Offer, Survey

RECENT_MINORS = 3  # the manifests leave out builds of older releases on purpose


def with_new(known: Manifests, releases: Sequence[Release], survey: Survey, today: date) -> list[Build]:
    """Returns the rows, widened or extended to cover every offer of a recent release."""
    rows = list(known.build)
    floor = sorted({numbers(release.id)[:2] for release in known.release})[-RECENT_MINORS:][0]
    for release in sorted(releases, key=lambda release: numbers(release.id)):
        if numbers(release.id) >= floor:
            for template_id, new in _new_rows(release, rows, known.build, survey, today):
                if not any(_widen(rows, row, new, releases, survey) for row in tuple(rows)):
                    _insert(rows, template_id, new)
    return rows


def lacking(rows: Sequence[Build], releases: Sequence[Release], survey: Survey) -> Iterator[str]:
    """Yields a sentence for each build that a row lists and its index does not serve."""
    for row in rows:
        if without_login(row.index) not in survey.unchecked:
            absent = [offer for offer in _claims(row, releases) if offer not in survey.offers]
            for platform in dict.fromkeys(offer.platform for offer in absent):
                versions = ", ".join(offer.torch for offer in absent if offer.platform == platform)
                yield f"{row.id} lists torch {versions} for {platform}, and its index has no such wheel"


def _claims(row: Build, releases: Sequence[Release]) -> list[Offer]:
    """Returns the offers that the row says exist."""
    versions = [release.id for release in releases if within(release.id, row.torch)]
    return [Offer(row.index, row.label, torch, platform) for torch in versions for platform in row.platforms]


def _facts(row: Build) -> tuple[object, ...]:
    """Returns what two rows must share to become one."""
    return row.backend, row.index, row.label, row.python, row.triton, frozenset(row.targets)


def _new_rows(
    release: Release, rows: Sequence[Build], known: Sequence[Build], survey: Survey, today: date
) -> list[tuple[str, Build]]:
    """Returns a template's id and a new row for each build that no row covers. Platforms share a row."""
    proposed: dict[tuple[object, ...], tuple[str, Build]] = {}
    offers = (offer for offer in survey.offers if offer.torch == release.id)
    for offer in sorted(offers, key=lambda o: (numbers(runtime_of(o.label) or ""), o.label, o.platform)):
        for backend in dict.fromkeys(row.backend for row in known if is_related(row, offer)):
            if any(row.backend == backend and offer in _claims(row, [release]) for row in rows):
                continue
            related = [row for row in known if row.backend == backend and is_related(row, offer)]
            template = nearest(related, offer)
            new = propose_row(offer, template, release, known, survey, today)
            if not new:
                continue
            key = template.id, *_facts(new)
            if key in proposed:
                new = _with_platforms(proposed[key][1], new)
            proposed[key] = template.id, new
    return list(proposed.values())


def _with_platforms(row: Build, new: Build) -> Build:
    platforms = tuple(dict.fromkeys(row.platforms + new.platforms))
    return replace(row, platforms=platforms, default_index=new.default_index | row.default_index)


def _wider(row: Build, new: Build) -> Iterator[Build]:
    """Yields the ways to widen `row` so that it also covers `new`."""
    torch, (low, high) = new.torch[0], row.torch
    if within(torch, row.torch):
        if all(same_arch(row, platform) for platform in new.platforms) or not row.targets:
            yield _with_platforms(row, new)
    elif set(new.platforms) == set(row.platforms):
        if not at_least(torch, low):
            yield replace(row, torch=(torch, high), default_index=_pinned(row))
            return
        if high.count(".") == 1:  # the range ends at a whole minor release, so try to keep it that way
            yield replace(row, torch=(low, torch.rpartition(".")[0]), default_index=_pinned(row))
        yield replace(row, torch=(low, torch), default_index=_pinned(row))


def _pinned(row: Build) -> dict[Platform, Range]:
    """Returns the row's `default_index` with closed ranges.

    An open end would claim that the default index's torch has the same CUDA in the added releases.
    """
    if row.backend != "cuda":
        return row.default_index
    return {
        name: (low or row.torch[0], high or row.torch[1]) for name, (low, high) in row.default_index.items()
    }


def _widen(rows: list[Build], row: Build, new: Build, releases: Sequence[Release], survey: Survey) -> bool:
    """Widens `row` within `rows` to cover `new`, if all that this adds is served. Returns whether it does."""
    if set(_claims(new, releases)) <= set(_claims(row, releases)) and row.backend == new.backend:
        return True  # an earlier widening covers it already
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


def _insert(rows: list[Build], template_id: str, new: Build) -> None:
    """Adds the row after its template, or for a newer ROCm from AMD before all older ones."""
    position = next(index for index, row in enumerate(rows) if row.id == template_id)
    template, rocm = rows[position], _rocm_version(new)
    if new.per_device and rocm > _rocm_version(template):
        # Of two builds that rank alike the plan takes the earlier row, and the newer ROCm should win.
        older = (i for i, row in enumerate(rows) if row.index == new.index and _rocm_version(row) < rocm)
        position = next(older)
    else:
        position += 1
    rows.insert(position, replace(new, id=_free_id(rows, template, new)))


def _rocm_version(row: Build) -> tuple[int, ...]:
    return numbers(row.label.removeprefix("rocm")) if row.per_device else ()


def _free_id(rows: Sequence[Build], template: Build, new: Build) -> str:
    """Returns the first of `cu130`, `cu130-2.15.0`, `cu130-2.15.0-2` and so on that no row has."""
    if new.label == template.label:
        stem = template.id
    elif new.per_device:
        stem = f"amd-rocm{new.runtime}"
    elif all(platform.endswith("aarch64") for platform in new.platforms):
        stem = f"{new.label}-arm"
    else:
        stem = new.label
    dated = f"{stem}-{new.torch[0]}"
    names = chain([stem, dated], (f"{dated}-{number}" for number in count(2)))
    taken = {row.id for row in rows}
    return next(name for name in names if name not in taken)
