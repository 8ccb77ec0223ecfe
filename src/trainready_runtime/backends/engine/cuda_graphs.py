"""Replays passes as CUDA graphs. Python needs about as long to queue a layer as a fast GPU to compute it."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainready_runtime.backends.engine.stack import Pending, Stack
from trainready_runtime.core.errors import is_out_of_memory
from trainready_runtime.ops.context import Context

_REPLAYS_THAT_PAY = 32  # a graph that is dropped sooner cost more to capture than it saved


def capture(work: Callable[[], object], pool: Any = None) -> torch.cuda.CUDAGraph:
    """Captures `work` without running it. It must have run before, since nothing may compile meanwhile."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
        work()
    return graph


def _with_copy_streams(stack: Stack, work: Callable[[], object]) -> None:
    """Forks the copy streams and joins them again, as a capture requires even when memory runs out."""
    main = torch.cuda.current_stream()
    both = (stack.activation_streams, stack.weight_streams)
    streams = [stream for each in both for stream in (each.to_host, each.to_device) if stream]
    for stream in streams:
        stream.wait_stream(main)
    try:
        work()
    finally:
        stack.place_weights()
        for stream in streams:
            main.wait_stream(stream)


class CapturedPass:
    """Stands in for the stack, on micro-batches whose examples have the lengths that it was captured with."""

    @torch.no_grad()
    def __init__(self, stack: Stack, hidden: Tensor, context: Context) -> None:
        # The graphs read these tensors, so each pass copies its inputs into them.
        self.buffer = torch.empty_like(hidden)  # takes the input, and later the output's gradient
        self.side_inputs = {name: torch.empty_like(tensor) for name, tensor in context.side.items()}
        self.context = replace(context, side=dict(self.side_inputs))
        self.stale, self.replays = True, 0
        pending: list[Pending] = []
        parts = stack.parts_to_refresh()

        def refresh() -> None:
            for part in parts:
                part.refresh()

        def forward() -> None:
            self.out, pending[:] = stack.forward(self.buffer.clone(), self.context)

        def backward() -> None:
            self.grads = stack.backward(pending, self.context, self.buffer)

        def graph(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
            return capture(partial(_with_copy_streams, stack, work), pool)

        pool = torch.cuda.graph_pool_handle()
        stack.place_weights()  # a graph cannot count on what an earlier pass left in VRAM
        stack.mark_stale()
        try:
            self.refresh_graph = graph(refresh) if parts else None
            self.forward_graph, self.backward_graph = graph(forward), graph(backward)
        finally:
            stack.mark_stale()  # nothing has really run

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, list[Pending]]:
        if self.stale and self.refresh_graph:
            self.refresh_graph.replay()
        self.stale, self.replays = False, self.replays + 1
        self.buffer.copy_(hidden)
        for name, buffer in self.side_inputs.items():
            buffer.copy_(context.side[name])
        self.forward_graph.replay()
        return self.out.detach(), []

    def backward(
        self, pending: list[Pending], context: Context, grad: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Like `Stack.backward`, but the next replay overwrites the results."""
        self.buffer.copy_(grad)
        self.backward_graph.replay()
        return self.grads


class GraphCache:
    """Captures a shape of micro-batch that repeats. A capture holds a pass's memory, so it keeps only one."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.captured: CapturedPass | None = None
        self.shape: Hashable = None
        self.repeats, self.repeats_before_capture = 0, 1

    @property
    def possible(self) -> bool:
        """A graph cannot copy from pageable memory, nor wait for the GPU."""
        pinned = self.stack.activation_streams.pinned and self.stack.weight_streams.pinned
        return pinned and all(block.capturable for block in self.stack.blocks)

    def runner(self, shape: Hashable, hidden: Tensor, context: Context) -> Stack | CapturedPass:
        """Returns what should run this micro-batch."""
        if shape != self.shape:
            self.clear()
        self.shape, self.repeats = shape, self.repeats + 1
        due = self.stack.plan.cuda_graphs and self.repeats > self.repeats_before_capture
        if due and not self.captured and self.possible:
            try:
                self.captured = CapturedPass(self.stack, hidden, context)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                traceback.print_exc()  # some library cannot be captured, which costs only time
                self.repeats_before_capture = sys.maxsize
        return self.captured or self.stack

    def clear(self) -> None:
        if self.captured:
            if self.captured.replays < _REPLAYS_THAT_PAY:
                self.repeats_before_capture *= 2
            self.captured = None
            torch.cuda.empty_cache()
        self.shape, self.repeats = None, 0
