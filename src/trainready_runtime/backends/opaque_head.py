"""The chunked loss for a model whose code we do not know, so that its whole logits never exist.

The model runs its own forward pass, but its head sees only one position. The loss is computed from the
head's full input instead. What the model does to the head's output is found by a probe.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from trainready_kernels import Operations
from trainready_kernels.chunked_loss import LOGITS_BUDGET_BYTES, rows_within
from trainready_runtime.backends.base import Head, head_losses

# Logits that reveal a scale, since no cap bends one so small, and a cap, since any cap flattens one so large.
_SMALL, _HUGE = 2.0**-10, 2.0**30
_SPREAD = 30.0  # of the other probing logits, which must then follow from that scale and cap
_BYTES_PER_LOGIT = 14  # under autograd: the 16-bit logit, and fp32 copies for the softmax and its gradient

Run = Callable[[Tensor], Tensor]  # from token ids [rows, length] to the model's logits


@dataclass(frozen=True)
class OpaqueHead:
    """A head whose output the model turns into `softcap * tanh(scale * output / softcap)`."""

    module: Any
    scale: float
    softcap: float | None

    def inputs(self, run: Run, rows: Tensor) -> Tensor:
        """Runs the model, and returns what its head would have been given: [rows, length, dim]."""
        (hidden,), _ = _intercept(self.module, run, rows)
        return hidden

    def losses(
        self, operations: Operations, hidden: Tensor, targets: Tensor, *, per_token: bool, temperature: float
    ) -> Tensor:
        if type(self.module) is Linear and self.module.bias is None:
            head = Head(self.module.weight, self.scale, self.softcap)
            return head_losses(
                head, operations, hidden, targets, per_token=per_token, temperature=temperature
            )
        # A head with a bias or an adapter has to be called. Backward computes each chunk's logits again.
        step = rows_within(LOGITS_BUDGET_BYTES, _BYTES_PER_LOGIT * len(self.module.weight))
        chunks = zip(torch.split(hidden, step), torch.split(targets, step), strict=True)
        losses = torch.cat(
            [checkpoint(self._chunk, *each, temperature, use_reentrant=False) for each in chunks]
        )
        return losses if per_token else losses.sum()

    def transform(self, output: Tensor) -> Tensor:
        logits = output.float() * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def _chunk(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return cross_entropy(self.transform(self.module(hidden)) / temperature, targets, reduction="none")


@torch.no_grad()
def probe_head(module: Module | None, run: Run, rows: Tensor) -> OpaqueHead | None:
    """Finds the model's logit scale and cap by replacing the head's output with known numbers.

    Returns None unless they explain every logit that the model then returns.
    """
    if module is None:
        return None
    injected: list[Tensor] = []

    def inject(output: Tensor) -> Tensor:
        noise = _SPREAD * torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        noise[..., 0], noise[..., 1] = _SMALL, _HUGE
        injected.append(noise.to(output.device))
        return injected[-1].clone()  # the model may change it in place

    inputs, logits = _intercept(module, run, rows, inject)
    if len(inputs) != 1 or len(injected) != 1 or logits.shape != injected[0].shape:
        return None
    from_small, from_huge = logits.flatten()[:2].tolist()
    scale = _rounded(from_small / _SMALL)
    if not scale > 0:
        return None
    head = OpaqueHead(module, scale, _rounded(from_huge) if from_huge < scale * _HUGE / 2 else None)
    return head if torch.allclose(head.transform(injected[0]), logits.float(), rtol=1e-4, atol=1e-4) else None


def _intercept(
    module: Module, run: Run, rows: Tensor, replace_output: Callable[[Tensor], Tensor] | None = None
) -> tuple[list[Tensor], Tensor]:
    """Runs the model with its head's input cut to one position. Returns the uncut inputs, and the logits."""
    inputs: list[Tensor] = []

    def cut(_: Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if not args or args[0].shape[:-1] != rows.shape:
            return None
        inputs.append(args[0])
        return args[0][:, :1], *args[1:]

    with ExitStack() as hooks:
        hooks.enter_context(module.register_forward_pre_hook(cut))
        if replace_output:
            hooks.enter_context(module.register_forward_hook(lambda _, __, output: replace_output(output)))
        return inputs, run(rows)


def _rounded(number: float) -> float:
    """Removes fp32's rounding, so that a scale of 1 is exactly 1."""
    return float(f"{number:.6g}")
