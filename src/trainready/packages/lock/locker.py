"""Finds the files to install for a candidate.

torch is chosen here, by exact version, so that no index setting can substitute another build.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from packaging.requirements import Requirement

from trainready.core.errors import BuildFault, Command, Unreachable
from trainready.core.text import listed, some
from trainready.core.versions import numbers
from trainready.hardware.machine import System
from trainready.hardware.manifests import matches
from trainready.packages.lock.binding import resolve_and_bind, torchvision_requirement
from trainready.packages.lock.lockfile import Lock
from trainready.packages.lock.resolver import Resolver
from trainready.packages.lock.target import Target
from trainready.packages.lock.vendor import VendorFiles
from trainready.packages.sources.download import Wheelhouse
from trainready.packages.sources.files import File, without_login
from trainready.packages.sources.listing import Listings, file_at
from trainready.packages.sources.parallel_download import PARALLEL_DOWNLOADS
from trainready.packages.sources.reachability import Reachability
from trainready.packages.sources.settings import IndexSettings, Source
from trainready.packages.sources.uv import IndexUnreachable, Uv
from trainready.resolve.plan import Candidate
from trainready_runtime.core.storage import rename

TRITON_NAMES = ("triton", "triton-rocm", "triton-xpu", "triton-windows", "pytorch-triton*")
# Not nvidia-ml-py, which many packages import on any GPU.
CUDA_ONLY = ("nvidia-[!m]*", "nvidia-mathdx", "cuda-*", "cupy-cuda*", "flashinfer-*", "jax-cuda*")
NO_TORCHVISION = "No source has a torchvision for {}. Going on without: only some vision models need it."
Offer = tuple[Source, File]
ChoosePython = Callable[[Sequence[str]], str]
"""Takes the Python versions that would do, best first, and picks one."""


class NotOffered(BuildFault):
    """No source that answered has this torch."""


class Locker:
    """Resolves a candidate's packages to files, with uv and the configured sources."""

    def __init__(self, uv: Uv, listings: Listings, system: System, scratch: Path) -> None:
        self.uv, self.listings, self.system, self.scratch = uv, listings, system, scratch
        self.reach = Reachability(listings, uv.reporter)

    def lock(
        self,
        candidate: Candidate,
        choose_python: ChoosePython,
        added: Sequence[str] = (),
        *,
        keep: bool = True,
    ) -> Lock:
        """Resolves the candidate and the `added` requirements to one file for each package.

        With `keep`, files that had to be downloaded to read their metadata stay in the home's wheelhouse.
        """
        pythons = [one for one in candidate.pythons if all(one in p.pythons for p in candidate.profiles)]
        if not pythons:
            raise BuildFault("no one Python suits its profiles", hint="give each a `--name` of its own")
        candidate = replace(candidate, pythons=tuple(pythons))
        fault: BuildFault | None = None
        for source, wheels in self._torch_offers(candidate):
            try:
                python = choose_python(list(wheels))
            except BuildFault as error:  # a later source may have a wheel for a Python that is here
                fault = fault or error
                continue
            return self._resolve(candidate, python, (source, wheels[python]), added, keep)
        settings = self.listings.settings
        # A default index that the user has named was among the sources above.
        can_ask_default = not (settings.no_index or settings.default_index or self.reach.default_failure())
        if candidate.on_default_index and can_ask_default:
            try:
                return self._resolve(candidate, choose_python(candidate.pythons), None, added, keep)
            except Unreachable as lost:
                self.reach.lose_default(lost)
        raise fault or self._not_offered(candidate)

    def _not_offered(self, candidate: Candidate) -> NotOffered:
        failure = self.listings.failure_of(self._vendor(candidate).url)
        if not failure and candidate.on_default_index:
            failure = self.reach.default_failure()
        if failure:
            return NotOffered(failure.message, hint=failure.hint)
        places = [
            "in your own sources",
            *(f"at {without_login(each.url)}" for each in self._vendors(candidate)),
        ]
        return NotOffered(
            f"no {self.system.platform} wheel is {' or '.join(places)}",
            hint="put its wheel in a folder, and name that in PIP_FIND_LINKS",
        )

    def companions(self, python: str, requirements: Sequence[str]) -> list[File]:
        """Returns the wheels for requirements that do not depend on torch."""
        with self._resolver(python) as resolver:
            return self._files_for_pins(resolver, resolver.pins(requirements, only_wheels=True))

    def exactly(self, candidate: Candidate, python: str, pins: Mapping[str, str]) -> list[File]:
        """Returns a file for each pinned version. The vendor's own packages are sought on its index."""
        with self._resolver(python) as resolver:
            labelled = (
                resolver.target.best(self.listings.offered(source, name, version))
                for name, version in pins.items()
                for source in self._vendors(candidate)
                if version.endswith(f"+{candidate.label}") or matches(name, candidate.own_packages)
            )
            vendors = {file.name: file for file in labelled if file}
            rest = {name: version for name, version in pins.items() if name not in vendors}
            return [*vendors.values(), *self._files_for_pins(resolver, rest)]

    def vendor_file(self, candidate: Candidate, python: str, requirement: str) -> File:
        """Finds one more of the vendor's packages, in a wheelhouse or a source that has this torch."""
        with self._resolver(python) as resolver:
            wheelhouses = [Source(url, flat=True) for url in resolver.settings.wheelhouses]
            sources = [
                *wheelhouses,
                *(source for source, _ in self._torch_offers(candidate)),
                *self._vendors(candidate),
            ]
            vendor = VendorFiles(
                resolver, self.listings, Wheelhouse(resolver.folder, self.listings.client), ()
            )
            return vendor.find(Requirement(requirement), sources)

    def build(self, python: str, sdist: Path, folder: Path) -> Path:
        """Builds a source distribution, and returns the path of its wheel in `folder`."""
        with self._resolver(python) as resolver:
            wheel = resolver.built(sdist)
            rename(wheel, folder / wheel.name)
        return folder / wheel.name

    @contextmanager
    def _resolver(self, python: str, glibc: str = "") -> Iterator[Resolver]:
        """Yields a resolver in a temporary folder. `glibc` is assumed if the machine states none."""
        system = replace(self.system, libc=self.system.libc or f"glibc {glibc}") if glibc else self.system
        self.scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            yield Resolver(self.uv, self.reach.settings(), Target(system, python), Path(folder))

    def reachable_settings(self) -> IndexSettings:
        return self.reach.settings()

    def _vendor(self, candidate: Candidate) -> Source:
        return Source(self.listings.settings.mirrored(candidate.index))

    def _vendors(self, candidate: Candidate) -> list[Source]:
        return self._sources_at(candidate.index)

    def _sources_at(self, index: str | None) -> list[Source]:
        settings = self.listings.settings
        return [Source(settings.mirrored(index))] if index and not settings.no_index else []

    def _torch_offers(self, candidate: Candidate) -> Iterator[tuple[Source, dict[str, File]]]:
        """Yields each source that has this torch, with its wheel for each Python version."""
        repackers = {
            source: each.name
            for each in candidate.profiles
            if each.own_torch
            for source in self._sources_at(each.index)
        }
        for source in (*repackers, *self.listings.settings.user_sources, *self._vendors(candidate)):
            # A version without a label says which build it is only on the default index, or its vendor's.
            versions = []
            if candidate.label or source == self._vendor(candidate):
                versions.append(candidate.version)
            if candidate.on_default_index:
                versions.append(candidate.torch)
            files = [
                file
                for version in versions
                for file in self.listings.offered(source, "torch", version)
                if file.is_wheel
            ]
            if source in repackers:  # the vendor's own wheel has the same file name, and other contents
                tag = "1" + repackers[source].replace("-", "_")
                files = [file.with_build_tag(tag) for file in files]
            wheels = {
                python: Target(self.system, python).best(files) for python in candidate.pythons if files
            }
            if any(wheels.values()):
                yield source, {python: wheel for python, wheel in wheels.items() if wheel}

    def _resolve(
        self, candidate: Candidate, python: str, offer: Offer | None, added: Sequence[str], keep: bool
    ) -> Lock:
        """Locks the candidate. If the default index is unreachable, it retries with the user's sources."""

        def attempt() -> Lock:
            glibc = max((each.glibc for each in candidate.profiles), key=numbers, default="")
            with self._resolver(python, glibc) as resolver:
                store = Wheelhouse(self.uv.home.wheelhouse if keep else resolver.folder, self.listings.client)
                return Lock(python, self._files(candidate, resolver, store, offer, added))

        try:
            return attempt()
        except BuildFault as fault:
            if not (lost := self.reach.default_failure()):
                raise
            # The remaining sources may have everything for a lower-ranked build.
            kind = BuildFault if self.reach.settings().user_sources else Unreachable
            raise kind(f"{fault.message}; {lost.message}", details=fault.details, hint=lost.hint) from None
        except IndexUnreachable as lost:
            # The named sources have answered, so this is uv's own default. They may hold all that is needed.
            settings = self.reach.settings()
            if not offer or settings.default_index or settings.no_index or not settings.user_sources:
                raise
            self.reach.lose_default(lost)
        return self._resolve(candidate, python, offer, added, keep)

    def _files(
        self,
        candidate: Candidate,
        resolver: Resolver,
        store: Wheelhouse,
        offer: Offer | None,
        added: Sequence[str],
    ) -> tuple[File, ...]:
        """Binds the vendor's packages to their files, and has uv resolve the others around them."""
        # The user's other indexes are left out: one may mirror the default index, with its placeholders.
        wheelhouses = [Source(url, flat=True) for url in resolver.settings.wheelhouses]
        offering = [offer[0]] if offer else []
        sources = [*wheelhouses, *offering, *self._vendors(candidate)]
        origins = [((*candidate.own_packages, "amd-torchvision-*"), sources)]
        origins += [
            (each.own_packages, wheelhouses + self._sources_at(each.index)) for each in candidate.profiles
        ]
        vendor = VendorFiles(resolver, self.listings, store, origins, sources)
        if offer:
            vendor.bind(offer[1])
        for url in filter(None, (each.wheel for each in candidate.profiles)):
            vendor.bind(self._wheel_at(url, wheelhouses))
        version = offer[1].version if offer else candidate.torch
        required = [line for line in candidate.requirements if line != candidate.optional_triton]
        wanted = [f"torch[{candidate.device_extras}]==={version}", *required, *added]
        vendor.follow(wanted)
        left_out = candidate.left_out
        if candidate.profiles and _has_own_triton(vendor):
            left_out.append("triton")
        resolve = partial(
            resolver.pins,
            only_wheels=not added,
            sdists=[name for each in candidate.profiles for name in each.sdists],
            left_out=left_out,
            preferred=candidate.tested.get(resolver.target.python),
        )
        if candidate.optional_triton:
            try:
                resolver.pins([candidate.optional_triton], only_wheels=True)
                wanted.append(candidate.optional_triton)
            except BuildFault:
                self.uv.reporter.warn(f"no source has {candidate.optional_triton}; going on without Triton")
        pins = resolve_and_bind(vendor, candidate, wanted, resolve)
        bound = dict(vendor.files)
        if not candidate.bare and "torchvision" not in pins:
            try:
                torchvision = torchvision_requirement(vendor, candidate, wanted, resolve)
                pins = resolve_and_bind(vendor, candidate, [*wanted, torchvision], resolve)
                bound = dict(vendor.files)
            except BuildFault as fault:
                self.uv.reporter.log(f"{fault.message}\n{fault.details}")
                self.uv.reporter.say(NO_TORCHVISION.format(candidate.title))
        _check_pins(candidate, pins)
        rest = {name: pin for name, pin in pins.items() if name not in bound}
        return (*bound.values(), *self._files_for_pins(resolver, rest))

    def _wheel_at(self, url: str, wheelhouses: Sequence[Source]) -> File:
        """Returns the wheel at a URL, or its copy in a wheelhouse if there is one."""
        if not (file := file_at(self.listings.settings.mirrored(url))):
            raise BuildFault(f"{without_login(url)} names no wheel", hint="correct the profile's `wheel`")
        copies = (each for house in wheelhouses for each in self.listings.offered(house, file.name))
        if copy := next((each for each in copies if each.filename == file.filename), None):
            return copy
        if self.listings.settings.no_index:
            raise BuildFault(f"no wheelhouse has {file.filename}", hint="put it in PIP_FIND_LINKS")
        return file

    def _files_for_pins(self, resolver: Resolver, pins: dict[str, str]) -> list[File]:
        listed_files = self._listed_wheels(resolver, pins)
        rest = {name: pin for name, pin in pins.items() if name not in listed_files}
        return [*listed_files.values(), *resolver.files(rest)]

    def _listed_wheels(self, resolver: Resolver, pins: dict[str, str]) -> dict[str, File]:
        """Finds wheels in the user's sources, since uv would download each file that has no hash."""
        sources = resolver.settings.user_sources
        if sources and sources[-1].url == resolver.settings.default_index:
            known = self.listings.offered(sources[-1], "torch")
            if known and all(file.sha256 for file in known):
                sources.pop()  # uv has its pages already

        def wheel_of(name: str) -> File | None:
            offers = (resolver.target.best(self.listings.offered(each, name, pins[name])) for each in sources)
            return next((file for file in offers if file and file.is_wheel), None)

        with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            return {file.name: file for file in pool.map(wheel_of, pins) if file}


