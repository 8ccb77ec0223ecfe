"""Decides where each profile is installed.

A profile never changes the main environment's torch. In a named environment, the profile chooses torch.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from trainready.core.errors import BadInput
from trainready.core.findings import Finding
from trainready.core.text import listed
from trainready.core.versions import Range, at_least, within
from trainready.hardware.machine import Gpu, Machine
from trainready.hardware.manifests import Manifests, Profile, matches
from trainready.resolve import containers, recipes
from trainready.resolve.plan import Candidate, Placement, Plan, ProfileBuild
from trainready.resolve.request import Request

BARE = ("numpy", "psutil", "pip")  # what the profiles' checks need, where there is no training stack
NOTEBOOKS = "ipykernel"


def known_names(manifests: Manifests) -> list[str]:
    compiled = (recipe.package for recipe in manifests.recipe if not recipe.gives)
    return sorted({*(row.name for row in manifests.profile), *compiled})


def require_known(names: Collection[str], known: Sequence[str], flag: str = "--with") -> None:
    """Raises an error with a suggestion if a name is not among the known ones."""
    for name in (name for name in names if name not in known):
        import difflib

        near = difflib.get_close_matches(name[:100], known, 1, 0.6)
        near += [each for each in known if len(name) > 2 and (name in each or each in name)]
        question = f"did you mean `{near[0]}`? " if near else ""
        raise BadInput(f"`{flag} {name[:100]}` names no profile", hint=f"{question}There are {listed(known)}")


class Site(Struct, frozen=True):
    """A machine with its chosen GPUs, and the builds of torch that it can run."""

    machine: Machine
    gpus: Sequence[Gpu]
    candidates: Sequence[Candidate]
    manifests: Manifests

    def rows(self, name: str) -> list[Profile]:
        return [row for row in self.manifests.profile if row.name == name]

    def suits(self, row: Profile) -> bool:
        """Returns whether the row supports this backend, system and GPUs."""
        system = self.machine.system
        return (
            self.candidates[0].backend in row.backends
            and system.os in row.systems
            and system.arch in row.processors
            and all(matches(gpu.arch, row.archs) for gpu in self.gpus)
            and (system.os == "macos" or at_least(system.abi_version or row.glibc, row.glibc))
        )

    def _driver_runs(self, row: Profile) -> bool:
        """Returns whether the driver can run an image, judged by whether it runs a torch of that runtime."""
        return any(not _unmet_version(row, each) for each in self.candidates)

    def with_profiles(self, candidate: Candidate, request: Request) -> Candidate:
        """Returns the candidate with each requested profile that is compatible with it."""
        names = [name for name in request.extras if self.rows(name)]
        if request.name and names:
            own = [line for line in candidate.requirements if line not in self.manifests.base.packages]
            candidate = replace(candidate, bare=True, requirements=(*BARE, *own), tested={})
        for name in names:
            rows = (row for row in self.rows(name) if self.suits(row) and not row.image)
            taken = (self._with_profile(candidate, row) for row in rows if _may_join(row, request))
            candidate = next(filter(None, taken), candidate)
        notebooks = (NOTEBOOKS,) if request.jupyter else ()
        return replace(candidate, requirements=(*candidate.requirements, *notebooks))

    def _with_profile(self, candidate: Candidate, row: Profile) -> Candidate | None:
        """Returns the candidate with this profile added, or None if they are incompatible."""
        pythons = tuple(each for each in candidate.pythons if within(each, row.python))
        if _unmet_version(row, candidate) or not pythons:
            return None
        extended = candidate
        if row.compiled:
            system = self.machine.system
            extended = recipes.with_source_builds(candidate, self.gpus, system, [row.name], self.manifests)
            if all(build.package != row.name for build in extended.source_builds):
                return None
        build = ProfileBuild(
            name=row.name,
            row=row.id,
            packages=(*extended.requirements[len(candidate.requirements) :], *row.packages),
            pythons=pythons,
            compiled=row.compiled,
            own_torch=row.own_torch,
            wheel=row.wheel and row.wheel.replace("{torch}", ".".join(candidate.torch.split(".")[:2])),
            glibc=row.glibc,
            index=row.index,
            own_packages=row.own_packages,
            leave_out=row.leave_out,
            sdists=row.sdists,
            env={name: value for name, value in row.env.items() if name not in candidate.env},
            check=row.check,
        )
        return replace(
            extended,
            profiles=(*candidate.profiles, build),
            requirements=(*candidate.requirements, *build.packages),
            env=candidate.env | build.env,
            env_reasons=candidate.env_reasons | dict.fromkeys(build.env, f"{row.name} needs it"),
            pythons=pythons if candidate.bare else candidate.pythons,
        )

    def placement(self, name: str, best: Candidate, request: Request, apart: str = "") -> Placement:
        """Places a profile beside `best` if possible, or else in a named environment or a container.

        `apart` is a reason to keep it out of the main environment although the manifests allow it there.
        """
        rows = self.rows(name)
        if best.profile(name):
            return self._installed(name, best, request.name, "")
        suiting = [row for row in rows if self.suits(row)]
        causes = (_why_not_shared(row, best) for row in suiting if not (row.image and self._driver_runs(row)))
        why = apart or next(filter(None, causes), "")
        own = Request(extras=(name,), name=name)
        offers = (self.with_profiles(each, own) for each in self.candidates if why and not request.name)
        if candidate := next((each for each in offers if each.profiles), None):
            return self._installed(name, candidate, name, why)
        if row := next((row for row in suiting if row.image and self._driver_runs(row)), None):
            return Placement(
                name=name,
                place="container",
                reason=why or "its makers ship it as an image",
                image=row.image,
                commands=containers.commands(row, best, self.machine.env),
                notes=tuple(self._notes(row)),
                status=row.status,
            )
        return self._unavailable(name, best, why)

    def _unavailable(self, name: str, best: Candidate, why: str) -> Placement:
        system = self.machine.system
        hardware = listed(gpu.arch or gpu.name for gpu in self.gpus) if self.gpus else "a CPU"
        where = ", ".join(filter(None, [f"{hardware} on {system.os}", system.arch, system.libc]))
        rows = sorted(self.rows(name), key=lambda row: best.backend not in row.backends)
        needs = "; or ".join(dict.fromkeys(row.needs for row in rows if row.needs))
        return Placement(
            name=name,
            place="unavailable",
            reason=why or f"it has no build for {where}",
            notes=(f"it needs {needs}",) if needs else (),
        )

    def _installed(self, name: str, candidate: Candidate, environment: str | None, why: str) -> Placement:
        build = candidate.profile(name)
        assert build
        row = next(row for row in self.rows(name) if row.id == build.row)
        return Placement(
            name=name,
            place="named" if environment else "shared",
            environment=environment,
            reason=why,
            candidate=candidate,
            notes=tuple(self._notes(row)),
            status=row.status,
        )

    def _notes(self, row: Profile) -> Iterator[str]:
        if row.note:
            yield row.note
        if row.leave_out:
            yield f"without {listed(row.leave_out)}"
        if row.fp8 is not None:
            if self.gpus and all(matches(gpu.arch, row.fp8) for gpu in self.gpus):
                yield "its FP8 options can be used here"
            else:
                yield "leave its FP8 options off: not for this device"


def _may_join(row: Profile, request: Request) -> bool:
    if not request.name:
        return not row.alone
    # If the main environment cannot compile a profile, none is created just to compile it.
    return not (row.compiled and request.name == row.name)


def _range_text(bounds: Range) -> str:
    low, high = bounds
    if low and high:
        return low if low == high else f"{low} to {high}"
    return f"{low} or newer" if low else f"{high} or older"


def _unmet_version(row: Profile, candidate: Candidate) -> str:
    """Says which version of torch, CUDA or ROCm the profile needs and the candidate lacks, if any."""
    runtime = "CUDA" if candidate.backend == "cuda" else "ROCm"
    if candidate.runtime and not within(candidate.runtime, row.runtime):
        return f"it needs {runtime} {_range_text(row.runtime)}, and {candidate.title} has {candidate.runtime}"
    if not within(candidate.torch, row.torch):
        return f"it needs torch {_range_text(row.torch)}, and the plan has {candidate.version}"
    return ""


def _why_not_shared(row: Profile, best: Candidate) -> str:
    return row.alone or _unmet_version(row, best) or f"it has no build that suits {best.title}"


def without(candidate: Candidate, names: Collection[str]) -> Candidate:
    """Returns the candidate with these profiles removed."""
    for build in (each for each in candidate.profiles if each.name in names):
        requirements = list(reversed(candidate.requirements))
        for line in build.packages:
            requirements.remove(line)
        candidate = replace(
            candidate,
            profiles=tuple(each for each in candidate.profiles if each is not build),
            requirements=tuple(reversed(requirements)),
            source_builds=tuple(each for each in candidate.source_builds if each.package != build.name),
            env={name: value for name, value in candidate.env.items() if name not in build.env},
            env_reasons={name: why for name, why in candidate.env_reasons.items() if name not in build.env},
        )
    return candidate


def set_apart(plan: Plan, reasons: Mapping[str, str]) -> Plan:
    """Excludes profiles from the main environment. `starting_at` then places them again."""
    candidates = tuple(without(each, reasons) for each in plan.candidates)
    return replace(plan, candidates=candidates, apart=plan.apart | dict(reasons))


def own_request(main: Request, name: str, stored: Request | None = None) -> Request:
    """Returns the request for a profile's own environment, keeping the packages that the user added to it."""
    shared = {field: getattr(main, field) for field in ("backend", "gpus", "kernels", "jupyter")}
    return replace(stored or Request(extras=(name,), name=name, for_profile=True), **shared)


def findings(placements: Sequence[Placement]) -> Iterator[Finding]:
    for each in placements:
        if each.place == "unavailable":
            message = f"{each.name} is not available here: {each.reason}"
            yield Finding("profile-unavailable", "warning", message, "; ".join(each.notes) or "do without it")
