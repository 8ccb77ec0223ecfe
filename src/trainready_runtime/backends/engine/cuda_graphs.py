"""Passes as CUDA graphs. Python needs about as long to queue a layer as a fast GPU needs to compute it."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainready_runtime.backends.engine.blocks import Context
from trainready_runtime.backends.engine.stack import Passed, Stack
from trainready_runtime.core.errors import is_out_of_memory

_REPLAYS_THAT_PAY = 32


def record(work: Callable[[], object], pool: Any = None) -> torch.cuda.CUDAGraph:
    """It does not run the work, which must have run before: nothing may compile while this listens."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
        work()
    return graph


def _with_lanes(stack: Stack, work: Callable[[], object]) -> None:
    """A recording must end with its side streams joined, even when memory runs out halfway."""
    own = torch.cuda.current_stream()
    lanes = (stack.activation_lane, stack.weight_lane)
    streams = [stream for lane in lanes for stream in (lane.outward, lane.inward) if stream]
    for stream in streams:
        stream.wait_stream(own)
    try:
        work()
    finally:
        stack.place_weights()
        for stream in streams:
            own.wait_stream(stream)


class CapturedPass:
    """Stands in for the stack, on micro-batches whose examples have the lengths that it was made for."""

    @torch.no_grad()
    def __init__(self, stack: Stack, hidden: Tensor, context: Context) -> None:
        self.context = context  # the graphs read its tensors
        self.edge = torch.empty_like(hidden)  # takes the input, and later the output's gradient
        self.stale, self.replays = True, 0
        passed: list[Passed] = []

        def forward() -> None:
            self.out, passed[:] = stack.forward(self.edge.clone(), context)

        def graph(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
            return record(partial(_with_lanes, stack, work), pool)

        pool = torch.cuda.graph_pool_handle()
        stack.place_weights()  # a graph cannot count on what an earlier pass left on the device
        stack.outdate()
        try:
            self.refresh_graph = (
                graph(lambda: [each.matrix() for each in stack.resident]) if stack.resident else None
            )
            self.forward_graph = graph(forward)
            self.backward_graph = graph(lambda: stack.backward(passed, context, self.edge))
        finally:
            stack.outdate()  # nothing has really run

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, list[Passed]]:
        if self.stale and self.refresh_graph:
            self.refresh_graph.replay()
        self.stale, self.replays = False, self.replays + 1
        self.edge.copy_(hidden)
        self.forward_graph.replay()
        return self.out.detach(), []

    def backward(self, passed: list[Passed], context: Context, grad: Tensor) -> None:
        self.edge.copy_(grad)
        self.backward_graph.replay()


class GraphCache:
    """Records a shape that comes again and again. A recording holds a pass's memory, so any other ends it."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.recording: CapturedPass | None = None
        self.shape: Hashable = None
        self.repeats, self.patience = 0, 1

    @property
    def possible(self) -> bool:
        return self.stack.activation_lane.pinned and self.stack.weight_lane.pinned

    def runner(self, shape: Hashable, hidden: Tensor, context: Context) -> Stack | CapturedPass:
        if shape != self.shape:
            self.forget()
        self.shape, self.repeats = shape, self.repeats + 1
        if not self.recording and self.stack.plan.recorded and self.possible and self.repeats > self.patience:
            try:
                self.recording = CapturedPass(self.stack, hidden, context)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                traceback.print_exc()  # a library here cannot be recorded, which costs only time
                self.patience = sys.maxsize
        return self.recording or self.stack

    def forget(self) -> None:
        if self.recording:
            self.patience *= 2 if self.recording.replays < _REPLAYS_THAT_PAY else 1
            self.recording = None
            torch.cuda.empty_cache()
        self.shape, self.repeats = None, 0
