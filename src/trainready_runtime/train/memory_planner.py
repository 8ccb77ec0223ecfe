"""Makes a run fit: measures the memory budget, plans within it, and gives advice when nothing fits."""

from __future__ import annotations

import math
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from trainready_runtime.backends.disk import measure_read_rates
from trainready_runtime.backends.engine.planner import plan_engine
from trainready_runtime.backends.memory import DeviceBudget, MemoryPlan, Workload, plan_autograd
from trainready_runtime.core import devices
from trainready_runtime.core.devices import Compute
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import PAIR_METHODS, SFT_METHODS, Settings
from trainready_runtime.models.quantization import quantizable_parameters
from trainready_runtime.models.structure import structure_of, unshared_parameters
from trainready_runtime.ops.attention import Attention
from trainready_runtime.train.distributed import World

_LAUNCH_SECONDS = 2e-3  # for a block, measured on a server; a desktop's processor is faster
_CPU_CACHES = 300 * 2**20  # oneDNN keeps code and buffers for each shape that it meets
_VARIATION = 100 * 2**20  # of a process's own size, from run to run
_HOST_SHARE = 0.5  # pinned memory cannot be swapped, so the system needs the rest
_CAPPED_HOST_SHARE = 0.9  # with `--max-host-memory`, the user has said what the system can spare
_HOST_GROWTH = 2**30  # of the process itself: compiled kernels, and temporaries while the model loads
_NOMINAL_DISK = 1e9  # bytes a second, to learn whether disk would help before it is measured
_NOMINAL_LINK = 1e10  # the same, from the host to the device
_COPIED_BYTES = 64 * 2**20
_HEADROOM = 0.96  # for the driver's own needs, which grow as kernels load


def gibibytes(count: int, rounding: Callable[[float], int] = round) -> str:
    """Formats bytes in GiB, or in MiB where that would show hardly a digit."""
    if count < 0.1 * 2**30:
        return f"{rounding(count / 2**20)} MiB"
    places = 2 if count < 10 * 2**30 else 1
    return f"{rounding(round(count / 2**30 * 10**places, 4)) / 10**places:.{places}f} GiB"


def measure_budget(
    compute: Compute,
    world: World,
    cap: int | None,
    *,
    host_cap: int | None = None,
    unified: bool,
    attention: Attention,
) -> DeviceBudget:
    """Measures this device. Every process gets the same result, with the least memory that any has."""
    device = compute.device
    budget = DeviceBudget(0, attention=attention)
    if device.type == "cpu":
        budget = _with_cpu_overhead(budget)
    elif device.type == "cuda":
        x = torch.randn(4096, 4096, dtype=compute.dtype, device=device)
        budget = replace(
            budget,
            flops=2 * len(x) ** 3 / devices.seconds_of(lambda: x @ x, device),
            launch_seconds=_LAUNCH_SECONDS,
            cuda_graphs=devices.allows_graphs(device) and not unified,
        )
        if not unified:
            host = _host_bytes(world, host_cap)
            budget = replace(
                budget, separate_host=True, host=host, strict_host=bool(host_cap), link=_link_rate(x)
            )
    else:
        budget = replace(budget, flops=1e13, launch_seconds=_LAUNCH_SECONDS)
    free = int(_HEADROOM * devices.free_memory_bytes(device, unified=unified))
    if device.type == "cpu":  # the processes of a machine share its RAM
        free //= world.local_size
    budget = replace(budget, uncapped=free, in_host_memory=device.type in ("cpu", "mps") or unified)
    free = min(free, cap or free)
    if budget.in_host_memory:
        free = min(free, host_cap or free)
    budgets: list[DeviceBudget] = world.gather(replace(budget, free=free))
    return replace(
        budgets[0],
        free=min(each.free for each in budgets),
        uncapped=min(each.uncapped for each in budgets),
        host=min(each.host for each in budgets),
    )


