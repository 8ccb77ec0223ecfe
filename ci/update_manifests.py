"""Proposes new torch builds, newer libraries and missing hashes. See docs/dev/updating-manifests.md."""

from __future__ import annotations

import argparse
import difflib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from updater import builds, hashes, libraries, releases, text
from updater.survey import Survey

from trainready.core.errors import TrainreadyError
from trainready.hardware.manifests import built_in_folder
from trainready.packages.sources.listing import Listings
from trainready.packages.sources.network import open_client
from trainready.packages.sources.settings import read_settings
from trainready_runtime.core.storage import replace_file


@dataclass
class Proposal:
    """A manifest's text before and after, and what could not be checked or is missing from an index."""

    path: Path
    before: str
    after: str
    unchecked: dict[str, str]
    lacking: Sequence[str] = ()


def propose_torch(folder: Path) -> Proposal:
    path = folder / "torch.toml"
    before, known = text.read(path, "release", "build")
    settings, today = read_settings(), date.today()
    with open_client(settings) as client:
        survey = Survey(Listings(client, settings), known.build)
        all_releases = releases.with_new(known.release, survey, today)
        all_builds = builds.with_new(known, all_releases, survey, today)
    after = text.rewritten(before, release=all_releases, build=all_builds)
    lacking = list(builds.lacking(all_builds, all_releases, survey))
    return Proposal(path, before, after, survey.unchecked, lacking)


def propose_libraries(folder: Path) -> Proposal:
    path = folder / "companions.toml"
    before, known = text.read(path, "stack", "tested")
    rows, unchecked = libraries.with_new(known, read_settings(), date.today())
    return Proposal(path, before, text.rewritten(before, tested=rows), unchecked)


def propose_hashes(folder: Path) -> Proposal:
    path = folder / "llama.toml"
    before, known = text.read(path, "llama", "llama_asset")
    rows, unchecked = hashes.filled_in(known, read_settings(), date.today())
    return Proposal(path, before, text.rewritten(before, llama_asset=rows), unchecked)


def show(proposal: Proposal, *, write: bool) -> None:
    path, before, after = proposal.path, proposal.before, proposal.after
    name = f"{path.parent.name}/{path.name}"
    lines = before.splitlines(keepends=True), after.splitlines(keepends=True)
    sys.stdout.writelines(difflib.unified_diff(*lines, f"a/{name}", f"b/{name}"))
    if write and after != before:
        replace_file(path, after.encode())

    report = [f"lacking: {line}" for line in proposal.lacking]
    report += [f"not checked: {subject}: {why}" for subject, why in proposal.unchecked.items()]
    if after == before:
        report.append(f"Nothing to propose for {path.name}.")
    else:
        report.append(f"Wrote {path}." if write else "Run it with --write to apply this.")
    print(*report, sep="\n", file=sys.stderr)


PARTS = {"torch": propose_torch, "libraries": propose_libraries, "hashes": propose_hashes}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="apply the diff, as well as printing it")
    parser.add_argument("--manifests", type=Path, default=built_in_folder(), metavar="DIR")
    parser.add_argument("--only", choices=PARTS, help="leave the other parts as they are")
    arguments = parser.parse_args()
    try:
        parts = [arguments.only] if arguments.only else list(PARTS)
        proposals = [PARTS[part](arguments.manifests.resolve()) for part in parts]
        for proposal in proposals:
            show(proposal, write=arguments.write)
        return 1 if any(proposal.unchecked for proposal in proposals) else 0
    except TrainreadyError as error:
        print(f"error: {error.message}\n\nhint: {error.hint}", file=sys.stderr)
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main())
