"""The way down llama.cpp's ladder, to the first build that passes its proof."""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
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
from trainready.resolve.llamacpp import LlamaCandidate, ladder
from trainready.resolve.plan import Plan

SERVER = PROGRAMS[0] + EXE
# Where wheels keep CUDA, ROCm and oneAPI, from site-packages. Windows' torch holds CUDA itself.
WHEEL_LIBRARIES = {
    "cuda": ("torch/lib",) if sys.platform == "win32" else ("nvidia/cu*/lib", "nvidia/nvjitlink/lib"),
    "rocm": ("_rocm_sdk_*/bin",) if sys.platform == "win32" else ("_rocm_sdk_*/lib", "_rocm_sdk_*/lib/*/lib"),
    "sycl": ("../..",),
}


class Deferred(Exception):
    """The best build that is left must be compiled, and nobody has asked for that."""


def _tier(backend: str) -> int:
    return {"cpu": 2, "vulkan": 1}.get(backend.lower(), 0)


def _tier_of(build: LlamaCpp) -> int:
    return _tier(build.devices[0].kind if build.devices else "cpu")


class LlamaCppInstaller:
    def __init__(self, context: InstallContext, plan: Plan, manifests: Manifests, wanted: str) -> None:
        self.context, self.plan, self.manifests, self.home = context, plan, manifests, context.home
        self.generation = state.active_generation(self.home)
        self.torch = self.generation.record().candidate
        self.ladder = ladder(plan.machine, plan.gpus, self.torch, wanted, manifests)
        self.faults: list[tuple[LlamaCandidate, TrainreadyError]] = []
        self.deferred: LlamaCandidate | None = None

    @property
    def identity(self) -> str:
        """Changes whenever another rung might work."""
        facts = [self.ladder, self.plan.gpus, self.torch.version, self.torch.env]
        return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]

    def best(self, old: Stored, *, may_compile: bool) -> Stored:
        """A build that still works gives way only to a better one, or to a newer of its own tier."""
        wanted = self.ladder.wanted
        kept = self._still_working(old.proven) if old.proven and old.wanted == wanted else None
        for rung in self.ladder.rungs:
            if kept and not self._may_replace(rung, kept):
                continue
            try:
                found = self._try(rung, may_compile=may_compile and not kept)
            except Deferred:
                self.deferred = rung
                break
            except TrainreadyError as fault:
                self.context.reporter.log(f"llama.cpp, {rung.title}: {fault.message}\n{fault.details}")
                self.faults.append((rung, fault))
                if isinstance(fault, smoke_test.NoSpecimen):  # no other build could be tested either
                    break
            else:
                if found:
                    kept = found
                    break
        unsure = any(isinstance(fault, archives.NotFetched | Unreachable) for _, fault in self.faults)
        reasons = tuple(dict.fromkeys(f"{rung.title}: {fault.message}" for rung, fault in self.faults))
        return Stored(wanted, kept, self.identity if kept and not unsure else None, reasons)

    def _may_replace(self, rung: LlamaCandidate, kept: VerifiedBuild) -> bool:
        tier, old = _tier(rung.backend), _tier_of(kept.build)
        if rung.origin == "path":  # it may reach the GPU through Vulkan, which only beats the CPU
            return old == _tier("cpu") > tier
        return tier < old or (tier == old and kept.tag != self.ladder.tag and rung.origin == "prebuilt")

    def _still_working(self, proven: VerifiedBuild) -> VerifiedBuild | None:
        """Ours, if it is damaged, is deleted, so that it is unpacked or compiled anew."""
        build = replace(proven.build, env=self._variables())
        try:
            if proven.tag and any(
                store.sizes(build).get(name) != size for name, size in proven.files.items()
            ):
                raise BuildFault("its files have changed", hint="")
            on_gpu = bool(build.devices and self.plan.gpus)
            return self._proven(build, proven.tag, on_gpu=on_gpu)
        except (TrainreadyError, OSError) as error:
            self.context.reporter.log(f"llama.cpp in {build.folder} no longer works: {error}")
        # A compiled build is too dear to lose over a GPU that is busy just now.
        was_tested = smoke_test.has_specimen(self.generation)
        if (build.origin == "prebuilt" and was_tested) or store.damage(proven, self.generation):
            for folder in self._folders_of(build):
                survey(folder, rules(self.home)[self.home.llama]).delete()
        return None

    def _folders_of(self, build: LlamaCpp) -> set[Path]:
        used = [Path(each) for each in (build.folder, *build.libraries)]
        return {
            each
            for each in self.home.llama.glob("builds/*")
            if any(path.is_relative_to(each) for path in used)
        }

    def tidy(self, proven: VerifiedBuild) -> None:
        """Keeps the build in use, and the release's source with whatever has been compiled from it."""
        kept = self._folders_of(proven.build)
        for rung in ladder(self.plan.machine, self.plan.gpus, self.torch, "source", self.manifests).rungs:
            kept |= {source.folder_of(rung, self.home), archives.folder_of(rung.downloads[0], self.home)}
        if self.generation.node_file.exists():  # the login node runs the CPU prebuilt
            for rung in ladder(self.plan.machine, (), self.torch, "cpu", self.manifests).rungs:
                kept |= {archives.folder_of(download, self.home) for download in rung.downloads}
        for folder in set(self.home.llama.glob("builds/*")) - kept:
            survey(folder, rules(self.home)[self.home.llama]).delete()

    def _variables(self) -> dict[str, str | None]:
        return {**dict.fromkeys(self.torch.unset_env), **self.torch.env}

    def _try(self, rung: LlamaCandidate, *, may_compile: bool) -> VerifiedBuild | None:
        libraries = self._borrowed(rung)
        if rung.downloads:
            require_exec(self.home.llama)
        if rung.origin == "path":
            if not (found := shutil.which(SERVER)):
                return None
            folder = Path(found).absolute().parent
        elif rung.origin == "given":
            folder = Path(rung.path or "")
        elif rung.origin == "source":
            if not (folder := source.folder_of(rung, self.home)).is_dir():
                source.require_tools(rung, self.manifests)
                if not may_compile:
                    raise Deferred
                source.compiled(self.context, rung, self.manifests)
        else:
            folder, own = self._prebuilt(rung)
            libraries += own
        build = LlamaCpp(folder=str(folder), origin=rung.origin, libraries=libraries, env=self._variables())
        tag = self.ladder.tag if rung.downloads else None
        return self._proven(build, tag, on_gpu=rung.backend != "cpu")

    def _prebuilt(self, rung: LlamaCandidate) -> tuple[Path, tuple[str, ...]]:
        lost = next((fault for _, fault in self.faults if isinstance(fault, Unreachable)), None)
        if lost and not all(archives.folder_of(each, self.home).is_dir() for each in rung.downloads):
            raise lost  # one host serves them all, and each attempt takes its pauses
        programs, *runtimes = (archives.unpacked(self.context, each) for each in rung.downloads)
        if not (server := archives.shallowest(programs, SERVER)):
            raise BuildFault(f"its archive holds no {SERVER}", hint=archives.ELSEWHERE)
        for program in server.parent.glob("llama-*"):  # a zip keeps no modes
            program.chmod(0o755)
        found = (archives.shallowest(folder, "*cudart*") for folder in runtimes)
        return server.parent, tuple(str(library.parent) for library in found if library)

    def _borrowed(self, rung: LlamaCandidate) -> tuple[str, ...]:
        if rung.libraries != "environment":
            system = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
            return (str(system),) * (rung.libraries == "system" and system.is_dir())
        site = contents.site_packages(links.or_target(self.home.current, self.generation.venv))
        found = (path for pattern in WHEEL_LIBRARIES[rung.backend] for path in sorted(site.glob(pattern)))
        return tuple(map(os.path.normpath, found))

    def _proven(self, build: LlamaCpp, tag: str | None, *, on_gpu: bool) -> VerifiedBuild:
        reporter, gpus = self.context.reporter, self.plan.gpus
        found = smoke_test.listed_devices(build)
        others = [
            gpu for number, gpu in enumerate(self.plan.machine.gpus) if number not in self.plan.selected
        ]
        build = replace(build, devices=devices.planned(found, gpus, others) if on_gpu else ())
        if on_gpu and not build.devices:
            seen = f"only {listed(device.name for device in found)}" if found else "no GPU"
            raise BuildFault(
                f"it lists {seen}, so it would leave the {gpus[0].name} idle", hint=smoke_test.OTHER_BUILD
            )
        if not smoke_test.has_specimen(self.generation):
            smoke_test.require_specimen(self.generation, verify_generation(self.generation, reporter))
        with reporter.working("Verifying llama.cpp on the smoke test's model"):
            smoke_test.prove(build, self.generation)
        return VerifiedBuild(
            build=build, created=documents.now(), tag=tag, torch=self.torch.version, files=store.sizes(build)
        )
