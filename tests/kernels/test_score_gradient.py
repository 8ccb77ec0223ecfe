import pytest
import torch

from tests.kernels.exact import TOLERANCE, assert_close
from tests.kernels.mode import INTERPRETED

# The interpreter cannot multiply matrices in bf16.
DTYPES = [torch.float16] if INTERPRETED else [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("kind", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("kv_heads", "group", "queries", "keys", "window"),
    [
        (1, 4, slice(0, 3), slice(0, 8), 3),
        (2, 3, slice(150, 203), slice(8, 208), 143),
        (1, 1, slice(130, 270), slice(0, 272), 2),  # whole tiles are hidden, on either side
    ],
)
def test_score_gradient(attention_tiles, kind, kv_heads, group, queries, keys, window):
    from trainready_kernels.score_gradient import RowSums, output_dots, score_gradient
    from trainready_kernels.softmax import CausalMask

    def by_token(x):
        """Turns [kv_heads, rows, ...] into [tokens, heads, ...], with NaN for the earlier tokens."""
        own = x.detach().unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)
        return torch.cat([own.new_full((queries.start, *own.shape[1:]), torch.nan), own])

    mask = CausalMask((torch.arange(queries.stop) - window + 1).clamp(min=0), queries, keys)
    key, query = torch.arange(keys.start, keys.stop), torch.arange(queries.start, queries.stop)[:, None]
    hidden = ((key > query) | (key < mask.first_keys[query])).repeat_interleave(group, 0)
    q, grad = (torch.randn(2, kv_heads, len(hidden), 64) / 4).to(kind)
    k, v = torch.randn(2, len(key), kv_heads, 64).to(kind)
    scores = (q.double() @ k.double().permute(1, 2, 0)).requires_grad_()
    masked = scores.masked_fill(hidden, -torch.inf)
    out = masked.softmax(2) @ v.double().transpose(0, 1)
    (expected_grad,) = torch.autograd.grad(out, scores, grad.double())

    sums = RowSums(by_token(masked.logsumexp(2)).float(), output_dots(by_token(out).to(kind), by_token(grad)))
    probabilities, grad_scores = score_gradient(q, grad, k, v, sums, mask)
    assert_close(probabilities, masked.softmax(2), TOLERANCE[kind])
    assert_close(grad_scores, expected_grad, TOLERANCE[kind])
    assert not probabilities[:, hidden].any() and not grad_scores[:, hidden].any()
