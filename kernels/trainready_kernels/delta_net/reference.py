"""Gated DeltaNet's operations in plain PyTorch. They compute in fp32, a bounded number of rows at a time."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from trainready_kernels.delta_net import L2_EPS, DeltaHeads, Packing

CHUNK = 64  # tokens whose updates of the state become a few matmuls
SEGMENT = 4 * CHUNK  # tokens whose temporaries exist at once
# A smaller decay counts as zero. It is far below fp32's precision, and CPUs are slow on subnormal numbers.
_LEAST_LOG_DECAY = -30.0


def conv(x: Tensor, weight: Tensor, heads: DeltaHeads, positions: Tensor, out: Tensor) -> None:
    """Writes the SiLU of a causal depthwise convolution of x[N, D], within each example.

    `positions` counts each example's tokens from zero.
    A row holds q, k and v, and each head of q and k is then scaled to unit length.
    The last row of weight[taps, D] multiplies the token itself, and earlier rows earlier tokens.
    """
    for rows in _segments(0, len(x)):
        out[rows] = _activated(_convolved(x, weight, positions, rows), heads)


def conv_backward(x: Tensor, weight: Tensor, heads: DeltaHeads, positions: Tensor, grad: Tensor) -> None:
    """Replaces x with its gradient, and `grad` with the gradient of the SiLU's input."""
    for rows in _segments(0, len(x)):
        before = _convolved(x, weight, positions, rows).requires_grad_()
        with torch.enable_grad():
            after = _activated(before, heads)
        (grad[rows],) = torch.autograd.grad(after, before, grad[rows].float())
    for rows in _segments(0, len(x)):
        total = grad[rows].float() * weight[-1]
        for lag in range(1, len(weight)):
            later = slice(rows.start + lag, rows.stop + lag)
            terms = grad[later] * (positions[later, None] >= lag)
            total[: len(terms)].addcmul_(terms, weight[-1 - lag])
        x[rows] = total


def _convolved(x: Tensor, weight: Tensor, positions: Tensor, rows: slice) -> Tensor:
    total = x[rows].float() * weight[-1]
    for lag in range(1, min(len(weight), rows.stop)):
        first = max(rows.start, lag)
        terms = x[first - lag : rows.stop - lag] * (positions[first : rows.stop, None] >= lag)
        total[first - rows.start :].addcmul_(terms, weight[-1 - lag])
    return total


def _activated(x: Tensor, heads: DeltaHeads) -> Tensor:
    q_and_k, v = silu(x).tensor_split([2 * heads.widths[0]], 1)
    q_and_k = torch.unflatten(q_and_k, 1, (-1, heads.key_dim))
    unit_length = q_and_k * torch.rsqrt(q_and_k.square().sum(2, keepdim=True) + L2_EPS)
    return torch.cat([unit_length.flatten(1), v], 1)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    """Writes the RMSNorm of each head of x[N, heads * D], times weight[D] and the SiLU of the gate."""
    for rows in _segments(0, len(x)):
        out[rows] = _gated_norm(x[rows], gate[rows], weight, eps)


def gated_norm_backward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, grad: Tensor) -> None:
    """Replaces x and `gate` with their gradients, and `grad` with the forward's result."""
    for rows in _segments(0, len(x)):
        leaves = _leaves(x[rows], gate[rows])
        with torch.enable_grad():
            out = _gated_norm(leaves[0], leaves[1], weight, eps)
        x[rows], gate[rows] = torch.autograd.grad(out, leaves, grad[rows].float())
        grad[rows] = out.detach()


def _gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    heads = torch.unflatten(x.float(), 1, (-1, len(weight)))
    normalised = heads * torch.rsqrt(heads.square().mean(2, keepdim=True) + eps)
    return (normalised * weight).flatten(1) * silu(gate.float())


def delta_rule(
    qkv: Tensor,
    gates: Tensor,
    heads: DeltaHeads,
    packing: Packing,
    out: Tensor,
    states: Tensor | None,
    for_backward: bool,
) -> list[Tensor]:
    """Writes the gated delta rule's output. Returns what the backward pass needs, if `for_backward`.

    A row of `qkv` holds q, k and v, and one of `gates` holds b for each value head, then a. Each value head
    has a state S[key_dim, value_dim]. Given q and k of unit length, each token does:

        S *= exp(-decay_rate * softplus(a + decay_bias))
        S += sigmoid(b) * k (v - Sᵀ k)ᵀ
        out = Sᵀ q / sqrt(key_dim)

    An example starts from zero, or from its entry of the fp32 `states`, which its last state then replaces.
    That tensor is [examples, value_heads, key_dim, value_dim].
    """
    if states is not None and set(packing.lengths) == {1} and not for_backward:
        out.copy_(_one_token_each(qkv, gates, heads, states))
        return []
    saved = []
    zeros = qkv.new_zeros(heads.value_heads, heads.key_dim, heads.value_dim, dtype=torch.float32)
    for example, segments in enumerate(_segments_by_example(packing)):
        state = zeros if states is None else states[example].clone()
        for rows in segments:
            if for_backward:
                saved.append(state)
            out[rows], state = _run_segment(qkv[rows], gates[rows], state, heads)
        if states is not None:
            states[example] = state
    return saved


