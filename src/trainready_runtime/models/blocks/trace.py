"""Runs a piece of a block under autograd, in a graph of its own, so that its activations can be offloaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trainready_runtime.ops.context import Context


@dataclass
class Trace:
    """A recorded graph from `source` and the consumed side tensors to `output` and the produced ones."""

    source: Tensor
    output: Tensor
    consumed: dict[str, Tensor]
    produced: dict[str, Tensor]
    tensors: list[Tensor]  # everything that the graph keeps alive

    def source_gradient(self, grad: Tensor, context: Context) -> Tensor:
        """Backpropagates, and returns the gradient of `source`. No parameter's `.grad` is touched."""
        outputs, grads = self._roots(grad, context)
        grad_source, *side_grads = torch.autograd.grad(outputs, [self.source, *self.consumed.values()], grads)
        for name, side_grad in zip(self.consumed, side_grads, strict=True):
            _add_side_grad(context, name, side_grad)
        return grad_source

    def backward(self, grad: Tensor, context: Context) -> Tensor:
        """Like `source_gradient`, but also adds to the `.grad` of every parameter in the graph."""
        torch.autograd.backward(*self._roots(grad, context))
        for name, leaf in self.consumed.items():
            assert leaf.grad is not None, f"the side tensor `{name}` is declared but not used"
            _add_side_grad(context, name, leaf.grad)
        assert self.source.grad is not None
        return self.source.grad

    def _roots(self, grad: Tensor, context: Context) -> tuple[list[Tensor], list[Tensor]]:
        """Pairs each output with its gradient. All consumers have run backward by now."""
        outputs, grads = [self.output], [grad]
        for name, tensor in self.produced.items():
            del context.side[name]
            if name in context.side_grads:
                outputs.append(tensor)
                grads.append(context.side_grads.pop(name))
        return outputs, grads


def trace(
    function: Callable[[Context], Tensor],
    source: Tensor,
    context: Context,
    consumes: Sequence[str],
    produces: Sequence[str],
    *,
    record: bool,
) -> Trace:
    """Calls `function`, which computes from the leaf `source`. Without `record`, it builds no graph."""
    consumed: dict[str, Tensor] = {}
    own_context = context
    if consumes or produces:
        consumed = {name: context.side[name].detach().requires_grad_(record) for name in consumes}
        own_context = replace(context, side=dict(consumed))

    # The hook lives as long as the graph, so it must hold no reference to the graph's output.
    saved: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if tensor.ndim > 1 and tensor.is_floating_point():
            saved.append(tensor)
        return tensor

    with torch.set_grad_enabled(record), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        output = function(own_context)

    produced = {name: own_context.side[name] for name in produces}
    for name, tensor in produced.items():
        # A copy, because the original may be offloaded before the consumers run.
        context.side[name] = tensor.detach().clone()
    return Trace(source, output, consumed, produced, [output, *produced.values(), *saved])


def _add_side_grad(context: Context, name: str, grad: Tensor) -> None:
    earlier = context.side_grads.get(name)
    context.side_grads[name] = grad if earlier is None else earlier + grad