def idle_budget(device: torch.device, device_bytes: int, host_bytes: int, *, unified: bool) -> DeviceBudget:
    """Returns the budget of a device that nothing else uses, without touching it. Its speeds are nominal."""
    budget = DeviceBudget(int(_HEADROOM * device_bytes))
    if device.type == "cpu":
        return _with_cpu_overhead(budget)
    if device.type == "cuda" and not unified:
        return replace(budget, separate_host=True, host=int(_HOST_SHARE * host_bytes), link=_NOMINAL_LINK)
    return budget


def _with_cpu_overhead(budget: DeviceBudget) -> DeviceBudget:
    return replace(budget, used=devices.process_memory_bytes() + _CPU_CACHES, fragmentation=0.5)


def _host_bytes(world: World, cap: int | None) -> int:
    """Returns how much host memory this process may offload to."""
    free = devices.free_host_memory_bytes() / world.local_size
    if not cap:
        return int(_HOST_SHARE * free)
    below_cap = cap - devices.process_memory_bytes() - _HOST_GROWTH
    return max(0, min(below_cap, int(_CAPPED_HOST_SHARE * free)))


def with_nominal_disk(budget: DeviceBudget) -> DeviceBudget:
    """Allows weights to stay on disk, before the drive is measured."""
    return replace(budget, disk=_NOMINAL_DISK)


def with_measured_disk(
    budget: DeviceBudget, compute: Compute, world: World, checkpoint: Path, scratch: Path
) -> DeviceBudget:
    """Measures the drive, and the device if that is not yet done. Every process gets the same result."""
    flops = budget.flops if compute.device.type == "cuda" else _matmul_rate(compute)
    # The processes of a machine measure at the same time, so each finds its share of the drive.
    rates = measure_read_rates(checkpoint, scratch)
    free_ram = devices.free_host_memory_bytes() // world.local_size
    own = replace(budget, disk=rates.drive, cached_disk=rates.cached, free_ram=free_ram, flops=flops)
    if compute.device.type == "cpu":
        weights = torch.ones(_COPIED_BYTES, dtype=torch.uint8)
        own = replace(own, cpu_copy=_COPIED_BYTES / _mean_seconds(weights.clone))
    budgets: list[DeviceBudget] = world.gather(own)
    return min(budgets, key=lambda each: each.disk)


def _matmul_rate(compute: Compute) -> float:
    """Measures the FLOPs a second of a device that has no CUDA events."""
    size = 512 if compute.device.type == "cpu" else 2048
    x = torch.ones(size, size, dtype=compute.dtype, device=compute.device)

    def multiply() -> None:
        torch.mm(x, x)
        devices.synchronize(compute.device)

    return 2 * size**3 / _mean_seconds(multiply)


def _mean_seconds(work: Callable[[], object]) -> float:
    """Times `work` for at least 0.2 s, so that other programs' load counts as it will in training."""
    work()
    count, seconds = timeit.Timer(work).autorange()
    return seconds / count


def _link_rate(x: torch.Tensor) -> float:
    """Measures the bytes a second from the host to the device."""
    try:
        host = torch.empty_like(x, device="cpu", pin_memory=True)
    except RuntimeError:  # without pinned memory nothing overlaps, and checkpointing beats offloading
        return 0.0
    return x.nbytes / devices.seconds_of(lambda: x.copy_(host, non_blocking=True), x.device)


