"""How a run will use its device's memory: the values, and the plan for a model that autograd computes."""

from __future__ import annotations

from dataclasses import dataclass, field

from trainready_kernels.chunked_loss import LOGITS_BUDGET_BYTES, SCRATCH_BUDGET_BYTES, rows_within

FOUR_BIT_BYTES = 0.5 + 4 / 64  # a weight, and its share of a block's scale
ENOUGH_TOKENS = 4096  # larger micro-batches are hardly faster
_LIBRARY_WORKSPACE = 160 * 2**20


@dataclass(frozen=True)
class Workload:
    """All that memory depends on."""

    layers: int
    hidden: int
    intermediate: int
    queries: int  # the width of q over all heads
    keys: int  # of k, and so of v
    vocabulary: int
    parameters: int
    embedding_parameters: int  # with the head's
    trained_parameters: int  # of adapters; 0 where all are trained
    longest: int  # the most tokens that must be computed together
    step_tokens: int  # the most that a step gives one process
    usual_step_tokens: int = 0  # what five steps in six stay within; 0 where that is the most
    itemsize: int = 2
    rank: int = 16
    four_bit: bool = False
    optimizer_bytes: int = 8  # for each trained parameter
    generic: bool = False
    triton: bool = False
    can_recompute: bool = True
    shards: int = 1
    extra_norms: bool = False  # on q and k, or after the blocks
    post_norms: bool = False
    repetitive: bool = False  # nearly all micro-batches have one shape
    generated_length: int = 0  # of a prompt with its answer
    generated_rows: int = 0
    quantizable_parameters: int | None = None  # those that `four_bit` shrinks; by default all in the layers
    tower_parameters: int = 0  # of vision and audio encoders, which never train
    adapted_expert_parameters: int = 0
    expert_rank_parameters: int = 0  # what adapters on all experts would have for each unit of rank
    expert_parameters: int = 0
    trains_token_rows: bool = False
    stored_quantized: bool = False
    has_bitsandbytes: bool = True

    @property
    def updated_parameters(self) -> int:
        """Those that the optimizer changes."""
        return self.trained_parameters or self.parameters - self.tower_parameters


@dataclass(frozen=True)
class DeviceBudget:
    """What a process has to work with."""

    free: int
    held: int = 0  # already, by the libraries
    host: int = 0  # for what waits off the device
    flops: float = 2e11
    link: float = 0.0  # bytes a second to the host; 0 where parking there would gain nothing
    launch_seconds: float = 0.0  # the host's, to queue a layer's two passes
    packed_attention: bool = False
    graphs: bool = False
    fragmentation: float = 0.1  # of the memory that comes and goes


@dataclass(frozen=True)
class MemoryPlan:
    tokens: int = ENOUGH_TOKENS  # in a micro-batch
    recomputed: int = 0  # blocks, of which a layer has two
    streamed: int = 0  # layers whose weights wait on the host
    kept_bytes: int | None = None  # activations beyond this wait on the host
    kept_token_bytes: int = 0
    embedding_on_host: bool = False
    generated_rows: int = 1  # at a time
    loss_rows: int | None = None  # of logits at a time
    recorded: bool = False  # as CUDA graphs
    parts: dict[str, int] = field(default_factory=dict)

    @property
    def bytes(self) -> int:
        return sum(self.parts.values())

    def describe(self, layers: int) -> str:
        means = [
            f"{self.recomputed / (2 * layers):.0%} of the blocks are computed twice" * bool(self.recomputed),
            "some activations wait in host memory" * (self.kept_bytes is not None),
            f"the weights of {self.streamed} of {layers} layers wait in host memory" * bool(self.streamed),
        ]
        return "; ".join(filter(None, means)) or "all stays on the device, and nothing is computed twice"


def recompute_split(blocks: int, layers: int) -> tuple[int, int]:
    """How many MLPs, and how many attentions. MLPs go first: they free the most for what they cost."""
    return min(blocks, layers), max(blocks - layers, 0)


