"""Adds llama.cpp to a bundle, so that `chat` and `serve` work offline too."""

from __future__ import annotations

from pathlib import Path

from trainready.env.build.context import InstallContext
from trainready.llamacpp.archives import fetch_prebuilts, file_of
from trainready.resolve.llamacpp import NONE, LlamaCandidates


def prebuilts(context: InstallContext, ranking: LlamaCandidates) -> list[Path]:
    """Downloads the prebuilts for the target, and returns their archives. Warns if there are none."""
    found = fetch_prebuilts(context, ranking)
    if not found and ranking.wanted != NONE:
        cause = "no prebuilt is planned for that machine"
        if any(candidate.origin == "prebuilt" for candidate in ranking.candidates):
            cause = "no prebuilt could be fetched"
        advice = "training needs none, and `--llama-cpp PATH` adopts a build there"
        context.reporter.warn(f"the bundle holds no llama.cpp, as {cause}; {advice}")
    return [
        context.wheelhouse.path_of(file_of(context, each))
        for candidate in found
        for each in candidate.downloads
    ]