def describe_model(meta_model: Any, trained_parameters: int) -> dict[str, Any]:
    """Returns the fields of a `Workload` that follow from any model's configuration and modules."""
    config, parts = meta_model.config.get_text_config(), structure_of(meta_model)
    embedding, head = meta_model.get_input_embeddings().weight, meta_model.get_output_embeddings()
    vocabulary, hidden = embedding.shape[0], getattr(config, "hidden_size", embedding.shape[1])
    embeddings = sum(weight.numel() for weight in {embedding, embedding if head is None else head.weight})
    layers = _number(config, "num_hidden_layers", 1)
    each_layer = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    dims = [_layer_dims(layer, hidden) for layer in each_layer]
    intermediate, queries, keys = (max(column) for column in zip(*dims, strict=True))
    experts = list(parts.experts.values())
    if experts:  # each expert that a token visits keeps activations as a dense MLP of its width does
        width = min(weight[0].numel() for weight in experts) // hidden
        visited = _number(config, "num_experts_per_tok", _number(config, "top_k_experts", 2))
        intermediate = max(intermediate, visited * (width + hidden))
    in_layers = unshared_parameters(meta_model, [meta_model.get_submodule(name) for name in parts.layers])
    # State-space and linear-attention layers are the ones with a convolution.
    modules = (each for name in parts.layers for each in meta_model.get_submodule(name).modules())
    may_be_recurrent = not parts.layers or any(isinstance(each, torch.nn.Conv1d) for each in modules)
    towers = [meta_model.get_submodule(name) for name in parts.towers]
    return {
        "layers": layers,
        "hidden": hidden,
        "intermediate": intermediate,
        "queries": queries,
        "keys": keys,
        "vocabulary": vocabulary,
        "parameters": sum(each.numel() for each in meta_model.parameters()),
        "embedding_parameters": embeddings,
        "trained_parameters": trained_parameters,
        "quantizable_parameters": quantizable_parameters(meta_model),
        "tower_parameters": sum(each.numel() for tower in towers for each in tower.parameters()),
        "expert_parameters": sum(weight.numel() for weight in experts),
        "expert_rank_parameters": sum(len(weight) * sum(weight.shape[1:]) for weight in experts),
        "layer_parameters": tuple(sum(each.numel() for each in own) for own in in_layers),
        "plain_layers": meta_model._supports_sdpa and not experts and not may_be_recurrent,
        "can_checkpoint": meta_model.supports_gradient_checkpointing,
    }


