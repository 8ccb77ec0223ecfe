"""The inputs and the result of memory planning, and the planner for the backends that use autograd."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from trainready_kernels.chunked_loss import LOGITS_BUDGET_BYTES, SCRATCH_BUDGET_BYTES, rows_within
from trainready_runtime.backends import schedule
from trainready_runtime.models.blocks.base import Keepable
from trainready_runtime.models.spec import ModelSpec
from trainready_runtime.ops.attention import Attention
from trainready_runtime.ops.context import CHUNK_TOKENS
from trainready_runtime.ops.matrices import FOUR_BIT_BYTES

ENOUGH_TOKENS = 4096  # larger micro-batches are hardly faster
STREAMED_LAYERS = 2  # in VRAM at a time under autograd: the one that runs, and the next
_LIBRARY_WORKSPACE = 160 * 2**20


@dataclass(frozen=True)
class VisionLoad:
    """What a run's images cost, beyond the decoder's work on their tokens."""

    parameters: int  # of the vision tower and the projector
    working_bytes: int  # at the peak of one call of the tower
    token_bytes: int  # for each token of a micro-batch: features, and what a tower that trains saves
    token_flops: int  # for an average token of the data


@dataclass(frozen=True)
class Workload:
    """Everything about a run that its memory depends on."""

    # The engine's planner reads the spec. These sizes, of the widest layer, serve the other backends.
    layers: int
    hidden: int
    intermediate: int
    queries: int  # the size of q over all heads
    keys: int  # of k, and so of v
    vocabulary: int
    parameters: int
    embedding_parameters: int  # with the head's
    trained_parameters: int  # of adapters; 0 in full fine-tuning
    longest: int  # the most tokens that must be computed together
    step_tokens: int  # the most that a step gives one process
    usual_step_tokens: int = 0  # what five steps in six stay within; 0 means `step_tokens`
    spec: ModelSpec | None = field(default=None, repr=False)  # None on the generic path
    itemsize: int = 2
    stored_itemsize: int | None = None  # of the weights in the checkpoint, where it says
    rank: int = 16
    four_bit: bool = False
    plain_experts: bool = False  # routed experts stay in 16 bits, even with `four_bit`
    optimizer_bytes: int = 8  # for each trained parameter
    triton: bool = False
    can_checkpoint: bool = True  # whether transformers' model supports gradient checkpointing
    layer_parameters: tuple[int, ...] = ()  # of each decoder layer that autograd's backends can offload
    plain_layers: bool = False  # fused attention and dense MLPs only, whose activations are predictable
    shards: int = 1
    repetitive: bool = False  # nearly all micro-batches have one shape
    generated_length: int = 0  # of a prompt with its completion
    generated_rows: int = 0
    quantizable_parameters: int | None = None  # those that `four_bit` shrinks; by default all in the layers
    tower_parameters: int = 0  # of the vision and audio encoders that stay frozen
    adapted_expert_parameters: int = 0
    expert_rank_parameters: int = 0  # what adapters on all experts would have for each unit of rank
    expert_parameters: int = 0
    trains_token_rows: bool = False
    stored_quantized: bool = False
    has_bitsandbytes: bool = True
    resident_weights: bool = False  # the caller's model shares the weights, so none may be offloaded
    vision: VisionLoad | None = None  # None if the data has no images

    @property
    def updated_parameters(self) -> int:
        """Counts the parameters that the optimizer changes."""
        return self.trained_parameters or self.parameters - self.tower_parameters

    @property
    def checkpoint_itemsize(self) -> int:
        return self.stored_itemsize or self.itemsize

    @property
    def blocks(self) -> int:
        """Counts the blocks. Without a spec, each layer is one."""
        return len(self.spec.blocks) if self.spec else self.layers


@dataclass(frozen=True)
class DeviceBudget:
    """The memory and the speeds that one process has to work with."""

    free: int
    uncapped: int = 0  # what `free` would be without the user's limits
    separate_host: bool = False  # whether there is other memory than the device's to offload to
    in_host_memory: bool = False  # whether the device's memory is the host's
    used: int = 0  # already, by the libraries
    host: int = 0  # bytes available for offloading
    strict_host: bool = False  # no plan may go past `host`, even a little
    disk: float = 0.0  # bytes a second that weights can be read at; 0 where they may not stay on disk
    cached_disk: float = 0.0  # the same, from the page cache
    cpu_copy: float = 0.0  # bytes a second at which a CPU moves read weights into place; 0 on a GPU
    free_ram: int = 0  # what the run leaves of this can serve as page cache
    flops: float = 2e11
    link: float = 0.0  # bytes a second to the host; 0 where offloading would gain nothing
    launch_seconds: float = 0.0  # that the host needs to queue a block's forward and backward kernels
    attention: Attention = field(default_factory=Attention)
    cuda_graphs: bool = False
    fragmentation: float = 0.1  # as a share of the short-lived allocations

    @property
    def name(self) -> str:
        """Returns what messages call the device's memory."""
        return "VRAM" if self.separate_host else "memory"

    def overflow(self, host_bytes: int) -> int:
        """Returns what a plan is charged in device memory for taking more than the host has."""
        excess = max(host_bytes - self.host, 0)
        return excess + self.free if excess and self.strict_host else excess


