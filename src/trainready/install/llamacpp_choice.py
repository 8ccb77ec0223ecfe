"""Decides which llama.cpp the user wants, and which builds could provide it."""

from __future__ import annotations

import shutil
from pathlib import Path

from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.core.text import listed
from trainready.env.api.choices import LLAMA_CPP, Choices
from trainready.hardware.manifests import Manifests
from trainready.resolve.llamacpp import AUTO, KEYWORDS, NONE, LlamaCandidates, rank_llama_builds
from trainready.resolve.plan import Plan

PROGRAM_FOLDERS = ("", "bin", "build/bin", "build/bin/Release")


def wanted_llama(choices: Choices, home: Home, *, use_stored: bool = True) -> str:
    """Returns a keyword such as `auto` or `vulkan`, or the folder of the user's own build."""
    is_requested = LLAMA_CPP in choices.with_profiles
    if LLAMA_CPP in choices.without_profiles:
        if choices.llama_cpp is not None or is_requested:
            raise BadInput("llama.cpp is both asked for and left out", hint="drop `--without llama-cpp`")
        return NONE
    if choices.llama_cpp is not None:
        keyword = choices.llama_cpp.strip().lower()
        return keyword if keyword in KEYWORDS else str(_program_folder(choices.llama_cpp))
    if not use_stored or not home.llama.exists():
        return AUTO
    from trainready.llamacpp import store  # slow to import

    stored = store.read(home).wanted
    return AUTO if stored == NONE and is_requested else stored


def _program_folder(given: str) -> Path:
    """Returns llama-server's folder, given the program, its folder, a prefix or a built checkout."""
    path = Path(given).expanduser().absolute()
    folders = [path.parent] if path.is_file() else [path / each for each in PROGRAM_FOLDERS]
    for folder in folders:
        if given.strip() and shutil.which(folder / "llama-server"):
            return folder
    hint = f"name llama-server or its folder, or one of {listed(word for word in KEYWORDS if word != NONE)}"
    raise BadInput(f"`--llama-cpp {given}` does not lead to a llama-server that can run", hint=hint)


def llama_candidates(plan: Plan, wanted: str, manifests: Manifests) -> LlamaCandidates:
    """Returns the llama.cpp builds that suit the plan's best torch, best first."""
    if not plan.candidates:
        return LlamaCandidates(manifests.llama[0].id, wanted)
    return rank_llama_builds(plan.machine, plan.gpus, plan.candidates[0], wanted, manifests)