def delta_rule_backward(
    qkv: Tensor, gates: Tensor, heads: DeltaHeads, packing: Packing, saved: list[Tensor], grad: Tensor
) -> None:
    """Replaces `qkv` and `gates` with their gradients. Each segment runs again, from its saved state."""
    first_states = reversed(saved)
    for segments in reversed(_segments_by_example(packing)):
        grad_state = torch.zeros_like(saved[0])
        for rows in reversed(segments):
            leaves = _leaves(qkv[rows], gates[rows], next(first_states))
            with torch.enable_grad():
                outputs = _run_segment(leaves[0], leaves[1], leaves[2], heads)
            grads = torch.autograd.grad(outputs, leaves, (grad[rows].float(), grad_state))
            qkv[rows], gates[rows], grad_state = grads


def _one_token_each(qkv: Tensor, gates: Tensor, heads: DeltaHeads, states: Tensor) -> Tensor:
    """Runs one step of generation, for all examples at once."""
    q, k, v, beta, log_decay = (x[:, :, None] for x in _by_value_head(qkv, gates, heads))
    states.mul_(log_decay.exp())
    states.addcmul_(k.mT, beta * (v - k @ states))
    return (q @ states).flatten(1)


def _run_segment(qkv: Tensor, gates: Tensor, state: Tensor, heads: DeltaHeads) -> tuple[Tensor, Tensor]:
    """Returns the output of some tokens of one example, and the state after them."""
    size = min(CHUNK, len(qkv))
    q, k, v, beta, log_decay = (_in_chunks(x, size) for x in _by_value_head(qkv, gates, heads))
    log_decay = log_decay.cumsum(2)  # since the chunk began
    since_start, until_end = _decay(log_decay), _decay(log_decay[:, :, -1:] - log_decay)
    between = _decay((log_decay - log_decay.mT).tril()).tril()

    # A token's update depends on the earlier updates of its chunk, which makes a triangular system.
    identity = torch.eye(size, device=qkv.device).expand_as(between)
    inverse = torch.linalg.solve_triangular(beta * k @ k.mT, identity, upper=False, unitriangular=True)
    solver = inverse * between * beta.mT

    reads, updates = [], []
    by_chunk = zip(q * since_start, k * since_start, k * until_end, v, solver, since_start, strict=True)
    for query, reading_key, writing_key, value, chunk_solver, decay in by_chunk:
        reads.append(query @ state)
        updates.append(chunk_solver @ (value - reading_key @ state))
        state = torch.baddbmm(state * decay[:, -1:], writing_key.mT, updates[-1])
    out = torch.stack(reads) + (q @ k.mT * between) @ torch.stack(updates)
    return out.transpose(1, 2).flatten(2).flatten(0, 1)[: len(qkv)], state


def _by_value_head(qkv: Tensor, gates: Tensor, heads: DeltaHeads) -> list[Tensor]:
    """Returns q, k, v, the update's strength and the decay's logarithm, as [N, value_heads, dim or 1]."""

    def repeated(x: Tensor) -> Tensor:
        x = torch.unflatten(x, 1, (heads.key_heads, 1, heads.key_dim))
        return x.expand(-1, -1, heads.value_heads // heads.key_heads, -1).flatten(1, 2)

    q, k, v = torch.split(qkv.float(), heads.widths, 1)
    b, a = gates.float().chunk(2, 1)
    log_decay = -heads.decay_rate * softplus(a + heads.decay_bias)
    return [
        repeated(q) * heads.key_dim**-0.5,
        repeated(k),
        torch.unflatten(v, 1, (heads.value_heads, heads.value_dim)),
        b.sigmoid()[..., None],
        log_decay[..., None],
    ]


def _in_chunks(x: Tensor, size: int) -> Tensor:
    """Turns [N, heads, D] into [chunks, heads, size, D]. The padding leaves the state as it is."""
    padded = pad(x, (0, 0, 0, 0, 0, -len(x) % size))
    return torch.unflatten(padded, 0, (-1, size)).transpose(1, 2).contiguous()


def _decay(logarithm: Tensor) -> Tensor:
    return logarithm.clamp(min=_LEAST_LOG_DECAY).exp() * (logarithm > _LEAST_LOG_DECAY)


def _segments(start: int, end: int) -> list[slice]:
    return [slice(first, min(first + SEGMENT, end)) for first in range(start, end, SEGMENT)]


def _segments_by_example(packing: Packing) -> list[list[slice]]:
    return [_segments(start, end) for start, end in pairwise(accumulate(packing.lengths, initial=0))]


def _leaves(*tensors: Tensor) -> list[Tensor]:
    return [x.detach().to(torch.float32, copy=True).requires_grad_() for x in tensors]