def _layer_dims(layer: Any, hidden: int) -> tuple[int, int, int]:
    """Returns the sizes of the MLP, the queries and the keys, from a layer's configuration."""
    heads = _number(layer, "num_attention_heads", 1)
    head_dim = _number(layer, "head_dim", hidden // heads)
    keys = _number(layer, "num_key_value_heads", heads) * head_dim
    return _number(layer, "intermediate_size", 4 * hidden), heads * head_dim, keys


def _number(config: Any, name: str, otherwise: int) -> int:
    value = getattr(config, name, None)
    return value if isinstance(value, int) else otherwise


@dataclass(frozen=True)
class MemoryPlanner:
    """Plans one workload within one budget, for the engine or for autograd."""

    work: Workload
    budget: DeviceBudget
    settings: Settings
    engine: bool
    resumed: bool = False
    # The planner that `--dropout 0` would give, if that would move the run to the engine.
    without_dropout: MemoryPlanner | None = None
    lora_has_engine: bool = False  # in full fine-tuning: whether `--method lora` would move the run there

    @property
    def can_read_from_disk(self) -> bool:
        """Whether weights may stay on disk. In GRPO, each generated token would read them all."""
        return self.engine and self.settings.method != "grpo"

    @property
    def limiting_flag(self) -> str | None:
        """The option that sets the device's budget, or None if its free memory does."""
        caps = {self.settings.max_host_memory: "--max-host-memory", self.settings.max_memory: "--max-memory"}
        return caps.get(self.budget.free)

    def plan(self, most_tokens: int | None = None) -> MemoryPlan:
        """Returns the fastest plan that fits. If none does, it returns the leanest."""
        choose = plan_engine if self.engine else plan_autograd
        return choose(
            self.work, self.budget, self.settings.micro_batch_tokens or most_tokens, self.settings.recompute
        )

    def fits(self) -> bool:
        return self.plan().bytes <= self.budget.free

    def after_oom(self, failed: MemoryPlan) -> MemoryPlan:
        """Returns a leaner plan after `failed` ran out of memory, or raises if there is none."""
        rows = max(1, failed.generated_rows // 2)
        work = replace(self.work, generated_rows=min(self.work.generated_rows, rows), repetitive=False)
        fixed = failed.bytes - failed.parts["activations"] - failed.parts["working space"]
        budget = replace(self.budget, free=fixed + int(0.7 * (failed.bytes - fixed)))
        settings = replace(self.settings, micro_batch_tokens=max(failed.tokens // 2, 1))
        plan = replace(self, work=work, budget=budget, settings=settings).plan()
        if work.shards > 1 or (plan.bytes >= failed.bytes and rows == failed.generated_rows):
            raise self.shortage(failed)
        return replace(plan, generated_rows=min(plan.generated_rows, rows))

    def shortage(self, failed: MemoryPlan) -> Failure:
        """Returns the error for a run that ran out of memory and has no leaner plan."""
        # The advice must allow for whatever the estimate missed.
        short = replace(self, budget=replace(self.budget, free=min(self.budget.free, failed.bytes) * 9 // 10))
        free = gibibytes(self.budget.free)
        cause = f"memory ran out at {failed.tokens} tokens at a time, with {free} to work in"
        return Failure(cause, blame="machine", hint=short.advice(failed))

    def refusal(self, hint: str | None = None) -> Failure:
        """Returns the error for a run that is not expected to fit. By default it advises on training."""
        plan = self.plan()
        flag = self.limiting_flag
        limit = f"`{flag}` allows" if flag else "there are"
        needed, free = gibibytes(plan.bytes, math.ceil), gibibytes(self.budget.free, math.floor)
        cause = f"this run is estimated to need {needed} of {self.budget.name}, and {limit} {free}"
        return Failure(cause, blame="input" if flag else "machine", hint=hint or self.advice(plan))

    def disk_cost(self, plan: MemoryPlan, scratch: Path, *, passes: str) -> str:
        """Says what reading weights from disk costs."""
        size = gibibytes(plan.disk_bytes)
        cost = f"the model does not fit in memory, so {passes} reads {size} of its weights from disk"
        if written := self.scratch_bytes(plan):
            cost += f"; {gibibytes(written)} are first written to {scratch.parent}"
        return cost

    def disk_notice(self, plan: MemoryPlan, scratch: Path) -> str:
        """Says what training from disk costs, and which options would avoid it."""
        cost = self.disk_cost(plan, scratch, passes="each forward and each backward pass")
        cost += f"; the drive reads about {self.budget.disk / 1e9:.1f} GB/s"
        in_memory = replace(self, budget=replace(self.budget, disk=0.0))
        way = next((flags for flags, other in in_memory._alternatives(plan) if other.fits()), None)
        if way is None:
            return cost
        caveat = "" if way == "--recompute" else ", but changes the result"
        return f"{cost}; `{way}` would fit without that{caveat}"

    def scratch_bytes(self, plan: MemoryPlan) -> int:
        """Returns how much of the streamed weights must be written to the scratch folder."""
        in_checkpoint = (plan.disk_bytes - plan.scratch_bytes) // self.work.checkpoint_itemsize
        return plan.scratch_bytes + (in_checkpoint if self.settings.fp8 else 0)

    def advice(self, plan: MemoryPlan) -> str:
        """Suggests changes of options, but only ones that are expected to fit."""
        ways = list(dict.fromkeys(flags for flags, other in self._alternatives(plan) if other.fits()))
        if ways:
            advice = "this would fit: " + ", or ".join(f"`{way}`" for way in ways[:3])
            higher_caps_suffice = self._low_caps(plan) and plan.bytes <= self.budget.uncapped
            return f"{advice}; or {self.more_memory(plan)}" if higher_caps_suffice else advice
        steps = [self.more_memory(plan)]
        if self.work.vision and not self.resumed:
            steps.append("lower `--image-size`")
        return ", or ".join([*steps, "take a smaller model"])

    def more_memory(self, plan: MemoryPlan) -> str:
        """Says how to give the plan the memory that it needs."""
        steps = []
        if caps := self._low_caps(plan):
            enough = gibibytes(plan.bytes + _VARIATION, math.ceil).replace(" ", "")
            flags = " and ".join(f"`{flag}`" for flag in caps)
            steps.append(f"raise {flags} to {enough}")
        if not caps or plan.bytes > self.budget.uncapped:
            steps.append("close other programs that hold memory")
        advice = " and ".join(steps)
        if self.budget.strict_host:  # with more RAM, more can be offloaded
            advice += ", or raise `--max-host-memory`"
        return advice

    def _low_caps(self, plan: MemoryPlan) -> list[str]:
        """Lists the memory options that are set below the plan's size, allowing for its variation."""
        caps = {"--max-memory": self.settings.max_memory}
        if self.budget.in_host_memory:
            caps["--max-host-memory"] = self.settings.max_host_memory
        return [flag for flag, cap in caps.items() if cap and cap < plan.bytes + _VARIATION]

    def _alternatives(self, plan: MemoryPlan) -> Iterator[tuple[str, MemoryPlanner]]:
        """Yields the flags of each leaner way to run, with the planner that those flags would give."""
        work, settings = self.work, self.settings

        def changed(**changes: Any) -> MemoryPlanner:
            return replace(self, work=replace(work, **changes))

        if work.shards > 1 and plan.tokens > work.longest:
            yield (
                f"--micro-batch-tokens {work.longest}",
                replace(self, settings=replace(settings, micro_batch_tokens=work.longest)),
            )
        no_checkpointing = settings.recompute is False or (work.shards > 1 and not plan.checkpointed_blocks)
        if no_checkpointing and work.can_checkpoint:
            yield "--recompute", replace(self, settings=replace(settings, recompute=True))
        if self.resumed:  # `--resume` refuses another method, optimizer or length
            return
        if other := self.without_dropout:
            budget = with_nominal_disk(self.budget) if other.can_read_from_disk else self.budget
            yield "--dropout 0", replace(other, budget=budget)
        pair = 2 if settings.method in PAIR_METHODS else 1
        lengths = [2**power for power in range(20, 6, -1) if pair * 2**power < work.longest]
        if work.vision:  # an image cannot be cut, and the answer comes after it
            lengths = []
        methods = self._methods()
        for flags, changes in methods.items():
            tries = [(flags, changed(**changes))] if flags else []
            for length in lengths:
                tries.append(
                    (f"{flags} --max-length {length}".strip(), changed(**changes, longest=pair * length))
                )
            mildest = next((each for each in tries if each[1].fits()), None)
            if not mildest:
                continue
            yield mildest
            if not flags:  # a change of method is now worth naming only if it keeps longer rows
                lengths = [length for length in lengths if pair * length > mildest[1].work.longest]
        if self.lora_has_engine:  # which needs far less than autograd, and can read weights from disk
            lora = changed(**methods["--method lora"])
            yield "--method lora", replace(lora, budget=with_nominal_disk(self.budget), engine=True)

    def _methods(self) -> dict[str, dict[str, Any]]:
        """Maps the flags of each leaner method that is possible here to its changes of the workload."""
        work, settings = self.work, self.settings
        methods: dict[str, dict[str, Any]] = {"": {}}
        adapters = {}
        sharded = work.shards > 1 or settings.parallel == "fsdp"
        large_optimizer = settings.method == "full" or work.adapted_expert_parameters
        if large_optimizer and work.optimizer_bytes > 2 and work.has_bitsandbytes and not sharded:
            methods["--optimizer adamw-8bit"] = {"optimizer_bytes": 2}
        if settings.method == "full":
            per_rank = work.layers * (10 * work.hidden + 3 * work.intermediate) + work.expert_rank_parameters
            adapters = {
                "trained_parameters": work.rank * per_rank,
                "adapted_expert_parameters": work.expert_parameters,
            }
            methods["--method lora"] = adapters
        if work.has_bitsandbytes and not work.four_bit and not work.stored_quantized:
            flags = "--method qlora" if settings.method in SFT_METHODS else "--four-bit"
            if settings.parallel == "fsdp":
                flags += " --parallel ddp"
            if settings.fp8:
                flags += " --no-fp8"
            if settings.vllm:
                flags += " --no-vllm"
            methods[flags] = adapters | {"four_bit": True, "shards": 1}
        return methods
