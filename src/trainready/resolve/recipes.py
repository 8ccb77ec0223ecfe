"""Adds source builds to a candidate: for a feature that no wheel provides, or on request."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from trainready.core.findings import Finding
from trainready.core.text import listed
from trainready.core.versions import within
from trainready.hardware.machine import Gpu, System
from trainready.hardware.manifests import Manifests, Recipe, matches
from trainready.resolve.plan import Candidate, SourceBuild


def with_source_builds(
    candidate: Candidate, gpus: Sequence[Gpu], system: System, extras: Sequence[str], manifests: Manifests
) -> Candidate:
    archs = sorted({gpu.arch or "" for gpu in gpus})
    for recipe in manifests.recipe:
        is_needed = recipe.gives in candidate.disabled if recipe.gives else recipe.package in extras
        if (
            is_needed
            and all(recipe.package != build.package for build in candidate.source_builds)
            and _suits(recipe, candidate, gpus, system)
            and within(candidate.runtime or "", recipe.runtime)
            and within(candidate.torch, recipe.torch)
        ):
            candidate = replace(
                candidate,
                source_builds=(*candidate.source_builds, _filled_in(recipe, archs, candidate)),
                requirements=(*candidate.requirements, *recipe.packages),
                disabled={part: why for part, why in candidate.disabled.items() if part != recipe.gives},
            )
    return candidate


def _suits(recipe: Recipe, candidate: Candidate, gpus: Sequence[Gpu], system: System) -> bool:
    return (
        recipe.backend == candidate.backend
        and system.os in recipe.systems
        and all(gpu.arch and matches(gpu.arch, recipe.archs) for gpu in gpus)
    )


def unmet_versions(
    candidate: Candidate, gpus: Sequence[Gpu], system: System, extras: Sequence[str], manifests: Manifests
) -> Iterator[str]:
    """Yields a message for each version that a requested recipe needs and the candidate lacks."""
    for recipe in manifests.recipe:
        if recipe.package not in extras or not _suits(recipe, candidate, gpus, system):
            continue
        runtime = "CUDA" if recipe.backend == "cuda" else "ROCm"
        needs = (runtime, candidate.runtime or "", recipe.runtime), ("torch", candidate.torch, recipe.torch)
        for name, version, (low, high) in needs:
            if not within(version, (low, high)):
                bound = f"{high} or older" if within(version, (low, "")) else f"{low} or newer"
                yield f"{recipe.package} needs {name} {bound}, and {candidate.title} has {version}"


def _filled_in(recipe: Recipe, archs: Sequence[str], candidate: Candidate) -> SourceBuild:
    """Returns the recipe with its placeholders replaced by these GPUs' architectures."""
    # Where ROCm comes as wheels, torch compiles extensions with those and ignores a system's hipcc.
    rocm_sdk = "hipcc" in recipe.tools and matches("rocm-sdk-devel", candidate.own_packages)
    runtime = candidate.runtime or ""
    capabilities = [int(arch[3:]) for arch in archs if arch.startswith("sm_")]
    flags = {
        "{gfx}": archs,
        "{sm}": [str(number) for number in capabilities],
        "{sm_family}": [str(number // 10 * 10) for number in capabilities],
        "{capability}": [f"{number // 10}.{number % 10}" for number in capabilities],
        "{runtime}": [runtime.replace(".", "")],
    }
    env = dict(recipe.env)
    for placeholder, values in flags.items():
        env = {name: text.replace(placeholder, ";".join(dict.fromkeys(values))) for name, text in env.items()}
    return SourceBuild(
        package=recipe.package,
        requested=not recipe.gives,
        origin=recipe.origin,
        sha256=recipe.sha256,
        tools=tuple(tool for tool in recipe.tools if not (rocm_sdk and tool == "hipcc")),
        rocm_sdk=rocm_sdk,
        build_packages=recipe.build_packages,
        env=env,
        job_mb=recipe.job_mb,
        tried=recipe.tried,
    )


def findings(candidate: Candidate) -> Iterator[Finding]:
    for build in candidate.source_builds:
        untried = "" if build.tried else "; this recipe has never been run"
        message = f"no wheel of {build.package} fits, so it will be compiled here{untried}"
        otherwise = "" if build.requested else "; without them the install goes on, and leaves it out"
        yield Finding("source-build", "info", message, f"have {listed(build.tools)} installed{otherwise}")