@dataclass(frozen=True)
class MemoryPlan:
    """How a run trades time for memory."""

    tokens: int = ENOUGH_TOKENS  # in a micro-batch
    chunk_tokens: int = CHUNK_TOKENS  # that one of the engine's blocks takes at a time
    checkpointed_blocks: frozenset[int] = frozenset()
    kept: Mapping[int, frozenset[Keepable]] = field(default_factory=dict)  # by checkpointed block
    offloaded_layers: frozenset[int] = frozenset()  # whose weights are streamed in each pass
    disk_layers: frozenset[int] = frozenset()  # those of them that come from disk, not from host memory
    activation_budget: int | None = None  # bytes; activations beyond it are offloaded
    saved_token_bytes: int = 0  # the activations of one token, over all blocks
    embedding_on_host: bool = False
    generated_rows: int = 1  # at a time
    loss_rows: int | None = None  # of logits at a time
    cuda_graphs: bool = False
    host_bytes: int = 0  # that offloading takes
    disk_bytes: int = 0  # that each pass reads
    scratch_bytes: int = 0  # those of them that are first written to a scratch folder
    step_seconds: float | None = None  # estimated, where the planner compares plans by time
    parts: dict[str, int] = field(default_factory=dict)  # the expected bytes, by what takes them

    @property
    def bytes(self) -> int:
        return sum(self.parts.values())

    def describe(self, work: Workload) -> str:
        """Says in a phrase what the plan does to save memory."""
        measures = []
        if self.checkpointed_blocks:
            share = len(self.checkpointed_blocks) / work.blocks
            measures.append(f"gradient checkpointing on {share:.0%} of the blocks")
        if self.activation_budget is not None:
            measures.append("activation offloading on")
        if count := len(self.offloaded_layers - self.disk_layers):
            measures.append(f"the weights of {count} of {work.layers} layers are offloaded from VRAM")
        if self.disk_layers:
            measures.append(
                f"the weights of {len(self.disk_layers)} of {work.layers} layers are read from disk"
            )
        return "; ".join(measures) or "no gradient checkpointing and no offloading"


def token_counts(work: Workload, most: int | None) -> list[int]:
    """Lists the micro-batch sizes to consider, smallest first."""
    least, top = work.longest, max(work.longest, min(most or 16384, work.step_tokens))
    return sorted({least, top, *(2**power for power in range(6, 25) if least < 2**power < top)})


def loss_rows(work: Workload, budget: int = LOGITS_BUDGET_BYTES) -> int:
    """Returns how many rows of logits fit in `budget` bytes."""
    return rows_within(budget, work.vocabulary * work.itemsize)


def loss_bytes(work: Workload, tokens: int, rows: int) -> int:
    """Estimates the peak of the chunked loss, with `rows` rows of logits at a time."""
    logits = min(rows, tokens) * work.vocabulary * work.itemsize
    scratch = 0 if work.triton else min(SCRATCH_BUDGET_BYTES, 2 * logits)
    return logits + scratch + 5 * tokens * work.hidden * work.itemsize


def vision_parts(work: Workload, tokens: int) -> dict[str, int]:
    """Returns what images add to a plan's parts, but for the tower's weights."""
    return {"images": work.vision.working_bytes + tokens * work.vision.token_bytes} if work.vision else {}


def reserve_bytes(budget: DeviceBudget, short_lived: int) -> int:
    """Estimates what the libraries and fragmentation take."""
    return budget.used + _LIBRARY_WORKSPACE + int(budget.fragmentation * short_lived)


