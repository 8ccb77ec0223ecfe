"""Estimates the memory of each way to run the engine, from the blocks' costs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from trainready_runtime.backends import disk, memory, offload, schedule
from trainready_runtime.backends.engine.checkpointing import Checkpointing, CheckpointingChoices
from trainready_runtime.backends.memory import DeviceBudget, MemoryPlan, Workload
from trainready_runtime.models.blocks.cost import Cost, Sizing

# A memory cap limits what torch has reserved, which is more than its tensors take.
_ACTIVATION_OVERHEAD, _STREAMING_OVERHEAD, _GRAPHS_BYTES = 0.08, 0.025, 256 * 2**20
_ROOM_FOR_A_COPY = 1.5  # times the activations of the block that saves the most


class _DiskShare(NamedTuple):
    """One choice of offloaded layers that stay on disk."""

    layers: frozenset[int]
    bytes: int  # in memory
    read_bytes: int  # differs where the checkpoint has another dtype than the run
    buffer_bytes: int  # of the host pages that they are read through
    scratch_bytes: int


@dataclass(frozen=True)
class Streaming:
    """One choice of layers whose weights are offloaded."""

    layers: frozenset[int]
    blocks: int
    offloaded_bytes: int
    device_bytes: int
    disk_choices: list[_DiskShare]  # with ever more of those layers on disk


class MemoryModel:
    """Lists the choices for one workload on one device, and turns a combination of them into a plan."""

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
        self.checkpointings = CheckpointingChoices(self.costs, sizing)
        side_inputs = self.spec.side_inputs.cost(sizing) if self.spec.side_inputs else Cost()
        self.total = sum(self.costs.values(), side_inputs)
        capturable = all(block.capturable for block in self.spec.blocks)
        self.allows_graphs = budget.cuda_graphs and work.repetitive and capturable

    def streaming(self, count: int) -> Streaming:
        layers = schedule.offloaded_layers(len(self.spec.layers), count)
        blocks = [block for layer in sorted(layers) for block in self.spec.layers[layer].blocks]
        sizes = [self.costs[block].weight_bytes for block in blocks]
        windows = [sum(sizes[start : start + schedule.STREAMED_BLOCKS]) for start in range(len(sizes))]
        in_flight = min(sum(sizes), int((1 + _STREAMING_OVERHEAD) * max(windows, default=0)))
        device_bytes = self.total.weight_bytes - sum(sizes) + in_flight
        disk_counts = range(count + 1) if self.budget.disk else [0]
        disk_choices = [self._disk_share(schedule.disk_layers(layers, each)) for each in disk_counts]
        return Streaming(layers, len(blocks), sum(sizes), device_bytes, disk_choices)

    def plan(
        self,
        tokens: int,
        checkpointing: Checkpointing,
        streaming: Streaming,
        loss_rows: int,
        chunk_tokens: int,
    ) -> MemoryPlan:
        work, budget = self.work, self.budget
        graphs = self._wants_graphs(tokens, streaming)
        working, with_saved = self._working_bytes(tokens, chunk_tokens, checkpointing, loss_rows, graphs)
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

        activation_budget, host_activations = None, 0
        if on_device < saved:
            activation_budget = on_device - largest  # the running block has the rest
            # A copy needs room to overlap. It gets what the largest block leaves of the temporaries' space.
            enough = int(_ROOM_FOR_A_COPY * largest)
            activation_budget = max(activation_budget, min(on_device + working - with_saved, enough))
            host_activations = saved - on_device + largest  # with those on their way
        on_disk = self._least_on_disk(streaming, budget.host - host_reserve - host_activations)
        host_weights = streaming.offloaded_bytes - on_disk.bytes + min(host_buffer, on_disk.buffer_bytes)
        return MemoryPlan(
            tokens=tokens,
            chunk_tokens=chunk_tokens,
            checkpointed_blocks=checkpointing.blocks,
            kept=checkpointing.kept,
            offloaded_layers=streaming.layers,
            disk_layers=on_disk.layers,
            activation_budget=activation_budget,
            saved_token_bytes=checkpointing.saved_bytes,
            embedding_on_host=embedding_on_host,
            generated_rows=memory.generated_rows(work, self.total.cache_bytes, available + working // 2),
            loss_rows=loss_rows,
            cuda_graphs=graphs,
            host_bytes=host_tables + host_weights + host_activations,
            disk_bytes=on_disk.read_bytes,
            scratch_bytes=on_disk.scratch_bytes,
            parts=parts,
        )

    def _disk_share(self, layers: frozenset[int]) -> _DiskShare:
        costs = [self.costs[block] for layer in layers for block in self.spec.layers[layer].blocks]
        in_memory = sum(cost.weight_bytes for cost in costs)
        scratch = sum(cost.scratch_bytes for cost in costs)
        read = [self._read_bytes(cost) for cost in costs]
        return _DiskShare(layers, in_memory, sum(read), disk.buffer_bytes(read), scratch)

    def _read_bytes(self, cost: Cost) -> int:
        in_checkpoint = (cost.weight_bytes - cost.scratch_bytes) // self.work.itemsize
        return cost.scratch_bytes + in_checkpoint * self.work.checkpoint_itemsize

    def _least_on_disk(self, streaming: Streaming, host: int) -> _DiskShare:
        """Leaves on disk the layers that `host` bytes cannot hold, or all if host memory is of no use."""
        if self.budget.link:
            for share in streaming.disk_choices:
                if streaming.offloaded_bytes - share.bytes + share.buffer_bytes <= host:
                    return share
        return streaming.disk_choices[-1]

    def _wants_graphs(self, tokens: int, streaming: Streaming) -> bool:
        """Graphs help only where the host, and not the GPU or its link, might be the bottleneck."""
        if not self.allows_graphs or self.budget.disk or 2 * len(streaming.layers) >= self.work.layers:
            return False
        matmul_seconds = 2 * self.total.matmul_flops * tokens / self.budget.flops
        return matmul_seconds < 2 * len(self.costs) * self.budget.launch_seconds

    def _working_bytes(
        self, tokens: int, chunk_tokens: int, checkpointing: Checkpointing, loss_rows: int, graphs: bool
    ) -> tuple[int, int]:
        """Estimates the temporaries at their peak: in some block's backward pass, or in the loss.

        The second figure also counts the activations that the running block has saved.
        """
        work = self.work
        hidden_and_gradient = 2 * work.itemsize * work.hidden * tokens
        in_block = with_saved = 0
        for kind in checkpointing.kinds:
            chunk = kind.chunk_tokens(tokens, chunk_tokens, work.longest)
            own = chunk * kind.working_bytes + kind.temporary_bytes + hidden_and_gradient
            in_block, with_saved = max(in_block, own), max(with_saved, own + tokens * kind.saved_bytes)
        in_loss = memory.loss_bytes(work, tokens, loss_rows)
        if work.trains_token_rows:  # their gradient saves the head's input in fp32
            in_loss += 4 * work.hidden * tokens
        if graphs:  # a graph's memory is not shared
            return in_block + in_loss, with_saved + in_loss
        return max(in_block, in_loss), max(with_saved, in_loss)
