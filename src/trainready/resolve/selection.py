"""Chooses which of a machine's GPUs to train on."""

from __future__ import annotations

from trainready.core.errors import BadInput, Command, Hint
from trainready.hardware.machine import BACKEND_OF, Gpu, Machine
from trainready.hardware.manifests import Manifests
from trainready.resolve.candidates import NO_CODE, Candidates, rank_builds, runnable
from trainready.resolve.request import Request


class Rankings:
    """Ranks the builds for sets of GPUs, with a cache, so that 64 identical GPUs are ranked once."""

    def __init__(self, machine: Machine, manifests: Manifests) -> None:
        self.machine, self.manifests = machine, manifests
        self._known: dict[frozenset[object], Candidates] = {}

    def ideal(self, *gpus: Gpu) -> Candidates:
        """Returns the builds for these GPUs given a new enough driver. With no GPU, those for the CPU."""
        kinds = {(gpu.vendor, gpu.arch, gpu.legacy): gpu for gpu in gpus}
        if (key := frozenset(kinds)) not in self._known:
            backend = BACKEND_OF[gpus[0].vendor] if gpus else "cpu"
            self._known[key] = rank_builds(backend, tuple(kinds.values()), self.machine, self.manifests)
        return self._known[key]

    def runnable(self, *gpus: Gpu) -> Candidates:
        """Returns the builds for these GPUs that the installed driver can run."""
        kinds = {(gpu.arch, gpu.driver): gpu for gpu in gpus}
        return runnable(self.ideal(*gpus), tuple(kinds.values()), self.machine, self.manifests)

    def trainable(self, gpu: Gpu) -> bool:
        return bool(self.ideal(gpu).candidates)

    def why_untrainable(self, gpu: Gpu) -> str:
        reasons = (rejection.reason for rejection in reversed(self.ideal(gpu).rejected))
        other = f"no torch for {self.machine.system.os} on {self.machine.system.arch} has code for it"
        return next((reason for reason in reasons if not reason.startswith(NO_CODE)), other)


def select(machine: Machine, request: Request, rankings: Rankings) -> tuple[int, ...]:
    """Returns the positions in `machine.gpus` of the best GPU and of those that can share its build."""
    gpus = machine.gpus
    if request.gpus:
        return _requested_gpus(machine, request)
    pool = [number for number, gpu in enumerate(gpus) if request.backend in (None, BACKEND_OF[gpu.vendor])]
    pool = [number for number in pool if rankings.trainable(gpus[number])]
    if not pool:
        return ()

    healthy = [gpus[n] for n in pool if gpus[n].offered and not gpus[n].fault and not gpus[n].unified_memory]

    def availability(number: int) -> tuple[bool, ...]:
        # A GPU that is hidden or not passed to a container was left out on purpose, so it ranks last.
        # A card whose driver is missing still beats a healthy iGPU: the user can install it.
        gpu = gpus[number]
        return (
            gpu.offered,
            not gpu.unified_memory,
            not gpu.fault or _is_worth_fixing_permissions(gpu, healthy, rankings),
            gpu.arch is not None,
        )

    def capability(number: int) -> tuple[int, ...]:
        gpu = gpus[number]
        # Round to GiB, since identical cards report slightly different sizes.
        memory = round((gpu.memory_bytes or 0) / 2**30)
        missing_features = len(rankings.ideal(gpu).candidates[0].disabled)
        # Fewer training libraries support XPU than CUDA or ROCm, which counts for more than memory.
        return -missing_features, gpu.vendor != "intel", memory, gpu.vendor == "amd"

    best = max(pool, key=lambda number: (availability(number), capability(number)))
    chosen = {gpus[best].arch: gpus[best]}
    peers = [n for n in pool if gpus[n].vendor == gpus[best].vendor and availability(n) == availability(best)]
    for number in sorted(peers, key=capability, reverse=True):
        gpu = gpus[number]
        if gpu.arch not in chosen and _can_share_build(rankings, gpus[best], *chosen.values(), gpu):
            chosen[gpu.arch] = gpu
    return tuple(number for number in peers if gpus[number].arch in chosen)


def _is_worth_fixing_permissions(gpu: Gpu, healthy: list[Gpu], rankings: Rankings) -> bool:
    """Returns whether a GPU that only lacks permissions should beat the working ones.

    It should if they are all much weaker and from another vendor, since joining a group takes a minute.
    """
    if not gpu.fault or gpu.fault.code != "device-permission":
        return False

    def is_far_weaker(other: Gpu) -> bool:
        missing, its_missing = (len(rankings.ideal(each).candidates[0].disabled) for each in (gpu, other))
        return its_missing > missing or 0 < 2 * (other.memory_bytes or 0) <= (gpu.memory_bytes or 0)

    return bool(healthy) and all(other.vendor != gpu.vendor and is_far_weaker(other) for other in healthy)


def _can_share_build(rankings: Rankings, best: Gpu, *together: Gpu) -> bool:
    """Returns whether the best GPU keeps its torch version and its features when the others join it."""
    alone = rankings.runnable(best).candidates[0]
    shared = rankings.runnable(*together).candidates
    if not shared:
        return False
    return shared[0].torch == alone.torch and shared[0].disabled.keys() == alone.disabled.keys()


def _requested_gpus(machine: Machine, request: Request) -> tuple[int, ...]:
    """Returns the positions of the GPUs that `--gpu` names."""
    chosen: set[int] = set()
    for name in request.gpus:
        named = {number for number, gpu in enumerate(machine.gpus) if name in (str(number), gpu.arch)}
        if not named:
            hint: Hint = (Command("detect"), " numbers the GPUs; `--gpu auto` forgets an earlier choice")
            raise BadInput(f"`--gpu {name}` names no GPU of this machine", hint=hint)
        chosen |= named
    backends = {BACKEND_OF[machine.gpus[number].vendor] for number in chosen}
    if len(backends | {request.backend} - {None}) > 1:
        hint = "name GPUs of one vendor, and pass `--backend auto`; or pass `--gpu auto`"
        raise BadInput("one torch cannot serve these `--gpu` and `--backend` choices together", hint=hint)
    return tuple(sorted(chosen))
