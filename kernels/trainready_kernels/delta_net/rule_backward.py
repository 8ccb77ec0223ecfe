"""The gated delta rule's backward kernels, in the terms of `rule_forward`. They run in this order.

Each gradient replaces its input, once no later kernel reads that input.

The gates' gradients are gathered in sums[slot, share, 2, token]. Share 0 comes through D, and each of the
others through some rows of S. In every share, row 0 is the gradient of G where the token reads. Row 1 is the
product of U with v's gradient in share 0, and in the others the gradient of the decay that follows a write.

Within a pipelined loop, no loaded tile may feed both a matmul and elementwise arithmetic. On Hopper, Triton
3.6 gives such a tile one buffer too few, and can refill it while the matmul still reads it.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from trainready_kernels.delta_net.rule_forward import (
    OVERLAP,
    SCORES,
    SOLVER,
    UNSPECIALISED,
    block,
    chunk_span,
    decay_between,
    load_decays,
    load_rows,
    locate,
    pair_tile,
    store_rows,
)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _scan_backward(
    qkv_ptr: tl.tensor, pairs_ptr: tl.tensor, log_decay_ptr: tl.tensor, grad_ptr: tl.tensor,
    grad_states_ptr: tl.tensor, boundaries_ptr: tl.tensor, grad_stride: tl.tensor,
    qkv_stride: tl.tensor, key_heads: tl.tensor, value_heads: tl.tensor, STAGES: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Walks back through one example. Writes the gradients of v and of the state after each chunk."""
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    example, head, first_value = locate(value_heads, VALUE_DIM, COLUMNS)
    first_row, end_row = tl.load(boundaries_ptr + example), tl.load(boundaries_ptr + example + 1)
    first_chunk, chunks = first_row // ROWS + example, tl.cdiv(end_row - first_row, ROWS)
    q_ptr = qkv_ptr + head // (value_heads // key_heads) * KEY_DIM
    k_ptr, column = q_ptr + key_heads * KEY_DIM, head * VALUE_DIM + first_value
    v_ptr = qkv_ptr + 2 * key_heads * KEY_DIM + column

    grad_state = tl.zeros((KEY_DIM, COLUMNS), tl.float32)
    for done in tl.range(chunks, num_stages=STAGES):
        index = chunks - 1 - done
        slot = (first_chunk + index).to(tl.int64) * value_heads + head
        start = (first_row + index * ROWS).to(tl.int64)
        live = tl.arange(0, ROWS) < end_row - first_row - index * ROWS
        since_start, until_end, whole_decay = load_decays(log_decay_ptr, slot, ROWS)
        rounded = grad_state.to(dtype)
        saved_state = grad_states_ptr + slot * (KEY_DIM * VALUE_DIM) + first_value
        tl.store(block(saved_state, VALUE_DIM, KEY_DIM, COLUMNS), rounded)

        k = load_rows(k_ptr + start * qkv_stride, qkv_stride, live, KEY_DIM)
        grad = load_rows(grad_ptr + start * grad_stride + column, grad_stride, live, COLUMNS)
        scores = tl.load(pair_tile(pairs_ptr, slot, SCORES, ROWS))
        grad_updates = tl.dot(tl.trans(scores), grad, tl.dot(k, rounded) * until_end)
        solver = tl.load(pair_tile(pairs_ptr, slot, SOLVER, ROWS))
        grad_v = tl.dot(tl.trans(solver), grad_updates.to(dtype))
        store_rows(v_ptr + start * qkv_stride, qkv_stride, live, grad_v)

        if STAGES == 1:  # k is in registers, which do not hold it both ways round
            k = load_rows(k_ptr + start * qkv_stride, qkv_stride, live, KEY_DIM)
        grad_state = tl.dot(tl.trans(k), (-grad_v * since_start).to(dtype), grad_state * whole_decay)
        q = load_rows(q_ptr + start * qkv_stride, qkv_stride, live, KEY_DIM)
        grad = load_rows(grad_ptr + start * grad_stride + column, grad_stride, live, COLUMNS)  # a second tile
        grad_reads = grad.to(tl.float32) * (since_start * KEY_DIM**-0.5)
        grad_state = tl.dot(tl.trans(q), grad_reads.to(dtype), grad_state)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _pair_gradients(
    qkv_ptr: tl.tensor, pairs_ptr: tl.tensor, log_decay_ptr: tl.tensor, updates_ptr: tl.tensor,
    grad_ptr: tl.tensor, sums_ptr: tl.tensor, boundaries_ptr: tl.tensor, examples: tl.tensor,
    grad_stride: tl.tensor, qkv_stride: tl.tensor, key_heads: tl.tensor, value_heads: tl.tensor,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, SHARES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Replaces a slot's scores and overlap with the gradients of q kᵀ and k kᵀ. Writes share 0."""
    slot, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % value_heads
    start, count = chunk_span(boundaries_ptr, examples, tl.program_id(0) // value_heads, ROWS)
    if count <= 0:
        return
    live = tl.arange(0, ROWS) < count
    tokens, width = tl.arange(0, ROWS), value_heads * VALUE_DIM
    below = tokens[None, :] < tokens[:, None]

    grad_v_ptr = qkv_ptr + start * qkv_stride + 2 * key_heads * KEY_DIM
    grad_scores, grad_overlap = tl.zeros((ROWS, ROWS), tl.float32), tl.zeros((ROWS, ROWS), tl.float32)
    for first in range(0, VALUE_DIM, COLUMNS):
        column = head * VALUE_DIM + first
        updates = tl.trans(load_rows(updates_ptr + start * width + column, width, live, COLUMNS))
        grad = load_rows(grad_ptr + start * grad_stride + column, grad_stride, live, COLUMNS)
        grad_scores = tl.dot(grad, updates, grad_scores)
        grad_overlap = tl.dot(
            load_rows(grad_v_ptr + column, qkv_stride, live, COLUMNS), updates, grad_overlap
        )

    sums_ptr += slot * SHARES * 2 * ROWS + tokens
    tl.store(sums_ptr + ROWS, tl.sum(tl.where(tokens[None, :] == tokens[:, None], grad_overlap, 0.0), 1))
    grad_overlap = tl.where(below, -grad_overlap, 0.0)

    scores_ptr, overlap_ptr = (
        pair_tile(pairs_ptr, slot, SCORES, ROWS),
        pair_tile(pairs_ptr, slot, OVERLAP, ROWS),
    )
    # The diagonal does not decay. It would cancel below, and take the small terms' digits with it.
    by_pair = tl.where(below, grad_scores * tl.load(scores_ptr).to(tl.float32), 0.0)
    by_pair += grad_overlap * tl.load(overlap_ptr).to(tl.float32)
    tl.store(sums_ptr, tl.sum(by_pair, 1) - tl.sum(by_pair, 0))

    decay = decay_between(tl.load(log_decay_ptr + slot * ROWS + tokens))
    grad_overlap = (grad_overlap * decay).to(pairs_ptr.dtype.element_ty)
    tl.debug_barrier()  # a thread may overwrite what another has read
    tl.store(scores_ptr, grad_scores * decay * KEY_DIM**-0.5)
    tl.store(overlap_ptr, grad_overlap + tl.trans(grad_overlap))


@triton.jit(do_not_specialize=UNSPECIALISED)
def _query_key_gradients(
    qkv_ptr: tl.tensor, pairs_ptr: tl.tensor, log_decay_ptr: tl.tensor, chunk_states_ptr: tl.tensor,
    updates_ptr: tl.tensor, grad_ptr: tl.tensor, grad_states_ptr: tl.tensor, sums_ptr: tl.tensor,
    boundaries_ptr: tl.tensor, examples: tl.tensor,
    grad_stride: tl.tensor, qkv_stride: tl.tensor, key_heads: tl.tensor, value_heads: tl.tensor,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, SHARES: tl.constexpr, VALUES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradients of q and k in some columns of one chunk of a key head, and their share."""
    chunk, key_head, first_key = locate(key_heads, KEY_DIM, COLUMNS)
    start, count = chunk_span(boundaries_ptr, examples, chunk, ROWS)
    if count <= 0:
        return
    live = tl.arange(0, ROWS) < count
    tokens, width, group = tl.arange(0, ROWS), value_heads * VALUE_DIM, value_heads // key_heads
    q_ptr = qkv_ptr + start * qkv_stride + key_head * KEY_DIM + first_key
    k_ptr = q_ptr + key_heads * KEY_DIM
    grad_v_ptr = qkv_ptr + start * qkv_stride + 2 * key_heads * KEY_DIM

    grad_q, grad_k = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for head in range(key_head * group, (key_head + 1) * group):
        slot = chunk.to(tl.int64) * value_heads + head
        q_reads, k_reads, k_writes = tl.zeros_like(grad_q), tl.zeros_like(grad_k), tl.zeros_like(grad_k)
        for first in range(0, VALUE_DIM, VALUES):
            column, in_state = head * VALUE_DIM + first, (slot * KEY_DIM + first_key) * VALUE_DIM + first
            state = tl.load(block(chunk_states_ptr + in_state, VALUE_DIM, COLUMNS, VALUES))
            grad_state = tl.load(block(grad_states_ptr + in_state, VALUE_DIM, COLUMNS, VALUES))
            grad = load_rows(grad_ptr + start * grad_stride + column, grad_stride, live, VALUES)
            grad_v = load_rows(grad_v_ptr + column, qkv_stride, live, VALUES)
            updates = load_rows(updates_ptr + start * width + column, width, live, VALUES)
            q_reads = tl.dot(grad, tl.trans(state), q_reads)
            k_reads = tl.dot(grad_v, tl.trans(state), k_reads)
            k_writes = tl.dot(updates, tl.trans(grad_state), k_writes)
        since_start, until_end, _ = load_decays(log_decay_ptr, slot, ROWS)
        q_reads *= since_start * KEY_DIM**-0.5
        k_reads *= -since_start
        k_writes *= until_end

        q, k = load_rows(q_ptr, qkv_stride, live, COLUMNS), load_rows(k_ptr, qkv_stride, live, COLUMNS)
        share_ptr = sums_ptr + (slot * SHARES + 1 + first_key // COLUMNS) * 2 * ROWS
        tl.store(share_ptr + tokens, tl.sum(q_reads * q.to(tl.float32) + k_reads * k.to(tl.float32), 1))
        tl.store(share_ptr + ROWS + tokens, tl.sum(k_writes * k.to(tl.float32), 1))

        grad_scores = tl.load(pair_tile(pairs_ptr, slot, SCORES, ROWS))
        grad_q = tl.dot(grad_scores, k, grad_q + q_reads)
        grad_k = tl.dot(tl.trans(grad_scores), q, grad_k + k_reads + k_writes)
        grad_k = tl.dot(tl.load(pair_tile(pairs_ptr, slot, OVERLAP, ROWS)), k, grad_k)
    tl.debug_barrier()  # a thread may overwrite what another has read
    store_rows(q_ptr, qkv_stride, live, grad_q)
    store_rows(k_ptr, qkv_stride, live, grad_k)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _gate_gradients(
    gates_ptr: tl.tensor, rate_ptr: tl.tensor, bias_ptr: tl.tensor, log_decay_ptr: tl.tensor,
    chunk_states_ptr: tl.tensor, grad_states_ptr: tl.tensor, sums_ptr: tl.tensor,
    boundaries_ptr: tl.tensor, examples: tl.tensor, gates_stride: tl.tensor, value_heads: tl.tensor,
    STATE_SIZE: tl.constexpr, SHARES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradients of a and b for one slot."""
    slot, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % value_heads
    start, count = chunk_span(boundaries_ptr, examples, tl.program_id(0) // value_heads, ROWS)
    if count <= 0:
        return
    tokens = tl.arange(0, ROWS)
    live = tokens < count

    # A token's decay weakens the state that passes through, the reads from there on, and earlier writes.
    passing = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, STATE_SIZE, COLUMNS):
        elements = slot * STATE_SIZE + first + tl.arange(0, COLUMNS)
        state = tl.load(chunk_states_ptr + elements).to(tl.float32)
        passing += state * tl.load(grad_states_ptr + elements).to(tl.float32)
    sums_ptr += slot * SHARES * 2 * ROWS + tokens
    reads, previous_writes = tl.load(sums_ptr), tl.zeros((ROWS,), tl.float32)
    for share in tl.static_range(1, SHARES):
        reads += tl.load(sums_ptr + share * 2 * ROWS)
        previous_writes += tl.load(sums_ptr + share * 2 * ROWS + ROWS - 1, tokens > 0, 0.0)
    grad_log_decay = tl.sum(passing, 0) * tl.exp(tl.load(log_decay_ptr + slot * ROWS + ROWS - 1))
    grad_log_decay += tl.cumsum(reads, 0, reverse=True) + tl.cumsum(previous_writes, 0)

    b_ptr = gates_ptr + (start + tokens) * gates_stride + head
    b = tl.load(b_ptr, live, 0.0).to(tl.float32)
    a = tl.load(b_ptr + value_heads, live, 0.0).to(tl.float32) + tl.load(bias_ptr + head)
    tl.debug_barrier()  # a thread may overwrite what another has read
    tl.store(b_ptr + value_heads, -tl.load(rate_ptr + head) * tl.sigmoid(a) * grad_log_decay, live)
    # An update and v's gradient each hold a factor beta, and the sigmoid's slope over beta² is exp(-b).
    tl.store(b_ptr, tl.load(sums_ptr + ROWS) * tl.exp(tl.minimum(-b, 80.0)), live)