def generated_rows(work: Workload, cache_bytes: int, available: int) -> int:
    """Returns how many completions can be sampled at a time, given one row's cache."""
    row = cache_bytes + 14 * work.vocabulary
    return max(1, min(work.generated_rows, available // row))


def plan_autograd(
    work: Workload, budget: DeviceBudget, most_tokens: int | None, checkpointing: bool | None
) -> MemoryPlan:
    """Returns the fastest plan that fits, or else the leanest. `checkpointing=None` leaves that open."""
    choices = [False, True] if checkpointing is None else [checkpointing]
    if not work.can_checkpoint:
        choices = [False]
    sizes = token_counts(work, most_tokens or ENOUGH_TOKENS)[::-1]
    plans = [_autograd_plan(work, budget, tokens, choice) for choice in choices for tokens in sizes]
    if True in choices and budget.link and work.layer_parameters and work.shards == 1:
        plans += [_autograd_plan(work, budget, tokens, True, offloaded_layers=0) for tokens in sizes]
        # Trained weights cannot be offloaded, and each generated token would stream all offloaded ones again.
        if work.trained_parameters and not work.generated_rows:
            counts = range(STREAMED_LAYERS + 1, len(work.layer_parameters) + 1)
            plans += [
                _autograd_plan(work, budget, tokens, True, count) for tokens in sizes for count in counts
            ]
    fitting = (plan for plan in plans if plan.bytes <= budget.free)
    return next(fitting, None) or min(plans, key=lambda plan: plan.bytes)


def _autograd_plan(
    work: Workload,
    budget: DeviceBudget,
    tokens: int,
    checkpointing: bool,
    offloaded_layers: int | None = None,
) -> MemoryPlan:
    """`offloaded_layers=None` offloads nothing. With any number, the checkpoints are offloaded too."""
    saved = _saved_bytes(work, tokens, checkpointing)
    working = _working_bytes(work, tokens, checkpointing)
    weights, host_bytes = _weight_bytes(work), 0
    layers: frozenset[int] = frozenset()
    if offloaded_layers is not None:
        layers = schedule.offloaded_layers(len(work.layer_parameters), offloaded_layers)
        sizes = sorted(_layer_bytes(work, layer) for layer in layers)
        checkpoints = _checkpoint_bytes(work, tokens)
        saved -= checkpoints
        host_bytes = sum(sizes) + checkpoints
        weights -= sum(sizes[:-STREAMED_LAYERS])
        weights += budget.overflow(host_bytes)
    parts = {
        "weights": int(weights / work.shards),
        "gradients and optimizer": work.updated_parameters * (4 + work.optimizer_bytes) // work.shards,
        "activations": saved,
        "working space": working + reserve_bytes(budget, saved + working),
        **vision_parts(work, tokens),
    }
    available = budget.free - sum(parts.values()) + saved
    cache_bytes = 2 * work.layers * work.keys * work.generated_length * work.itemsize
    return MemoryPlan(
        tokens=tokens,
        checkpointed_blocks=frozenset(range(work.blocks) if checkpointing else ()),
        offloaded_layers=layers,
        activation_budget=None if offloaded_layers is None else 0,
        generated_rows=generated_rows(work, cache_bytes, available // 2),
        host_bytes=host_bytes,
        parts=parts,
    )


def _layer_bytes(work: Workload, layer: int) -> int:
    """Estimates what offloading a layer frees. The scales of 4-bit weights stay in VRAM."""
    in_layers, bytes_each = sum(work.layer_parameters), float(work.itemsize)
    if work.four_bit:
        quantized = min(1.0, (work.quantizable_parameters or in_layers) / in_layers)
        bytes_each = quantized * 0.5 + (1 - quantized) * work.itemsize
    return int(work.layer_parameters[layer] * bytes_each)


def _checkpoint_bytes(work: Workload, tokens: int) -> int:
    """Estimates the layers' saved inputs. They may be in fp32."""
    return tokens * work.layers * 4 * work.hidden


def _weight_bytes(work: Workload) -> float:
    if not work.trained_parameters:
        return 4 * work.parameters
    quantized = 0
    if work.four_bit:
        in_layers = work.parameters - work.embedding_parameters
        quantized = in_layers if work.quantizable_parameters is None else work.quantizable_parameters
    frozen = quantized * FOUR_BIT_BYTES + (work.parameters - quantized) * work.itemsize
    return frozen + 4 * work.trained_parameters


def _expert_copy_bytes(work: Workload) -> int:
    """PEFT adds the adapters to a copy of each layer's experts, which autograd saves and differentiates."""
    return work.itemsize * work.adapted_expert_parameters // work.layers


def _saved_bytes(work: Workload, tokens: int, checkpointing: bool) -> int:
    """Estimates what autograd saves for the backward pass."""
    layer = work.itemsize * (12 * work.hidden + 4 * work.intermediate + 4 * (work.queries + work.keys))
    if not work.spec:
        # Plain layers of transformers were measured at 0.4 to 1.1 times this. Others can save far more.
        layer = int(layer * (1.1 if work.plain_layers else 2))
    if checkpointing:
        return _checkpoint_bytes(work, tokens) + 2 * tokens * layer + _expert_copy_bytes(work)
    return tokens * (work.layers + 1) * layer + work.layers * _expert_copy_bytes(work)


def _working_bytes(work: Workload, tokens: int, checkpointing: bool) -> int:
    """Estimates the peak of the temporaries."""
    working = loss_bytes(work, tokens, loss_rows(work)) + 2 * _expert_copy_bytes(work)
    table = work.vocabulary * work.hidden
    if work.trains_token_rows:  # PEFT copies both tables to put the rows in, and the copies get gradients
        working += table * (2 * work.itemsize + 8)
    if work.shards > 1:  # FSDP gathers the embeddings and two layers at a time
        in_layers = work.parameters - work.embedding_parameters
        gathered = work.embedding_parameters + 2 * in_layers // work.layers
        working += gathered * (work.itemsize if work.trained_parameters else 10)
    elif not work.trained_parameters:  # autocast's 16-bit copies, and the head's new gradient
        copied = work.embedding_parameters if checkpointing else work.parameters
        working += work.itemsize * copied + 8 * table
    return working
