"""Tries llama.cpp's builds in ranked order, until one passes verification."""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
from enum import IntEnum
from pathlib import Path

import msgspec
from msgspec.structs import replace

from trainready.core import documents
from trainready.core.errors import BuildFault, TrainreadyError, Unreachable
from trainready.core.text import listed
from trainready.env.build.context import InstallContext
from trainready.env.inspect import contents
from trainready.env.store import links, state
from trainready.env.store.deleting import survey
from trainready.env.store.home_layout import rules
from trainready.env.store.mounts import require_exec
from trainready.env.verify.verification import verify_generation
from trainready.hardware.manifests import Manifests
from trainready.llamacpp import archives, devices, smoke_test, source, store
from trainready.llamacpp.build import EXE, PROGRAMS, LlamaCpp
from trainready.llamacpp.store import Stored, VerifiedBuild
from trainready.resolve.llamacpp import LlamaCandidate, rank_llama_builds
from trainready.resolve.plan import Plan

SERVER = PROGRAMS[0] + EXE
# Where wheels keep CUDA, ROCm and oneAPI, relative to site-packages. On Windows, torch includes CUDA.
WHEEL_LIBRARIES = {
    "cuda": ("torch/lib",) if sys.platform == "win32" else ("nvidia/cu*/lib", "nvidia/nvjitlink/lib"),
    "rocm": ("_rocm_sdk_*/bin",) if sys.platform == "win32" else ("_rocm_sdk_*/lib", "_rocm_sdk_*/lib/*/lib"),
    "sycl": ("../..",),
}


class Deferred(Exception):
    """The best remaining build must be compiled, and compiling was not allowed."""


class Tier(IntEnum):
    """How fast a backend is. Lower is better."""

    NATIVE = 0  # the GPU vendor's own: CUDA, ROCm, Metal or SYCL
    VULKAN = 1
    CPU = 2


def _tier(backend: str) -> Tier:
    return {"cpu": Tier.CPU, "vulkan": Tier.VULKAN}.get(backend.lower(), Tier.NATIVE)


def _tier_of(build: LlamaCpp) -> Tier:
    return _tier(build.devices[0].kind) if build.devices else Tier.CPU