def _has_own_triton(vendor: VendorFiles) -> bool:
    """Returns whether the build has a Triton under another name, which `triton` would overwrite."""
    return any(matches(name, TRITON_NAMES[1:]) for name in vendor.files)


def _check_pins(candidate: Candidate, pins: dict[str, str]) -> None:
    """Rejects a lock that lacks the GPU's code, has two Tritons, or brings CUDA packages to ROCm."""
    # To uv an unknown extra is only a warning, and torch without its kernels still lists the GPU.
    if missing := [name for name in candidate.device_packages if name not in pins]:
        raise BuildFault(
            f"it does not bring {listed(missing)}, the code for this GPU", hint=Command("plan", "--explain")
        )
    tritons = [name for name in pins if matches(name, TRITON_NAMES)]
    if len(tritons) > 1:
        message = f"{listed(tritons)} would overwrite each other"
        raise BuildFault(message, hint="leave out the package that asks for a second Triton")
    cuda_only = [name for name in pins if matches(name, CUDA_ONLY)]
    if cuda_only and candidate.backend == "rocm" and candidate.profiles:
        hint = "the profile's `leave_out` must name whatever asks for them; see docs/guides/profiles.md"
        raise BuildFault(f"it would bring {some(cuda_only)}, which only CUDA can use", hint=hint)
