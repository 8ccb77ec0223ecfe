"""Ranks the ways to get llama.cpp on a machine. It does no I/O: the installer tries each in turn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, get_args

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from trainready.core.text import listed
from trainready.core.versions import at_least, within
from trainready.hardware.machine import Gpu, Machine, Vendor
from trainready.hardware.manifests import LlamaAsset, LlamaBackend, LlamaRelease, Manifests, matches
from trainready.resolve.drivers import beyond_cuda, needed_driver
from trainready.resolve.plan import Candidate

AUTO, NONE, SOURCE = "auto", "none", "source"
KEYWORDS = (AUTO, NONE, SOURCE, *get_args(LlamaBackend))
"""The keywords of `--llama-cpp`. Any other value is the path of the user's own build."""
NATIVE: dict[Vendor, LlamaBackend] = {"amd": "rocm", "nvidia": "cuda", "intel": "sycl", "apple": "metal"}
NAMES = {"rocm": "ROCm", "cuda": "CUDA", "metal": "Metal", "sycl": "SYCL", "vulkan": "Vulkan", "cpu": "CPU"}

Origin = Literal["prebuilt", "source", "path", "given"]


class Download(Struct, frozen=True):
    url: str
    sha256: str | None  # if None, the hash that GitHub publishes for the release is used


class LlamaCandidate(Struct, frozen=True, kw_only=True):
    """One way to get llama.cpp: a prebuilt archive, a source build, or a build that the user has."""

    id: str
    origin: Origin
    backend: LlamaBackend  # the user's own build may reach the GPU through any
    downloads: tuple[Download, ...] = ()
    download_bytes: int = 0
    libraries: Literal["own", "environment", "system"] = "own"
    flags: tuple[str, ...] = ()
    path: str | None = None

    @property
    def title(self) -> str:
        name = NAMES[self.backend]
        borrowed = f" (on the {self.libraries}'s libraries)" if self.libraries != "own" else ""
        return {
            "prebuilt": f"the {name} prebuilt{borrowed}",
            "source": f"a {name} build from source",
            "path": f"a {'CPU' if self.backend == 'cpu' else 'GPU'} build on PATH",
            "given": f"the build in {self.path}",
        }[self.origin]


class LlamaCandidates(Struct, frozen=True):
    tag: str
    wanted: str
    candidates: tuple[LlamaCandidate, ...] = ()
    rejected: dict[str, str] = {}  # by the asset's id

    @property
    def is_unmet(self) -> bool:
        return not self.candidates and self.wanted not in (AUTO, NONE)

    def document(self) -> dict[str, object]:
        rejected = [{"id": name, "reason": reason} for name, reason in self.rejected.items()]
        return {
            "tag": self.tag,
            "wanted": self.wanted,
            "candidates": to_builtins(self.candidates),
            "rejected": rejected,
        }


def rank_llama_builds(
    machine: Machine, gpus: Sequence[Gpu], torch: Candidate, wanted: str, manifests: Manifests
) -> LlamaCandidates:
    """Returns the candidates, best first.

    GPU builds rank above CPU builds. Among either, the order is: prebuilt, found on PATH, compiled here.
    """
    release = manifests.llama[0]
    backends: list[LlamaBackend] = [NATIVE[gpus[0].vendor], "vulkan"] if gpus else []
    if wanted == NONE:
        return LlamaCandidates(release.id, wanted)
    if wanted not in KEYWORDS:
        # The user's own build is tried on the GPU first, and then on the CPU.
        to_try: list[LlamaBackend] = [*backends[:1], "cpu"]
        given = (LlamaCandidate(id="given", origin="given", backend=each, path=wanted) for each in to_try)
        return LlamaCandidates(release.id, wanted, tuple(given))

    tiers: list[list[LlamaBackend]] = [backends, ["cpu"]] if gpus else [["cpu"]]
    candidates: list[LlamaCandidate] = []
    rejected = {}
    for tier in tiers:
        for backend in tier:
            prebuilt = []
            for asset in _assets_for(backend, machine, manifests):
                if reason := _why_rejected(asset, machine, gpus, torch, manifests):
                    rejected[asset.id] = reason
                else:
                    variants = _prebuilt_variants(asset, release, machine, torch)
                    prebuilt += [replace(variant, backend=backend) for variant in variants]
            # Builds that bring their own libraries are the larger downloads, so they come last.
            candidates += sorted(prebuilt, key=lambda each: each.libraries == "own")
        candidates.append(LlamaCandidate(id="path", origin="path", backend=tier[0]))
        for backend in tier:
            candidates += _source_builds(backend, release, machine, gpus, manifests)
    if wanted != AUTO:
        candidates = [
            each for each in candidates if wanted in (each.origin, each.backend) and each.origin != "path"
        ]
    return LlamaCandidates(release.id, wanted, tuple(candidates), rejected)


