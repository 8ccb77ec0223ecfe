"""Chooses the engine's micro-batch size, gradient checkpointing and offloading, from the blocks' costs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from trainready_runtime.backends import disk, memory, offload, schedule
from trainready_runtime.backends.memory import DeviceBudget, MemoryPlan, Workload
from trainready_runtime.models.blocks.cost import Cost, Sizing

# A larger micro-batch must be this much faster, unless it takes hardly any more memory.
WORTH_MORE_MEMORY, _WORTH_ANYWAY, _HARDLY_MORE = 1.04, 1.01, 1.05
_PACKING_SLACK = 1.02  # rows do not fill a micro-batch to the last token
# Reading a weight takes as long as computing this many tokens with it; so does unpacking it from 4 bits.
_READING_TOKENS, _UNPACKING_TOKENS = 32, 450
_SUSTAINED = 0.72  # of a lone matmul's rate: the power limit and the small kernels take the rest
_LINK_EFFICIENCY = 0.8  # a busy GPU slows the copies, and they cannot fill a pass from end to end
_COPIES_SLOW_COMPUTE = 0.04
_GAPS = 0.02  # the GPU's idle time between kernels, as a share of the time to queue them
_PAGE_CACHE_SHARE = 0.8  # of the RAM that the run leaves free
_FEW_LOGITS_BYTES = 64 * 2**20
# A memory cap limits what torch has reserved, which is more than its tensors take.
_ACTIVATION_OVERHEAD, _STREAMING_OVERHEAD, _GRAPHS_BYTES = 0.08, 0.025, 256 * 2**20


@dataclass(frozen=True)
class _Checkpointing:
    """One choice of blocks to checkpoint, with its consequences for each token."""

    blocks: frozenset[int]
    saved_bytes: int  # over all blocks
    largest_saved_bytes: int  # of one block
    recompute_flops: int
    peaks: set[tuple[int | None, int, int]]  # each kind of block's chunk size, bytes a token, and fixed bytes


class _DiskShare(NamedTuple):
    """One choice of offloaded layers that stay on disk."""

    layers: frozenset[int]
    bytes: int
    buffer_bytes: int  # of the host pages that they are read through
    scratch_bytes: int


@dataclass(frozen=True)
class _Streaming:
    """One choice of layers whose weights are offloaded."""

    layers: frozenset[int]
    blocks: int
    offloaded_bytes: int
    device_bytes: int
    disk_choices: list[_DiskShare]  # with ever more of those layers on disk


class _Candidate(NamedTuple):
    plan: MemoryPlan
    step_seconds: float

    @property
    def timed_plan(self) -> MemoryPlan:
        return replace(self.plan, step_seconds=self.step_seconds)


def plan_engine(
    work: Workload, budget: DeviceBudget, most_tokens: int | None, checkpointing: bool | None
) -> MemoryPlan:
    """Returns the fastest plan that fits, or else the leanest. `checkpointing=None` leaves that open."""
    model, stride = _CostModel(work, budget), max(1, work.layers // 16)
    checkpointed_counts = [*range(0, work.blocks, stride), work.blocks]
    if checkpointing is not None:
        checkpointed_counts = [work.blocks if checkpointing else 0]
    offloaded_counts = [*range(0, work.layers, stride), work.layers] if budget.link or budget.disk else [0]
    if work.resident_weights:
        offloaded_counts = [0]
    choices = list(
        product(
            map(model.checkpointing, checkpointed_counts),
            map(model.streaming, offloaded_counts),
            (memory.loss_rows(work), memory.loss_rows(work, _FEW_LOGITS_BYTES)),
        )
    )
    best: list[_Candidate] = []  # for each micro-batch size that fits, smallest first
    for tokens in _token_counts(work, budget, most_tokens):
        plans = [model.plan(tokens, *choice) for choice in choices]
        fitting = [
            _Candidate(plan, model.step_seconds(plan, *choice[:2]))
            for plan, choice in zip(plans, choices, strict=True)
            if plan.bytes <= budget.free
        ]
        if fitting:
            best.append(min(fitting, key=lambda each: each.step_seconds))
        elif not best:
            return min(plans, key=lambda plan: plan.bytes)
    if most_tokens:
        return best[-1].timed_plan
    thrifty = _smallest_near_fastest(best, WORTH_MORE_MEMORY)
    as_thrifty = [each for each in best if each.plan.bytes <= thrifty.bytes * _HARDLY_MORE]
    return _smallest_near_fastest(as_thrifty, _WORTH_ANYWAY)


def _smallest_near_fastest(candidates: list[_Candidate], within: float) -> MemoryPlan:
    fast_enough = min(each.step_seconds for each in candidates) * within
    return next(each.timed_plan for each in candidates if each.step_seconds <= fast_enough)


def _token_counts(work: Workload, budget: DeviceBudget, most: int | None) -> list[int]:
    """Adds even shares of a step to the usual sizes, since even a tiny last pass streams all the weights."""
    if budget.disk:  # every micro-batch reads the weights again, so a whole step at once may be worth it
        most = most or work.step_tokens
    counts = memory.token_counts(work, most)
    if not (budget.link or budget.disk) or work.repetitive:
        return counts
    shares = (int(_PACKING_SLACK * work.usual_step_tokens / passes) for passes in (1, 2, 3))
    return sorted({*counts, *(share for share in shares if counts[0] < share < counts[-1])})


class _CostModel:
    """Estimates the memory and the time of each way to run."""

    def __init__(self, work: Workload, budget: DeviceBudget) -> None:
        assert work.spec
        self.work, self.budget, self.spec = work, budget, work.spec
        sizing = Sizing(
            itemsize=work.itemsize,
            rank=work.rank,
            four_bit=work.four_bit,
            longest=work.longest,
            attention=budget.attention,
            generated_length=work.generated_length,
            triton=work.triton,
            plain_experts=work.plain_experts,
            image_attention=self.spec.vision.attention if work.vision and self.spec.vision else None,
        )
        self.costs = {block: block.cost(sizing) for block in self.spec.blocks}
        side_inputs = self.spec.side_inputs.cost(sizing) if self.spec.side_inputs else Cost()
        self.total = sum(self.costs.values(), side_inputs)
        capturable = all(block.capturable for block in self.spec.blocks)
        self.allows_graphs = budget.cuda_graphs and work.repetitive and capturable

    def checkpointing(self, count: int) -> _Checkpointing:
        chosen = schedule.checkpointed_blocks([cost.saved_bytes for cost in self.costs.values()], count)
        saved, peaks, recompute_flops = [], set(), 0
        for index, (block, cost) in enumerate(self.costs.items()):
            recomputed_bytes = 0
            if index in chosen:
                recomputed_bytes = cost.saved_bytes
                recompute_flops += cost.recompute_flops
            saved.append(cost.input_bytes + cost.saved_bytes - recomputed_bytes)
            peaks.add((block.chunk_tokens, cost.working_bytes + recomputed_bytes, cost.unpacked_bytes))
        return _Checkpointing(chosen, sum(saved), max(saved), recompute_flops, peaks)

    def streaming(self, count: int) -> _Streaming:
        layers = schedule.offloaded_layers(len(self.spec.layers), count)
        blocks = [block for layer in sorted(layers) for block in self.spec.layers[layer].blocks]
        sizes = [self.costs[block].weight_bytes for block in blocks]
        windows = [sum(sizes[start : start + schedule.STREAMED_BLOCKS]) for start in range(len(sizes))]
        in_flight = min(sum(sizes), int((1 + _STREAMING_OVERHEAD) * max(windows, default=0)))
        device_bytes = self.total.weight_bytes - sum(sizes) + in_flight
        disk_counts = range(count + 1) if self.budget.disk else [0]
        disk_choices = [self._disk_share(schedule.disk_layers(layers, each)) for each in disk_counts]
        return _Streaming(layers, len(blocks), sum(sizes), device_bytes, disk_choices)

    def plan(
        self, tokens: int, checkpointing: _Checkpointing, streaming: _Streaming, loss_rows: int
    ) -> MemoryPlan:
        work, budget = self.work, self.budget
        graphs = self._wants_graphs(tokens, streaming)
        working = self._working_bytes(tokens, checkpointing, loss_rows, graphs)
        largest = tokens * checkpointing.largest_saved_bytes

        untied = work.embedding_parameters > work.vocabulary * work.hidden
        embedding_on_host = (
            bool(budget.link) and untied and not (work.generated_rows or work.resident_weights)
        )
        table_bytes = work.itemsize * work.embedding_parameters // (2 if embedding_on_host else 1)
        host_tables = self.total.host_bytes + (table_bytes if embedding_on_host else 0)
        # A strict limit also counts the tables, which are mapped from their files, and partly empty pages.
        host_reserve = 0
        if budget.strict_host and budget.link:
            host_reserve = min(budget.host, host_tables + len(self.costs) * offload.PAGE_BYTES)
        # Activations cannot go to disk, so they have the first claim on host memory.
        most_on_disk = streaming.disk_choices[-1]
        host_buffer = most_on_disk.buffer_bytes if budget.separate_host else 0
        least_on_host = host_reserve + streaming.offloaded_bytes - most_on_disk.bytes + host_buffer

        overhead = tokens * self.total.resident_bytes + memory.reserve_bytes(budget, working + largest)
        overhead += most_on_disk.buffer_bytes - host_buffer
        parts = {
            "weights": streaming.device_bytes + table_bytes + budget.overflow(least_on_host),
            "adapters, gradients and optimizer": work.trained_parameters * (8 + work.optimizer_bytes),
            "working space": working + overhead + (_GRAPHS_BYTES if graphs else 0),
            **memory.vision_parts(work, tokens),
        }
        if work.vision:
            parts["weights"] += work.itemsize * work.vision.parameters

        available = int((budget.free - sum(parts.values())) / (1 + _ACTIVATION_OVERHEAD))
        saved = on_device = tokens * checkpointing.saved_bytes
        if budget.link:  # at the least, one block's activations are in use while another's are copied
            host_left = budget.host - least_on_host - (largest if budget.strict_host else 0)
            on_device = min(saved, max(available, 2 * largest, saved - host_left))
        parts["activations"] = on_device
        parts["working space"] += int(_ACTIVATION_OVERHEAD * on_device)

        host_activations = saved - on_device + largest if on_device < saved else 0  # with those on their way
        on_disk = self._least_on_disk(streaming, budget.host - host_reserve - host_activations)
        host_weights = streaming.offloaded_bytes - on_disk.bytes + min(host_buffer, on_disk.buffer_bytes)
        return MemoryPlan(
            tokens=tokens,
            checkpointed_blocks=checkpointing.blocks,
            offloaded_layers=streaming.layers,
            disk_layers=on_disk.layers,
            activation_budget=on_device - largest if on_device < saved else None,
            saved_token_bytes=checkpointing.saved_bytes,
            embedding_on_host=embedding_on_host,
            generated_rows=memory.generated_rows(work, self.total.cache_bytes, available + working // 2),
            loss_rows=loss_rows,
            cuda_graphs=graphs,
            host_bytes=host_tables + host_weights + host_activations,
            disk_bytes=on_disk.bytes,
            scratch_bytes=on_disk.scratch_bytes,
            parts=parts,
        )

    def step_seconds(self, plan: MemoryPlan, checkpointing: _Checkpointing, streaming: _Streaming) -> float:
        passes, rest = divmod(self.work.usual_step_tokens or self.work.step_tokens, plan.tokens)
        seconds = passes * self._pass_seconds(plan, checkpointing, streaming, plan.tokens)
        if rest:
            seconds += self._pass_seconds(plan, checkpointing, streaming, rest)
        if self.work.generated_rows:  # every sampled token would stream the offloaded weights again
            seconds *= 1 + len(streaming.layers)
        return seconds

    def _disk_share(self, layers: frozenset[int]) -> _DiskShare:
        costs = [self.costs[block] for layer in layers for block in self.spec.layers[layer].blocks]
        sizes, scratch = [cost.weight_bytes for cost in costs], sum(cost.scratch_bytes for cost in costs)
        return _DiskShare(layers, sum(sizes), disk.buffer_bytes(sizes), scratch)

    def _least_on_disk(self, streaming: _Streaming, host: int) -> _DiskShare:
        """Leaves on disk the layers that `host` bytes cannot hold, or all if host memory is of no use."""
        if self.budget.link:
            for share in streaming.disk_choices:
                if streaming.offloaded_bytes - share.bytes + share.buffer_bytes <= host:
                    return share
        return streaming.disk_choices[-1]

    def _wants_graphs(self, tokens: int, streaming: _Streaming) -> bool:
        """Graphs help only where the host, and not the GPU or its link, might be the bottleneck."""
        if not self.allows_graphs or self.budget.disk or 2 * len(streaming.layers) >= self.work.layers:
            return False
        matmul_seconds = 2 * self.total.matmul_flops * tokens / self.budget.flops
        return matmul_seconds < 2 * len(self.costs) * self.budget.launch_seconds

    def _working_bytes(self, tokens: int, checkpointing: _Checkpointing, loss_rows: int, graphs: bool) -> int:
        """Estimates the temporaries at their peak: in some block's backward pass, or in the loss."""
        in_block = max(
            min(tokens, chunk or tokens) * each + fixed for chunk, each, fixed in checkpointing.peaks
        )
        in_block += 2 * self.work.itemsize * self.work.hidden * tokens
        in_loss = memory.loss_bytes(self.work, tokens, loss_rows)
        if self.work.trains_token_rows:  # their gradient saves the head's input in fp32
            in_loss += 4 * self.work.hidden * tokens
        return in_block + in_loss if graphs else max(in_block, in_loss)  # a graph's memory is not shared

    def _pass_seconds(
        self, plan: MemoryPlan, checkpointing: _Checkpointing, streaming: _Streaming, tokens: int
    ) -> float:
        work, total, rate = self.work, self.total, self.budget.flops * _SUSTAINED
        reading_tokens = _READING_TOKENS + (_UNPACKING_TOKENS if work.four_bit else 0)
        head_tokens = tokens * (1 + _READING_TOKENS / min(tokens, plan.loss_rows or tokens))
        matmuls = total.matmul_flops * tokens + 2 * total.weights * reading_tokens
        matmuls_and_head = matmuls + 2 * work.vocabulary * work.hidden * head_tokens
        recomputed = checkpointing.recompute_flops * (tokens + _READING_TOKENS)
        forward = (matmuls_and_head + total.mixer_flops * tokens) / rate
        backward = (matmuls_and_head + 2.5 * total.mixer_flops * tokens + recomputed) / rate
        if work.vision:
            forward += work.vision.token_flops * tokens / rate

        if self.budget.link:
            link = self.budget.link * _LINK_EFFICIENCY
            weights = streaming.offloaded_bytes / link
            activations = max(plan.saved_token_bytes * tokens - plan.parts["activations"], 0) / link
            # In the forward pass the two go in opposite directions, and so mostly overlap.
            overlapped = max(weights, activations) + 0.4 * min(weights, activations)
            forward = max(forward, overlapped) + _COPIES_SLOW_COMPUTE * overlapped
            backward = max(backward, weights + activations) + _COPIES_SLOW_COMPUTE * (weights + activations)

        if plan.disk_bytes:
            reading = self._reading_seconds(plan)
            if self.budget.cpu_copy:  # the cores that compute also copy: into a page, and then out of it
                copying = plan.disk_bytes * (1 / self.budget.cached_disk + 1 / self.budget.cpu_copy)
                forward, backward = forward + copying, backward + copying
            forward = max(forward, reading) + _COPIES_SLOW_COMPUTE * reading
            backward = max(backward, reading) + _COPIES_SLOW_COMPUTE * reading

        queueing = self._queueing_seconds(plan, streaming)
        on_gpu = forward + backward + _GAPS * queueing
        return on_gpu if plan.cuda_graphs else max(on_gpu, queueing)

    def _reading_seconds(self, plan: MemoryPlan) -> float:
        """Estimates one direction's reading. Passes alternate in direction, so all that is cached is hit."""
        budget = self.budget
        spare_ram = budget.free_ram - (plan.host_bytes if budget.separate_host else plan.bytes)
        cached = min(plan.disk_bytes, max(0, _PAGE_CACHE_SHARE * spare_ram))
        return (plan.disk_bytes - cached) / budget.disk + cached / (budget.cached_disk or budget.disk)

    def _queueing_seconds(self, plan: MemoryPlan, streaming: _Streaming) -> float:
        """Estimates the host's time for a pass. Unpacking, offloading and recomputing each add kernels."""
        per_block = 1.0
        if self.work.four_bit:
            per_block += 0.8
        if plan.activation_budget is not None:
            per_block += 0.7
        launches = per_block * len(self.costs) + 0.5 * len(plan.checkpointed_blocks) + 0.7 * streaming.blocks
        return launches * self.budget.launch_seconds