class LlamaCppInstaller:
    """Tries the ranked builds for one plan, and remembers why each one failed."""

    def __init__(self, context: InstallContext, plan: Plan, manifests: Manifests, wanted: str) -> None:
        self.context = context
        self.plan = plan
        self.manifests = manifests
        self.home = context.home
        self.generation = state.active_generation(self.home)
        self.torch = self.generation.record().candidate
        self.ranking = rank_llama_builds(plan.machine, plan.gpus, self.torch, wanted, manifests)
        self.faults: list[tuple[LlamaCandidate, TrainreadyError]] = []
        self.deferred: LlamaCandidate | None = None

    @property
    def identity(self) -> str:
        """A hash that changes whenever another candidate might work."""
        facts = [self.ranking, self.plan.gpus, self.torch.version, self.torch.env]
        return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]

    def keep_only_local(self, *, prebuilts: bool) -> None:
        """Drops the candidates that need a download or a compiler. `prebuilts` keeps the unpacked ones."""

        def is_local(candidate: LlamaCandidate) -> bool:
            if candidate.origin == "prebuilt":
                return prebuilts and self._is_unpacked(candidate)
            return candidate.origin != "source"

        self.ranking = replace(self.ranking, candidates=tuple(filter(is_local, self.ranking.candidates)))

    def best(self, old: Stored, *, may_compile: bool) -> Stored:
        """Finds the best build that works, and returns the state to store.

        A working build is replaced only by one of a better tier, or by a newer release of the same tier.
        """
        wanted = self.ranking.wanted
        best = self._verify_again(old.verified) if old.verified and old.wanted == wanted else None
        for candidate in self.ranking.candidates:
            if best and not self._may_replace(candidate, best):
                continue
            try:
                found = self._try(candidate, may_compile=may_compile and not best)
            except Deferred:
                self.deferred = candidate
                break
            except TrainreadyError as fault:
                self.context.reporter.log(f"llama.cpp, {candidate.title}: {fault.message}\n{fault.details}")
                self.faults.append((candidate, fault))
                if isinstance(fault, smoke_test.NoSmokeGguf):  # no other build could be tested either
                    break
            else:
                if found:
                    best = found
                    break
        # After a failed download, a better build may still work next time.
        download_failed = any(
            isinstance(fault, archives.NotFetched | Unreachable) for _, fault in self.faults
        )
        reasons = dict.fromkeys(f"{candidate.title}: {fault.message}" for candidate, fault in self.faults)
        settled = self.identity if best and not download_failed else None
        return Stored(wanted, best, settled, tuple(reasons))

    def _may_replace(self, candidate: LlamaCandidate, current: VerifiedBuild) -> bool:
        tier, current_tier = _tier(candidate.backend), _tier_of(current.build)
        if candidate.origin == "path":  # it may reach the GPU through Vulkan, which only beats the CPU
            return current_tier == Tier.CPU and tier != Tier.CPU
        is_new_release = candidate.origin == "prebuilt" and current.tag != self.ranking.tag
        return tier < current_tier or (tier == current_tier and is_new_release)

    def _verify_again(self, verified: VerifiedBuild) -> VerifiedBuild | None:
        """Returns None if the build no longer works. A damaged build of ours is deleted, to be made again."""
        build = replace(verified.build, env=self._variables())
        try:
            if verified.tag and not verified.files.items() <= store.sizes(build).items():
                raise BuildFault("its files have changed", hint="")
            return self._verify(build, verified.tag, on_gpu=bool(build.devices and self.plan.gpus))
        except (TrainreadyError, OSError) as error:
            self.context.reporter.log(f"llama.cpp in {build.folder} no longer works: {error}")
        # A compiled build took too long to be deleted over a GPU that may only be busy.
        was_tested = smoke_test.has_smoke_gguf(self.generation)
        if (build.origin == "prebuilt" and was_tested) or store.damage(verified, self.generation):
            self._delete(self._folders_of(build))
        return None

    def _folders_of(self, build: LlamaCpp) -> set[Path]:
        """Returns the folders under `builds` that hold the build's programs or libraries."""
        used = [Path(path) for path in (build.folder, *build.libraries)]
        folders = self.home.llama.glob("builds/*")
        return {folder for folder in folders if any(path.is_relative_to(folder) for path in used)}

    def delete_unused(self, in_use: VerifiedBuild) -> None:
        """Deletes all builds except the one in use, the release's source, and what was compiled from it."""
        machine = self.plan.machine
        kept = self._folders_of(in_use.build)
        for candidate in rank_llama_builds(
            machine, self.plan.gpus, self.torch, "source", self.manifests
        ).candidates:
            kept.add(source.folder_of(candidate, self.home))
            kept.add(archives.folder_of(candidate.downloads[0], self.home))
        if self.generation.node_file.exists():  # the login node runs the CPU prebuilt
            for candidate in rank_llama_builds(machine, (), self.torch, "cpu", self.manifests).candidates:
                kept |= {archives.folder_of(download, self.home) for download in candidate.downloads}
        self._delete(set(self.home.llama.glob("builds/*")) - kept)

    def _delete(self, folders: set[Path]) -> None:
        for folder in folders:
            survey(folder, rules(self.home)[self.home.llama]).delete()

    def _variables(self) -> dict[str, str | None]:
        return {**dict.fromkeys(self.torch.unset_env), **self.torch.env}

    def _is_unpacked(self, candidate: LlamaCandidate) -> bool:
        return all(archives.folder_of(download, self.home).is_dir() for download in candidate.downloads)

    def _try(self, candidate: LlamaCandidate, *, may_compile: bool) -> VerifiedBuild | None:
        """Gets and verifies one candidate. Returns None for the candidate on PATH if there is none."""
        libraries = self._shared_libraries(candidate)
        if candidate.downloads:
            require_exec(self.home.llama)
        if candidate.origin == "path":
            server = shutil.which(SERVER)
            if not server:
                return None
            folder = Path(server).absolute().parent
        elif candidate.origin == "given":
            folder = Path(candidate.path or "")
        elif candidate.origin == "source":
            folder = source.folder_of(candidate, self.home)
            if not folder.is_dir():
                source.require_tools(candidate, self.manifests)
                if not may_compile:
                    raise Deferred
                source.compile_build(self.context, candidate, self.manifests)
        else:
            folder, own_libraries = self._unpack_prebuilt(candidate)
            libraries += own_libraries
        build = LlamaCpp(
            folder=str(folder), origin=candidate.origin, libraries=libraries, env=self._variables()
        )
        tag = self.ranking.tag if candidate.downloads else None
        return self._verify(build, tag, on_gpu=candidate.backend != "cpu")

    def _unpack_prebuilt(self, candidate: LlamaCandidate) -> tuple[Path, tuple[str, ...]]:
        """Returns the folder of its programs, and the folders of the CUDA runtime that came with it."""
        unreachable = next((fault for _, fault in self.faults if isinstance(fault, Unreachable)), None)
        if unreachable and not self._is_unpacked(candidate):
            raise unreachable  # one host serves all prebuilts, and each attempt waits through its retries
        programs, *runtimes = (archives.unpack(self.context, download) for download in candidate.downloads)
        server = archives.find_file(programs, SERVER)
        if not server:
            raise BuildFault(f"its archive holds no {SERVER}", hint=archives.ELSEWHERE)
        for program in server.parent.glob("llama-*"):  # a zip stores no file modes
            program.chmod(0o755)
        found = (archives.find_file(folder, "*cudart*") for folder in runtimes)
        return server.parent, tuple(str(library.parent) for library in found if library)

    def _shared_libraries(self, candidate: LlamaCandidate) -> tuple[str, ...]:
        """Returns the folders of the GPU libraries that it loads from the environment or the system."""
        if candidate.libraries == "environment":
            site = contents.site_packages(links.or_target(self.home.current, self.generation.venv))
            patterns = WHEEL_LIBRARIES[candidate.backend]
            return tuple(
                os.path.normpath(path) for pattern in patterns for path in sorted(site.glob(pattern))
            )
        system = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
        if candidate.libraries == "system" and system.is_dir():
            return (str(system),)
        return ()

    def _verify(self, build: LlamaCpp, tag: str | None, *, on_gpu: bool) -> VerifiedBuild:
        """Checks that the build sees the planned GPUs, and generates the right tokens on them."""
        reporter, plan = self.context.reporter, self.plan
        found = smoke_test.listed_devices(build)
        unselected = [gpu for number, gpu in enumerate(plan.machine.gpus) if number not in plan.selected]
        build = replace(build, devices=devices.planned(found, plan.gpus, unselected) if on_gpu else ())
        if on_gpu and not build.devices:
            seen = f"only {listed(device.name for device in found)}" if found else "no GPU"
            message = f"it lists {seen}, so it would leave the {plan.gpus[0].name} idle"
            raise BuildFault(message, hint=smoke_test.OTHER_BUILD)
        if not smoke_test.has_smoke_gguf(self.generation):
            smoke_test.require_smoke_gguf(self.generation, verify_generation(self.generation, reporter))
        with reporter.working("Verifying llama.cpp on the smoke test's model"):
            smoke_test.verify_build(build, self.generation)
        return VerifiedBuild(
            build=build, created=documents.now(), tag=tag, torch=self.torch.version, files=store.sizes(build)
        )
