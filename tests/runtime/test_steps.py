"""A step: how it is divided, and how its gradients are scaled."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.tiny import FP32
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.examples import Row
from trainready_runtime.ops.batches import continued, packed_groups, padded_groups, share, size
from trainready_runtime.train.distributed import World
from trainready_runtime.train.trainer import Diverged, Trainer


@given(st.lists(st.integers(2, 60), min_size=1, max_size=30), st.integers(1, 150), st.integers(1, 4))
def test_every_row_is_computed_once_and_within_the_limit(lengths, tokens, processes):
    rows = [Row((continued([0], [0] * (length - 1)),), {}) for length in lengths]
    for divide, cost in (packed_groups, sum), (padded_groups, lambda sizes: len(sizes) * max(sizes)):
        groups = [
            group for rank in range(processes) for group in divide(share(rows, rank, processes), tokens)
        ]
        assert sorted(id(row) for group in groups for row in group) == sorted(map(id, rows))
        assert all(len(group) == 1 or cost(list(map(size, group))) <= tokens for group in groups)


class OneWeight:
    def __init__(self, loss_of, dtype):
        self.weight, self.loss_of = torch.nn.Parameter(torch.ones((), device=FP32.device)), loss_of
        self.trainer = Trainer(
            backend=self,
            parameters=[self.weight],
            compute=replace(FP32, dtype=dtype),
            world=World(FP32.device),
            settings=Settings(),
        )

    def step(self):
        return self.trainer.step(1, [Row((continued([1], [2]),), {})], 0.1)

    def groups(self, rows):
        return [rows]

    def losses(self, batch):
        return self.loss_of(self.weight)

    def updated(self):
        pass


def test_fp16_keeps_gradients_that_would_underflow():
    assert OneWeight(lambda w: w.half().float() * 1e-8, torch.float16).step()["grad_norm"] == pytest.approx(
        1e-8, rel=0.01
    )


def test_fp16_lowers_its_scale_and_skips_no_step():
    model = OneWeight(lambda w: w.half().float() * 200, torch.float16)
    assert model.step()["grad_norm"] == 200
    assert (model.trainer.scale, model.weight.item()) == (256, pytest.approx(0.9))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_nan_gradients_stop_the_loop_before_they_reach_the_weights(dtype):
    model = OneWeight(lambda w: (w - w).sqrt(), dtype)
    with pytest.raises(Diverged, match="norm is nan"):
        model.step()
    assert model.weight.item() == 1