def token_counts(work: Workload, most: int | None) -> list[int]:
    """The micro-batch sizes to weigh, smallest first."""
    least, top = work.longest, max(work.longest, min(most or 16384, work.step_tokens))
    return sorted({least, top, *(2**power for power in range(6, 25) if least < 2**power < top)})


def loss_rows(work: Workload, budget: int = LOGITS_BUDGET_BYTES) -> int:
    return rows_within(budget, work.vocabulary * work.itemsize)


def loss_bytes(work: Workload, tokens: int, rows: int) -> int:
    logits = min(rows, tokens) * work.vocabulary * work.itemsize
    scratch = 0 if work.triton else min(SCRATCH_BUDGET_BYTES, 2 * logits)
    return logits + scratch + 5 * tokens * work.hidden * work.itemsize


def reserve_bytes(room: DeviceBudget, working: int) -> int:
    return room.held + _LIBRARY_WORKSPACE + int(room.fragmentation * working)


def generated_rows(work: Workload, spare: int) -> int:
    row = 2 * work.layers * work.keys * work.generated_length * work.itemsize + 14 * work.vocabulary
    return max(1, min(work.generated_rows, spare // row))


def plan_autograd(
    work: Workload, room: DeviceBudget, most_tokens: int | None, recompute: bool | None
) -> MemoryPlan:
    """The fastest plan that fits, or else the leanest."""
    sizes = token_counts(work, most_tokens or ENOUGH_TOKENS)[::-1]
    ways = (
        [False, True][: 1 + work.can_recompute] if recompute is None else [recompute and work.can_recompute]
    )
    plans = [_autograd_plan(work, room, tokens, way) for way in ways for tokens in sizes]
    return next((plan for plan in plans if plan.bytes <= room.free), plans[-1])


def _autograd_plan(work: Workload, room: DeviceBudget, tokens: int, recompute: bool) -> MemoryPlan:
    in_layers = work.parameters - work.embedding_parameters
    trained = work.updated_parameters
    quantized = 0
    if work.four_bit:
        quantized = in_layers if work.quantizable_parameters is None else work.quantizable_parameters
    frozen = quantized * FOUR_BIT_BYTES + (work.parameters - quantized) * work.itemsize
    weights = frozen + 4 * trained if work.trained_parameters else 4 * work.parameters
    # What autograd saves of a token. A model's own code keeps fp32 copies that our operations do not.
    layer = work.itemsize * (12 * work.hidden + 4 * work.intermediate + 4 * (work.queries + work.keys))
    layer *= 2 if work.generic else 1
    kept = tokens * (work.layers * 4 * work.hidden + 2 * layer if recompute else (work.layers + 1) * layer)
    working = 14 * tokens * work.vocabulary if work.generic else loss_bytes(work, tokens, loss_rows(work))
    # PEFT adds the adapters to a copy of each layer's experts, which autograd keeps and finds a gradient for.
    experts = work.itemsize * work.adapted_expert_parameters // work.layers
    kept += experts * (1 if recompute else work.layers)
    working += 2 * experts
    if work.trains_token_rows:  # PEFT copies both tables to put the rows in, and the copies get gradients
        working += work.vocabulary * work.hidden * (2 * work.itemsize + 8)
    if work.shards > 1:  # the embeddings and two layers are gathered whole
        working += (work.embedding_parameters + 2 * in_layers // work.layers) * (
            work.itemsize if work.trained_parameters else 10
        )
    elif not work.trained_parameters:  # autocast's 16-bit copies, and the head's new gradient
        working += (
            work.itemsize * (work.embedding_parameters if recompute else work.parameters)
            + 8 * work.vocabulary * work.hidden
        )
    parts = {
        "weights": int(weights / work.shards),
        "gradients and optimizer": trained * (4 + work.optimizer_bytes) // work.shards,
        "activations": kept,
        "working space": working + reserve_bytes(room, kept + working),
    }
    spare = room.free - sum(parts.values()) + kept
    return MemoryPlan(
        tokens, 2 * work.layers * recompute, generated_rows=generated_rows(work, spare // 2), parts=parts
    )
