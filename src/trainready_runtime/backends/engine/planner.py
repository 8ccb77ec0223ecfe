"""Chooses between keeping, parking and recomputing, by the free memory and the time that each costs."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from trainready_runtime.backends import memory
from trainready_runtime.backends.engine.blocks import MLP_ROWS
from trainready_runtime.backends.memory import DeviceBudget, MemoryPlan, Workload
from trainready_runtime.ops.matrices import rank_padding

# A larger micro-batch must be this much faster, unless it takes hardly more of the device's memory.
WORTH_MORE_MEMORY, _WORTH_ANYWAY, _HARDLY_MORE = 1.04, 1.01, 1.05
_PACKING_SLACK = 1.02  # rows do not fill a micro-batch to the last token
# Reading a weight takes as long as computing so many tokens with it; unpacking it from 4 bits, so many.
_READING_TOKENS, _UNPACKING_TOKENS = 32, 450
_SUSTAINED = 0.72  # of the rate of a lone product: the power limit and the small kernels take the rest
_LINK_EFFICIENCY = 0.8  # a busy GPU slows the copies, and they cannot fill a pass from end to end
_COPIES_SLOW_COMPUTE = 0.04
_GAPS = 0.02  # what the GPU idles between kernels, as a share of the time to queue them
_FEW_LOGITS_BYTES = 64 * 2**20
# A cap binds what torch has reserved, which is more than its tensors take.
_BETWEEN_ACTIVATIONS, _GRAPHS_BYTES = 0.08, 256 * 2**20


@dataclass(frozen=True)
class _Way:
    tokens: int
    recomputed: int
    streamed: int
    loss_rows: int


def plan_engine(
    work: Workload, room: DeviceBudget, most_tokens: int | None, recompute: bool | None
) -> MemoryPlan:
    """The fastest plan that fits, or else the leanest."""
    costs, blocks, stride = _Costs(work, room), 2 * work.layers, max(1, work.layers // 16)
    recomputed = [*range(0, blocks, stride), blocks] if recompute is None else [blocks * recompute]
    streamed = [*range(0, work.layers, stride), work.layers] if room.link else [0]
    loss_rows = memory.loss_rows(work), memory.loss_rows(work, _FEW_LOGITS_BYTES)
    best = []
    for tokens in _token_counts(work, room, most_tokens):
        plans = [costs.plan(_Way(tokens, *way)) for way in product(recomputed, streamed, loss_rows)]
        if fitting := [plan for plan in plans if plan.bytes <= room.free]:
            best.append(min(fitting, key=costs.step_seconds))
        elif not best:
            return min(plans, key=lambda plan: plan.bytes)
    if most_tokens:
        return best[-1]

    def near_the_fastest(plans: list[MemoryPlan], within: float) -> MemoryPlan:
        enough = min(map(costs.step_seconds, plans)) * within
        return next(plan for plan in plans if costs.step_seconds(plan) <= enough)

    thrifty = near_the_fastest(best, WORTH_MORE_MEMORY)
    return near_the_fastest(
        [plan for plan in best if plan.bytes <= thrifty.bytes * _HARDLY_MORE], _WORTH_ANYWAY
    )


def _token_counts(work: Workload, room: DeviceBudget, most: int | None) -> list[int]:
    """Also even shares of a step, since streamed weights cross the link for the smallest remainder too."""
    counts = memory.token_counts(work, most)
    if not room.link or work.repetitive:
        return counts
    shares = (int(_PACKING_SLACK * work.usual_step_tokens / passes) for passes in (1, 2, 3))
    return sorted({*counts, *(share for share in shares if counts[0] < share < counts[-1])})


class _Costs:
    def __init__(self, work: Workload, room: DeviceBudget) -> None:
        self.work, self.room = work, room

        def matrix(outputs: int, inputs: int, adapters: int) -> int:
            spare = rank_padding(adapters * work.rank)
            return (outputs + spare) * (inputs + spare)

        self.qkv = work.queries + 2 * work.keys
        self.qkv_weights, self.gate_up_weights = (
            matrix(self.qkv, work.hidden, 3),
            matrix(2 * work.intermediate, work.hidden, 2),
        )
        self.mlp_weights = self.gate_up_weights + matrix(work.hidden, work.intermediate, 1)
        self.weights = self.qkv_weights + matrix(work.hidden, work.queries, 1) + self.mlp_weights
        self.layer_bytes = int(self.weights * (memory.FOUR_BIT_BYTES if work.four_bit else work.itemsize))
        # The bytes that a block holds of a token: its input, and what lies between its projections.
        self.outer = work.itemsize * work.hidden * (1 + work.post_norms)
        copies = 0 if room.packed_attention else 3 * work.queries
        self.attention = work.itemsize * (self.qkv * (1 + work.extra_norms) + work.queries + copies)
        self.mlp = work.itemsize * (2 * work.intermediate + rank_padding(2 * work.rank))

    def recorded(self, way: _Way) -> bool:
        """Only where the host, and not the GPU or its link, might set the pace."""
        layer_seconds = 4 * self.weights * way.tokens / self.room.flops
        mostly_here = 2 * way.streamed < self.work.layers
        hurried = mostly_here and layer_seconds < 2 * self.room.launch_seconds
        return hurried and self.room.graphs and self.work.repetitive

    def plan(self, way: _Way) -> MemoryPlan:
        work, room, tokens = self.work, self.room, way.tokens
        mlps, attentions = memory.recompute_split(way.recomputed, work.layers)
        token_bytes = (
            2 * work.layers * self.outer
            + (work.layers - mlps) * self.mlp
            + (work.layers - attentions) * self.attention
        )
        largest = tokens * (
            self.outer + max(self.mlp * (mlps < work.layers), self.attention * (attentions < work.layers))
        )
        working = self.working_bytes(way)
        untied = work.embedding_parameters > work.vocabulary * work.hidden
        on_host = bool(room.link) and untied and not work.generated_rows
        # Three of the streamed blocks are on the device at a time. What the host cannot take stays too.
        resident = min(work.layers, work.layers - way.streamed + 1.85 * bool(way.streamed)) * self.layer_bytes
        host_left = room.host - way.streamed * self.layer_bytes
        lows = work.itemsize * tokens * 4 * rank_padding(3 * work.rank) * work.layers
        parts = {
            "weights": int(resident + work.itemsize * work.embedding_parameters / (1 + on_host))
            + max(-host_left, 0),
            "adapters, gradients and optimizer": work.trained_parameters * (8 + work.optimizer_bytes),
            "working space": working + lows + memory.reserve_bytes(room, working + largest),
        }
        parts["working space"] += _GRAPHS_BYTES * self.recorded(way)
        kept, spare = (
            token_bytes * tokens,
            int((room.free - sum(parts.values())) / (1 + _BETWEEN_ACTIVATIONS)),
        )
        # One block's activations are in use, while another's travel.
        here = parts["activations"] = (
            min(kept, max(spare, 2 * largest, kept - host_left)) if room.link else kept
        )
        parts["working space"] += int(_BETWEEN_ACTIVATIONS * here)
        return MemoryPlan(
            tokens=tokens,
            recomputed=way.recomputed,
            streamed=way.streamed,
            kept_bytes=here - largest if here < kept else None,
            kept_token_bytes=token_bytes,
            embedding_on_host=on_host,
            generated_rows=memory.generated_rows(work, spare + working // 2),
            loss_rows=way.loss_rows,
            recorded=self.recorded(way),
            parts=parts,
        )

    def working_bytes(self, way: _Way) -> int:
        """At the worst moment: in a block's backward pass, or in the loss."""
        work, tokens = self.work, way.tokens
        mlps, attentions = memory.recompute_split(way.recomputed, work.layers)
        in_attention = tokens * (
            self.attention * bool(attentions) + work.itemsize * (5 * work.queries + self.qkv)
        )
        in_mlp = min(tokens, MLP_ROWS) * (
            self.mlp * bool(mlps) + work.itemsize * (work.intermediate + work.hidden)
        )
        unpacked = work.itemsize * self.mlp_weights * work.four_bit
        in_block = max(in_attention, in_mlp + unpacked) + 2 * work.itemsize * work.hidden * tokens
        in_loss = memory.loss_bytes(work, tokens, way.loss_rows)
        return in_block + in_loss if self.recorded(way) else max(in_block, in_loss)  # graphs share nothing

    def step_seconds(self, plan: MemoryPlan) -> float:
        passes, rest = divmod(self.work.usual_step_tokens or self.work.step_tokens, plan.tokens)
        seconds = passes * self.pass_seconds(plan, plan.tokens) + (rest and self.pass_seconds(plan, rest))
        # Every drawn token would bring the streamed weights over again.
        return seconds * (1 + plan.streamed * bool(self.work.generated_rows))

    def pass_seconds(self, plan: MemoryPlan, tokens: int) -> float:
        work, room = self.work, self.room
        mlps, attentions = memory.recompute_split(plan.recomputed, work.layers)
        per_weight = 2 * (tokens + _READING_TOKENS)
        # Fused attention reaches two thirds of the rate of a product.
        attending = 3 * work.queries * work.longest * tokens
        products = self.weights * (per_weight + 2 * _UNPACKING_TOKENS * work.four_bit)
        head = (
            2
            * work.vocabulary
            * work.hidden
            * tokens
            * (1 + _READING_TOKENS / min(tokens, plan.loss_rows or tokens))
        )
        again = (
            per_weight * (mlps * self.gate_up_weights + attentions * self.qkv_weights)
            + attentions * attending
        )
        forward = (work.layers * (products + attending) + head) / (room.flops * _SUSTAINED)
        backward = (work.layers * (products + 2.5 * attending) + head + again) / (room.flops * _SUSTAINED)
        if room.link:
            parked = max(plan.kept_token_bytes * tokens - plan.parts["activations"], 0)
            weights, activations = (
                count / (room.link * _LINK_EFFICIENCY) for count in (plan.streamed * self.layer_bytes, parked)
            )
            both_ways = max(weights, activations) + 0.4 * min(weights, activations)
            forward = max(forward, both_ways) + _COPIES_SLOW_COMPUTE * both_ways
            backward = max(backward, weights + activations) + _COPIES_SLOW_COMPUTE * (weights + activations)
        # Recomputing, unpacking and copying each have more kernels to queue.
        more = (0.25 * plan.recomputed + 0.7 * plan.streamed) / work.layers + 0.8 * work.four_bit
        queueing = (1 + more + 0.7 * (plan.kept_bytes is not None)) * work.layers * room.launch_seconds
        return max(forward + backward + _GAPS * queueing, 0 if plan.recorded else queueing)
