"""Checks training under CUDA graphs. Only a run on a GPU can catch a graph that reads stale memory."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.runtime.tiny import BATCH, FP32, ROWS, network_of, worst_error
from trainready_runtime.backends.engine import cuda_graphs
from trainready_runtime.train.objectives.base import batch_of


@pytest.fixture
def graphs(monkeypatch):
    """Without CUDA, makes a replay run the captured function again."""

    def capture(work, pool):
        assert not torch.is_grad_enabled()
        return SimpleNamespace(replay=work)

    if FP32.device.type != "cuda":
        monkeypatch.setattr(cuda_graphs, "capture", capture)
        monkeypatch.setattr(cuda_graphs.GraphCache, "possible", True)
        for name in "graph_pool_handle", "current_stream":
            monkeypatch.setattr(torch.cuda, name, lambda: None)


def assert_graphs_change_nothing(model, plan, **options):
    """Runs passes with new tokens, changing adapters and a change of shape, with graphs and without."""

    def run(plan):
        backend, parameters = network_of("engine", model, plan=plan, **options)
        losses, replays = [], 0
        for turn, batch in enumerate([BATCH] * 4 + [batch_of(ROWS[:2])] + [BATCH] * 4):
            loss = backend.losses(replace(batch, tokens=(batch.tokens + turn) % 64))
            loss.backward()
            losses.append(loss.item())
            del loss
            replays += backend.graphs.captured is not None
            if turn % 2:
                for parameter in parameters.values():
                    parameter.data.mul_(0.9)
                backend.updated()
        return losses, {name: each.grad for name, each in parameters.items()}, replays

    losses, grads, replays = run(replace(plan, cuda_graphs=True))
    expected_losses, expected_grads, _ = run(plan)
    assert replays > len(losses) / 2
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    assert worst_error(grads, expected_grads) < 1e-4
