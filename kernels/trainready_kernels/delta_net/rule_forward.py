"""The gated delta rule's forward kernels.

Take a chunk of one head, with rows Q, K and V, and the state S at its start. Let G be the running sum of the
decays' logarithms, and D[i, j] = exp(G[i] - G[j]) for j <= i. Then the rule's token-by-token steps come to:

    overlap = K Kᵀ * D, below the diagonal         U = solver (V - exp(G) * K S)
    scores  = Q Kᵀ * D                             out = exp(G) * Q S + scores U
    solver  = (I + beta * overlap)⁻¹ diag(beta)    next S = exp(G[-1]) * S + Kᵀ (exp(G[-1] - G) * U)

U holds the tokens' updates, and Q stands for q / sqrt(key_dim). The left column needs no state, so
`_prepare_chunks` computes it for all chunks at once. `_scan` then walks through each example.

Each example starts a new chunk, whose number is `first_row // ROWS + example`. That leaves some numbers
unused, but needs no table, which the host would have to copy for each batch. A slot is one chunk of one head.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

# The matrices [token, token] that `pairs` holds for each slot.
SOLVER, SCORES, OVERLAP, PAIR_KINDS = map(tl.constexpr, range(4))
# One binary serves every model and batch.
UNSPECIALISED = [
    "examples",
    "key_heads",
    "value_heads",
    "gates_ptr",
    "gates_stride",
    "has_states",
    "for_backward",
]


@triton.jit(do_not_specialize=UNSPECIALISED)
def _prepare_chunks(
    qkv_ptr: tl.tensor, gates_ptr: tl.tensor, rate_ptr: tl.tensor, bias_ptr: tl.tensor,
    pairs_ptr: tl.tensor, log_decay_ptr: tl.tensor, boundaries_ptr: tl.tensor, examples: tl.tensor,
    gates_stride: tl.tensor, qkv_stride: tl.tensor, key_heads: tl.tensor, value_heads: tl.tensor,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the three matrices and G for one slot."""
    slot, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % value_heads
    start, count = chunk_span(boundaries_ptr, examples, tl.program_id(0) // value_heads, ROWS)
    if count <= 0:
        return
    live = tl.arange(0, ROWS) < count
    tokens = tl.arange(0, ROWS)

    q_ptr = qkv_ptr + start * qkv_stride + head // (value_heads // key_heads) * KEY_DIM
    scores, overlap = tl.zeros((ROWS, ROWS), tl.float32), tl.zeros((ROWS, ROWS), tl.float32)
    for first in range(0, KEY_DIM, COLUMNS):
        q = load_rows(q_ptr + first, qkv_stride, live, COLUMNS)
        k = load_rows(q_ptr + key_heads * KEY_DIM + first, qkv_stride, live, COLUMNS)
        scores, overlap = tl.dot(q, tl.trans(k), scores), tl.dot(k, tl.trans(k), overlap)

    b_ptr = gates_ptr + (start + tokens) * gates_stride + head
    beta = tl.sigmoid(tl.load(b_ptr, live, 0.0).to(tl.float32))
    a = tl.load(b_ptr + value_heads, live, 0.0).to(tl.float32) + tl.load(bias_ptr + head)
    softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    steps = tl.where(live, -tl.load(rate_ptr + head) * softplus, 0.0)
    log_decay = tl.cumsum(steps, 0)
    tl.store(log_decay_ptr + slot * ROWS + tokens, log_decay)

    decay = decay_between(log_decay)
    overlap = tl.where(tokens[None, :] < tokens[:, None], overlap * decay, 0.0)
    tl.store(pair_tile(pairs_ptr, slot, SCORES, ROWS), scores * decay * KEY_DIM**-0.5)
    tl.store(pair_tile(pairs_ptr, slot, OVERLAP, ROWS), overlap)
    # The entries lie within [-1, 1], where fp16 is eight times as precise as bf16.
    precise: tl.constexpr = tl.float32 if qkv_ptr.dtype.element_ty == tl.float32 else tl.float16
    inverse = _invert_unit_triangle((overlap * beta[:, None]).to(precise), ROWS)
    tl.store(pair_tile(pairs_ptr, slot, SOLVER, ROWS), inverse * beta[None, :])


@triton.jit
def _invert_unit_triangle(lower: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Returns (I + lower)⁻¹. Each round joins the inverses of adjacent diagonal blocks, in two matmuls.

    The inverse of [[A, 0], [C, B]] is [[A⁻¹, 0], [-B⁻¹ C A⁻¹, B⁻¹]]. Unlike a power series this forms no
    large terms that must cancel, so it stays accurate when keys repeat.
    """
    # The highest bit in which i and j differ tells the round that joins them.
    differing = tl.arange(0, ROWS)[:, None] ^ tl.arange(0, ROWS)[None, :]
    inverse = tl.where(differing == 0, 1.0, tl.where(differing == 1, -lower.to(tl.float32), 0.0))
    inverse = inverse.to(lower.dtype)
    size = 2
    while size < ROWS:
        joined = tl.dot(tl.dot(inverse, lower).to(lower.dtype), inverse)
        inverse = tl.where((differing & -size) == size, (-joined).to(lower.dtype), inverse)
        size *= 2
    return inverse.to(tl.float32)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _scan(
    qkv_ptr: tl.tensor, pairs_ptr: tl.tensor, log_decay_ptr: tl.tensor, out_ptr: tl.tensor,
    states_ptr: tl.tensor, chunk_states_ptr: tl.tensor, updates_ptr: tl.tensor,
    boundaries_ptr: tl.tensor, out_stride: tl.tensor,
    has_states: tl.tensor, for_backward: tl.tensor,
    qkv_stride: tl.tensor, key_heads: tl.tensor, value_heads: tl.tensor, STAGES: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Carries some columns of one head's state through one example."""
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    example, head, first_value = locate(value_heads, VALUE_DIM, COLUMNS)
    first_row, end_row = tl.load(boundaries_ptr + example), tl.load(boundaries_ptr + example + 1)
    first_chunk, chunks = first_row // ROWS + example, tl.cdiv(end_row - first_row, ROWS)
    q_ptr = qkv_ptr + head // (value_heads // key_heads) * KEY_DIM
    k_ptr, column = q_ptr + key_heads * KEY_DIM, head * VALUE_DIM + first_value
    v_ptr = qkv_ptr + 2 * key_heads * KEY_DIM + column

    states_ptr += (example.to(tl.int64) * value_heads + head) * (KEY_DIM * VALUE_DIM) + first_value
    state = tl.load(block(states_ptr, VALUE_DIM, KEY_DIM, COLUMNS), has_states != 0, 0.0)
    for index in tl.range(chunks, num_stages=STAGES):
        slot = (first_chunk + index).to(tl.int64) * value_heads + head
        start = (first_row + index * ROWS).to(tl.int64)
        live = tl.arange(0, ROWS) < end_row - first_row - index * ROWS
        since_start, until_end, whole_decay = load_decays(log_decay_ptr, slot, ROWS)
        rounded = state.to(dtype)
        if for_backward:
            saved_state = chunk_states_ptr + slot * (KEY_DIM * VALUE_DIM) + first_value
            tl.store(block(saved_state, VALUE_DIM, KEY_DIM, COLUMNS), rounded)

        q = load_rows(q_ptr + start * qkv_stride, qkv_stride, live, KEY_DIM)
        out = tl.dot(q, rounded) * (since_start * KEY_DIM**-0.5)
        k = load_rows(k_ptr + start * qkv_stride, qkv_stride, live, KEY_DIM)
        v = load_rows(v_ptr + start * qkv_stride, qkv_stride, live, COLUMNS)
        errors = v.to(tl.float32) - tl.dot(k, rounded) * since_start
        updates = tl.dot(tl.load(pair_tile(pairs_ptr, slot, SOLVER, ROWS)), errors.to(dtype))
        out = tl.dot(tl.load(pair_tile(pairs_ptr, slot, SCORES, ROWS)), updates.to(dtype), out)
        store_rows(out_ptr + start * out_stride + column, out_stride, live, out)
        if for_backward:
            width = value_heads * VALUE_DIM
            store_rows(updates_ptr + start * width + column, width, live, updates)

        if STAGES == 1:  # k is in registers, which do not hold it both ways round
            k = load_rows(k_ptr + start * qkv_stride, qkv_stride, live, KEY_DIM)
        state = tl.dot(tl.trans(k), (updates * until_end).to(dtype), state * whole_decay)
    tl.store(block(states_ptr, VALUE_DIM, KEY_DIM, COLUMNS), state, has_states != 0)


@triton.jit
def locate(
    heads: tl.tensor, DIM: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's example or chunk, its head, and its first column within that head."""
    head = tl.program_id(0) // (DIM // COLUMNS)
    return head // heads, head % heads, tl.program_id(0) % (DIM // COLUMNS) * COLUMNS


@triton.jit
def chunk_span(
    boundaries_ptr: tl.tensor, examples: tl.tensor, chunk: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the chunk's first row, and how many tokens its example has from there on."""
    low, high = tl.zeros_like(examples), examples
    while high - low > 1:  # a binary search for the last example that starts no later than this chunk
        middle = (low + high) // 2
        is_later = tl.load(boundaries_ptr + middle) // ROWS + middle > chunk
        low, high = tl.where(is_later, low, middle), tl.where(is_later, middle, high)
    first_row = tl.load(boundaries_ptr + low)
    start = first_row + (chunk - first_row // ROWS - low) * ROWS
    return start.to(tl.int64), tl.load(boundaries_ptr + low + 1) - start


@triton.jit
def block(first: tl.tensor, stride: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Returns the addresses of a block of a matrix, given that of its first element."""
    return first + (tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def load_rows(first: tl.tensor, stride: tl.tensor, live: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.load(block(first, stride, live.shape[0], COLUMNS), live[:, None], 0.0)


@triton.jit
def store_rows(first: tl.tensor, stride: tl.tensor, live: tl.tensor, rows: tl.tensor) -> None:
    tl.store(block(first, stride, rows.shape[0], rows.shape[1]), rows, live[:, None])


@triton.jit
def pair_tile(pairs_ptr: tl.tensor, slot: tl.tensor, KIND: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    return block(pairs_ptr + (slot * PAIR_KINDS + KIND) * (ROWS * ROWS), ROWS, ROWS, ROWS)


@triton.jit
def load_decays(
    log_decay_ptr: tl.tensor, slot: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the decays from the chunk's start to each token, from there to its end, and over it all."""
    log_decay = tl.load(log_decay_ptr + slot * ROWS + tl.arange(0, ROWS))[:, None]
    at_end = tl.load(log_decay_ptr + slot * ROWS + ROWS - 1)
    return tl.exp(log_decay), tl.exp(at_end - log_decay), tl.exp(at_end)


@triton.jit
def decay_between(log_decay: tl.tensor) -> tl.tensor:
    """Returns D, which is zero above the diagonal."""
    tokens = tl.arange(0, log_decay.shape[0])
    causal = tokens[None, :] <= tokens[:, None]
    return tl.exp(tl.where(causal, log_decay[:, None] - log_decay[None, :], -float("inf")))
