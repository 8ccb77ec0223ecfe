"""Merges the choices of this command with those that the last install stored."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from trainready.core.errors import BadInput, Command, NoPlan
from trainready.core.home import Home
from trainready.core.text import listed
from trainready.hardware.manifests import Manifests
from trainready.resolve.plan import Plan
from trainready.resolve.profile_placement import known_names, require_known
from trainready.resolve.request import Request

AUTO = "auto"  # as a value, it resets a stored choice
LLAMA_CPP = "llama-cpp"  # `--with` and `--without` accept it, though it is not a profile


class Choices(Struct, frozen=True, kw_only=True):
    """What the user chose in this command. None or empty keeps the stored choice."""

    backend: str | None = None
    gpus: tuple[str, ...] = ()
    torch: str | None = None
    with_profiles: frozenset[str] = frozenset()
    without_profiles: frozenset[str] = frozenset()
    kernels: bool | None = None
    jupyter: bool | None = None
    venv: str | None = None
    llama_cpp: str | None = None


def split_names(values: Iterable[str] | None) -> tuple[str, ...]:
    """Returns the lower-case names in a repeatable, comma-separated option."""
    return tuple(name.strip().lower() for value in values or () for name in value.split(","))


def profile_names(values: Iterable[str] | None) -> frozenset[str]:
    """Returns the profiles in a repeatable, comma-separated option, spelled as the manifests spell them."""
    return frozenset(name.replace("_", "-").replace(".", "-") for name in split_names(values))


def stored_request(home: Home) -> Request:
    """Returns the choices of the last install, or the defaults."""
    if not home.environments.exists():
        return Request(name=home.name)
    # Imported late: `plan` on a new machine does not need the store.
    from trainready.env.build import compute_node
    from trainready.env.store import named

    pending = compute_node.pending(home)
    record = pending.readable_record() if pending else named.record_of(home)
    return record.request if record else Request(name=home.name)


def merge(stored: Request, choices: Choices, manifests: Manifests) -> Request:
    """Returns the stored request with the new choices applied."""
    request = _merge_device(stored, choices)
    request = replace(request, extras=_merge_profiles(request.extras, choices, manifests))
    if choices.torch:
        request = replace(request, torch=None if choices.torch == AUTO else choices.torch)
    if choices.jupyter is not None:
        request = replace(request, jupyter=choices.jupyter)
    if choices.kernels is not None:
        request = replace(request, kernels=choices.kernels)
    if choices.venv == AUTO:
        request = replace(request, venv=None)
    elif choices.venv is not None:
        request = replace(request, venv=str(Path(choices.venv).expanduser().resolve()))
    return request


def _merge_device(request: Request, choices: Choices) -> Request:
    """Applies the backend and the GPUs. Choosing one resets the stored other, which might contradict it."""
    if choices.backend:
        request = replace(request, backend=None if choices.backend == AUTO else choices.backend, gpus=())
    if AUTO in choices.gpus:
        return replace(request, gpus=())
    if choices.gpus:
        return replace(request, gpus=choices.gpus, backend=request.backend if choices.backend else None)
    return request


def _merge_profiles(stored: tuple[str, ...], choices: Choices, manifests: Manifests) -> tuple[str, ...]:
    added, removed = choices.with_profiles, choices.without_profiles
    if both := sorted(added & removed):
        raise BadInput(f"{both[0]} is both asked for and left out", hint=f"drop `--without {both[0]}`")
    known = [*known_names(manifests), LLAMA_CPP]
    profiles = stored
    if added or removed:
        require_known(sorted(added - {AUTO}), known)
        require_known(sorted(removed - set(stored)), known, "--without")
        kept = () if AUTO in added else stored
        profiles = tuple(sorted({*kept, *added} - removed - {AUTO, LLAMA_CPP}))
    if obsolete := sorted(set(profiles) - set(known)):
        message = f"an earlier install asked for {listed(obsolete)}, which no manifest has any more"
        raise BadInput(message, hint=Command("install", "--without", ",".join(obsolete)))
    return profiles


def require_plan(plan: Plan) -> None:
    """Raises `NoPlan`, with the plan's worst finding, if no build suits the machine."""
    if not plan.candidates:
        raise NoPlan(plan.findings[0].message, hint=plan.findings[0].remedy)