def _assets_for(backend: LlamaBackend, machine: Machine, manifests: Manifests) -> list[LlamaAsset]:
    backends = ("cpu", "metal") if backend == "cpu" else (backend,)  # a Mac's one archive serves its CPU too
    platform = machine.system.platform
    return [each for each in manifests.llama_asset if each.backend in backends and each.platform == platform]


def _why_rejected(
    asset: LlamaAsset,
    machine: Machine,
    gpus: Sequence[Gpu],
    torch: Candidate,
    manifests: Manifests,
) -> str | None:
    system = machine.system
    if system.abi_version and not at_least(system.abi_version, asset.floor):
        base = "macOS" if system.os == "macos" else "glibc"
        return f"it needs {base} {asset.floor}, and this is {system.abi_version}"
    if asset.backend == "vulkan" and system.os == "wsl":
        return "WSL has no Vulkan driver for the GPU"
    if asset.backend != "cpu":
        for gpu in gpus:
            if reason := _why_no_code(asset, gpu, machine, torch):
                return reason
    if asset.backend == "cuda" and (
        beyond_cuda(asset.runtime, machine) or needed_driver(gpus, asset.runtime, system, manifests)
    ):
        return f"the driver is too old for CUDA {asset.runtime}"
    if asset.borrows and not asset.runtime_file and not _library_sources(asset, machine, torch):
        return f"it brings no {NAMES[asset.backend]}, and neither torch's nor the system's is new enough"
    return None


def _why_no_code(asset: LlamaAsset, gpu: Gpu, machine: Machine, torch: Candidate) -> str | None:
    """Says why the archive has no code that this GPU can run, or returns None."""
    overridden = torch.targets if gpu.vendor == "amd" and gpu.arch not in torch.targets else ()
    if any(matches(arch, asset.targets) for arch in overridden or [gpu.arch]):
        return None
    if asset.ptx_from is None or (gpu.arch and int(gpu.arch[3:]) < asset.ptx_from):
        return f"it holds no code for {gpu.arch or gpu.name}"
    # Machine code runs on any driver of its CUDA major. PTX is compiled by the driver, which must know it.
    if machine.cuda_version and not at_least(machine.cuda_version, asset.runtime):
        return f"on this GPU it needs a driver for CUDA {asset.runtime}, not {machine.cuda_version}"
    return None


def _library_sources(
    asset: LlamaAsset, machine: Machine, torch: Candidate
) -> list[Literal["environment", "system"]]:
    """Returns where the archive can take its CUDA or ROCm libraries from, other than a download."""
    sources: list[Literal["environment", "system"]] = []
    if asset.borrows and torch.label and within(torch.runtime or "", asset.borrows):
        sources.append("environment")
    if asset.system_runtime and machine.rocm_version and within(machine.rocm_version, asset.system_runtime):
        sources.append("system")
    return sources


def _prebuilt_variants(
    asset: LlamaAsset, release: LlamaRelease, machine: Machine, torch: Candidate
) -> Iterator[LlamaCandidate]:
    """Yields a candidate for each source of the archive's CUDA or ROCm libraries."""

    def download(file: str, sha256: str | None) -> Download:
        return Download(f"{release.assets}/{file}".replace("{tag}", release.id), sha256)

    bare = LlamaCandidate(
        id=asset.id,
        origin="prebuilt",
        backend=asset.backend,
        downloads=(download(asset.file, asset.sha256),),
        download_bytes=asset.download_mb * 10**6,
    )
    yield from (replace(bare, libraries=source) for source in _library_sources(asset, machine, torch))
    if asset.runtime_file:
        downloads = (*bare.downloads, download(asset.runtime_file, asset.runtime_sha256))
        yield replace(
            bare, downloads=downloads, download_bytes=bare.download_bytes + asset.runtime_mb * 10**6
        )
    elif not asset.borrows:
        yield bare


def source_of(release: LlamaRelease) -> Download:
    return Download(release.archive.replace("{tag}", release.id), release.sha256)


def _source_builds(
    backend: LlamaBackend, release: LlamaRelease, machine: Machine, gpus: Sequence[Gpu], manifests: Manifests
) -> Iterator[LlamaCandidate]:
    targets = ";".join(dict.fromkeys((gpu.arch or "native").removeprefix("sm_") for gpu in gpus))
    for recipe in manifests.llama_recipe:
        if recipe.id == backend and machine.system.os in recipe.systems:
            flags = tuple(flag.replace("{targets}", targets) for flag in (*release.flags, *recipe.flags))
            yield LlamaCandidate(
                id=f"source-{backend}",
                origin="source",
                backend=backend,
                downloads=(source_of(release),),
                flags=flags,
            )


def why_empty(ranked: LlamaCandidates, gpus: Sequence[Gpu]) -> str:
    where = listed(gpu.title for gpu in gpus) if gpus else "a machine that trains on its CPU"
    return f"`--llama-cpp {ranked.wanted}` does not serve {where} on this system"
