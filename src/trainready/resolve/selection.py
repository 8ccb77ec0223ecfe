"""Which of a machine's GPUs to train on."""

from __future__ import annotations

from trainready.core.errors import BadInput
from trainready.hardware.machine import BACKEND_OF, Gpu, Machine
from trainready.hardware.manifests import Manifests
from trainready.resolve.candidates import NO_CODE, Candidates, rank_builds, runnable
from trainready.resolve.request import Request


class Ladders:
    """Remembers ladders by the kinds of GPU, so that 64 like GPUs cost as much as one."""

    def __init__(self, machine: Machine, manifests: Manifests) -> None:
        self.machine, self.manifests = machine, manifests
        self._known: dict[frozenset[object], Candidates] = {}

    def ideal(self, *gpus: Gpu) -> Candidates:
        kinds = {(gpu.vendor, gpu.arch, gpu.legacy): gpu for gpu in gpus}
        if (key := frozenset(kinds)) not in self._known:
            backend = BACKEND_OF[gpus[0].vendor] if gpus else "cpu"
            self._known[key] = rank_builds(backend, tuple(kinds.values()), self.machine, self.manifests)
        return self._known[key]

    def runnable(self, *gpus: Gpu) -> Candidates:
        kinds = {(gpu.arch, gpu.driver): gpu for gpu in gpus}
        return runnable(self.ideal(*gpus), tuple(kinds.values()), self.machine, self.manifests)

    def trainable(self, gpu: Gpu) -> bool:
        return bool(self.ideal(gpu).candidates)

    def why_untrainable(self, gpu: Gpu) -> str:
        reasons = (rejection.reason for rejection in reversed(self.ideal(gpu).rejected))
        other = f"no torch for {self.machine.system.os} on {self.machine.system.arch} has code for it"
        return next((reason for reason in reasons if not reason.startswith(NO_CODE)), other)


def select(machine: Machine, request: Request, ladders: Ladders) -> tuple[int, ...]:
    gpus = machine.gpus
    if request.gpus:
        return _named(machine, request)
    pool = [number for number, gpu in enumerate(gpus) if request.backend in (None, BACKEND_OF[gpu.vendor])]
    pool = [number for number in pool if ladders.trainable(gpus[number])]
    if not pool:
        return ()

    healthy = [gpus[n] for n in pool if gpus[n].offered and not gpus[n].fault and not gpus[n].unified_memory]

    def standing(number: int) -> tuple[bool, ...]:
        # A GPU that is masked or kept out of a container is so on purpose.
        # A card whose driver is missing still beats a healthy iGPU: the user can mend that.
        gpu = gpus[number]
        return (
            gpu.offered,
            not gpu.unified_memory,
            not gpu.fault or _worth_a_login(gpu, healthy, ladders),
            gpu.arch is not None,
        )

    def strength(number: int) -> tuple[int, ...]:
        gpu = gpus[number]
        # Whole GiB, since like cards report slightly unlike sizes.
        memory = round((gpu.memory_bytes or 0) / 2**30)
        lacks = len(ladders.ideal(gpu).candidates[0].disabled)
        # Fewer training libraries support XPU than CUDA or ROCm, which counts for more than memory.
        return -lacks, gpu.vendor != "intel", memory, gpu.vendor == "amd"

    lead = max(pool, key=lambda number: (standing(number), strength(number)))
    chosen = {gpus[lead].arch: gpus[lead]}
    peers = [n for n in pool if gpus[n].vendor == gpus[lead].vendor and standing(n) == standing(lead)]
    for number in sorted(peers, key=strength, reverse=True):
        gpu = gpus[number]
        if gpu.arch not in chosen and _costs_nothing(ladders, gpus[lead], *chosen.values(), gpu):
            chosen[gpu.arch] = gpu
    return tuple(number for number in peers if gpus[number].arch in chosen)


def _worth_a_login(gpu: Gpu, healthy: list[Gpu], ladders: Ladders) -> bool:
    """Joining a group takes a minute, which beats another vendor's torch for a far weaker card."""
    if not gpu.fault or gpu.fault.code != "device-permission":
        return False

    def is_far_weaker(other: Gpu) -> bool:
        lacks, its_lacks = (len(ladders.ideal(each).candidates[0].disabled) for each in (gpu, other))
        return its_lacks > lacks or 0 < 2 * (other.memory_bytes or 0) <= (gpu.memory_bytes or 0)

    return bool(healthy) and all(other.vendor != gpu.vendor and is_far_weaker(other) for other in healthy)


def _costs_nothing(ladders: Ladders, lead: Gpu, *together: Gpu) -> bool:
    """A GPU of another architecture joins only if the best one keeps its torch and all its features."""
    alone, shared = ladders.runnable(lead).candidates[0], ladders.runnable(*together).candidates
    return bool(shared) and (shared[0].torch, shared[0].disabled.keys()) == (
        alone.torch,
        alone.disabled.keys(),
    )


def _named(machine: Machine, request: Request) -> tuple[int, ...]:
    chosen: set[int] = set()
    for name in request.gpus:
        named = {number for number, gpu in enumerate(machine.gpus) if name in (str(number), gpu.arch)}
        if not named:
            hint = "`trainready detect` numbers the GPUs; `--gpu auto` forgets an earlier choice"
            raise BadInput(f"`--gpu {name}` names no GPU of this machine", hint=hint)
        chosen |= named
    backends = {BACKEND_OF[machine.gpus[number].vendor] for number in chosen}
    if len(backends | {request.backend} - {None}) > 1:
        hint = "name GPUs of one vendor, and pass `--backend auto`; or pass `--gpu auto`"
        raise BadInput("one torch cannot serve these `--gpu` and `--backend` choices together", hint=hint)
    return tuple(sorted(chosen))
