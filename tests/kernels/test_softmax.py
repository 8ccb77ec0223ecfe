import pytest
import torch

from tests.kernels.exact import TOLERANCE, assert_close


@pytest.mark.parametrize(
    ("queries", "keys", "first_keys"),
    [
        (slice(0, 3), slice(0, 8), [0, 0, 2]),
        (slice(2106, 2109), slice(8, 2112), [11, 1500, 2108]),  # whole blocks of columns are hidden
        (slice(8300, 8303), slice(0, 8304), [0, 8200, 8302]),  # the tile of long rows
        (slice(16390, 16393), slice(0, 16400), [0, 8200, 16392]),  # too long to be held whole
    ],
)
def test_causal_softmax(kernels, dtype, queries, keys, first_keys):
    from trainready_kernels.softmax import CausalMask, causal_softmax, causal_softmax_backward

    mask = CausalMask(torch.tensor([0] * queries.start + first_keys), queries, keys)
    scores, grad = torch.randn(2, 2, 3 * 2, keys.stop - keys.start)
    scores = 100 + 3 * scores  # their plain exponentials would overflow
    key, query = torch.arange(keys.start, keys.stop), torch.arange(queries.start, queries.stop)[:, None]
    hidden = ((key > query) | (key < mask.first_keys[query])).repeat_interleave(2, 0)
    exact_scores = scores.double().requires_grad_()
    expected = exact_scores.masked_fill(hidden, -torch.inf).softmax(2)
    (expected_grad,) = torch.autograd.grad(expected, exact_scores, grad.double())

    scores, grad = (x.masked_fill(hidden, torch.nan) for x in (scores, grad))
    probabilities, grad_scores = causal_softmax_backward(scores, mask, grad, dtype)
    log_sums = torch.zeros(queries.stop, 4)
    assert_close(causal_softmax(scores, mask, dtype, log_sums), expected, TOLERANCE[dtype])
    by_query = exact_scores.masked_fill(hidden, -torch.inf).logsumexp(2).view(2, 3, 2).transpose(0, 1)
    assert_close(log_sums[queries], by_query.flatten(1), TOLERANCE[torch.float32])
    assert not log_sums[: queries.start].any()
    assert_close(probabilities, expected, TOLERANCE[dtype])
    assert_close(grad_scores, expected_grad, TOLERANCE[dtype])
    assert not probabilities[:, hidden].any() and not grad_scores[:, hidden].any()
