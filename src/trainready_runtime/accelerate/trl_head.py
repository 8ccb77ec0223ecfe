"""Computes what TRL's fused LM head returns, with our chunked loss.

TRL's own head is correct on top of the engine, and serves every call that this module declines. It is slower,
because it computes the logits again in the backward pass.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainready_kernels.chunked_loss import scratch_rows
from trainready_runtime.accelerate.inputs import PackedInputs
from trainready_runtime.backends.base import Head
from trainready_runtime.backends.engine.backend import Engine

# The variables that TRL's `add_fused_lm_head` closes over. With any others, its head may compute more.
_KNOWN_VARIABLES = {
    *("temperature", "outputs", "cast_lm_head_to_fp32", "final_logit_softcapping", "logit_scale"),
    *("original_forward", "backbone_attr", "text_config"),
}
_OUTPUTS = {"log_probs", "entropy", "is_top1", "mean_logits"}


@dataclass(frozen=True)
class TrlHead:
    temperature: float
    outputs: tuple[str, ...]
    output_class: Any

    @classmethod
    def of(cls, forward: Any) -> TrlHead | None:
        """Reads the head's settings from the `forward` that TRL gave a model, which is their only record."""
        function = getattr(forward, "__func__", None)
        if not function or set(function.__code__.co_freevars) != _KNOWN_VARIABLES:
            return None
        values = [cell.cell_contents for cell in function.__closure__]
        settings = dict(zip(function.__code__.co_freevars, values, strict=True))
        output_class = function.__globals__.get("FusedCausalLMOutput")
        is_plain = not (settings["cast_lm_head_to_fp32"] or settings["final_logit_softcapping"])
        if not (output_class and is_plain and _OUTPUTS.issuperset(settings["outputs"])):
            return None
        return cls(settings["temperature"], settings["outputs"], output_class)

    def __call__(self, engine: Engine, hidden: Tensor, inputs: PackedInputs, count: Any) -> Any:
        """Returns TRL's output. `count` divides the loss."""
        head = Head.of(engine.spec)
        hidden, _ = head.fold_scale(hidden, self.temperature)
        targets = inputs.batch.targets.to(hidden.device, non_blocking=hidden.is_cuda)
        top_tokens: list[Tensor] = []

        def note_top_tokens(logits: Tensor) -> None:
            if "is_top1" in self.outputs:
                top_tokens.append(logits.argmax(1))

        trains = hidden.requires_grad
        with torch.inference_mode(False), torch.enable_grad():  # the entropy follows from the gradient
            source = hidden if trains else hidden.clone().requires_grad_()
            losses = engine.operations.linear_cross_entropy(
                source,
                head.weight,
                targets.clone(),
                per_row=True,
                chunk_rows=engine.plan.loss_rows,
                on_logits=note_top_tokens,
            )
            entropy = _entropy(source, losses)
        losses = losses if trains else losses.detach()

        per_token = {"log_probs": -losses, "label_mask": torch.ones_like(targets, dtype=torch.bool)}
        if "is_top1" in self.outputs:
            per_token["is_top1"] = torch.cat(top_tokens) == targets
        if "entropy" in self.outputs:
            per_token["entropy"] = _Entropy.apply(hidden, head.weight, entropy)  # type: ignore[no-untyped-call]
        if "mean_logits" in self.outputs:
            per_token["mean_logits"] = hidden.detach().float() @ head.weight.mean(0, dtype=torch.float32)
        fields = {name: inputs.unpacked(values)[:, :-1] for name, values in per_token.items()}
        return self.output_class(loss=losses.sum() / count, **fields)


def _entropy(hidden: Tensor, losses: Tensor) -> Tensor:
    """Returns each token's entropy, with no further pass over the logits.

    With logits z = W·h, the loss is logsumexp(z) - z[target] and the entropy is logsumexp(z) - E[z]. The
    loss's gradient, which the chunked loss has stored, gives the difference: h·∇loss = E[z] - z[target].
    """
    (gradient,) = torch.autograd.grad(losses.sum(), hidden, retain_graph=True)
    return (losses.detach() - (hidden.detach().float() * gradient).sum(1)).clamp_(min=0)


class _Entropy(torch.autograd.Function):
    """Gives known entropies a gradient. It costs nothing unless the loss has an entropy bonus."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return values.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        hidden, weight = ctx.saved_tensors
        step, pieces = scratch_rows(len(weight)), []
        for rows, factors in zip(torch.split(hidden, step), torch.split(grad[:, None], step), strict=True):
            log_probs = (rows @ weight.T).log_softmax(1, dtype=torch.float32)
            probs = log_probs.exp()
            entropy = -(probs * log_probs).sum(1, keepdim=True)
            pieces.append((-factors * probs * (log_probs + entropy)).to(weight.dtype) @ weight)
        return torch.cat(pieces), None, None
