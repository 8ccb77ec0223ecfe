import pytest
import torch

from tests.kernels.exact import TOLERANCE, assert_close
from tests.kernels.mode import EMULATED_GPU, INTERPRETED

# The interpreter cannot multiply matrices in bf16.
DTYPES = [torch.float16] if INTERPRETED else [torch.bfloat16] + [torch.float16] * (not EMULATED_GPU)


@pytest.mark.parametrize("kind", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("lengths", "size", "kv_heads", "group"),
    [
        ([5], 2, 3, 2),
        ([66, 1, 70], 66, 1, 1),
        *[([128, 300, 3], size, 1, 2) for size in (129, 130) if not EMULATED_GPU],  # too slow there
    ],
)
def test_window_gradient(attention_tiles, kind, lengths, size, kv_heads, group):
    from trainready_kernels.window_gradient import Window, window_gradient

    positions, counts = (
        torch.cat([torch.arange(each) for each in lengths]),
        [kv_heads * group, kv_heads, kv_heads],
    )
    inputs = torch.randn(len(positions), sum(counts), 256).to(kind).split(counts, 1)
    q, k, v = exact = [x.double().requires_grad_() for x in inputs]
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    hidden = (distance < 0) | (distance > positions[:, None]) | (distance >= size)
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(group, 1)) * 0.06
    scores = scores.masked_fill(hidden, -torch.inf)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(2), v.repeat_interleave(group, 1))
    grad = torch.randn(out.shape).to(kind)

    results = out.detach().to(kind), scores.detach().logsumexp(2).float()
    grads = window_gradient(*inputs, *results, grad, Window(positions, size, 0.06), min(kv_heads, 2))
    for actual, expected in zip(grads, torch.autograd.grad(out, exact, grad.double()), strict=True):
        assert_close(actual, expected, TOLERANCE[kind])
