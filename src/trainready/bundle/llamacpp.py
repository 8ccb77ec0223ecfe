"""llama.cpp's archives for a bundle, so that `chat` and `serve` work with no network too."""

from __future__ import annotations

from pathlib import Path

from trainready.env.build.context import InstallContext
from trainready.llamacpp.archives import fetch_prebuilts, file_of
from trainready.resolve.llamacpp import NONE, LlamaCandidates


def prebuilts(context: InstallContext, steps: LlamaCandidates) -> list[Path]:
    found = fetch_prebuilts(context, steps)
    if not found and steps.wanted != NONE:
        cause = "no prebuilt is planned for that machine"
        if any(rung.origin == "prebuilt" for rung in steps.rungs):
            cause = "no prebuilt could be fetched"
        advice = "training needs none, and `--llama-cpp PATH` adopts a build there"
        context.reporter.warn(f"the bundle holds no llama.cpp, as {cause}; {advice}")
    return [context.wheelhouse.path_of(file_of(context, each)) for rung in found for each in rung.downloads]
