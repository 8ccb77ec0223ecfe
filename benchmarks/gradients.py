"""Measures how far the adapters' bf16 gradients are from fp32, for our engine and for PEFT.

python -m benchmarks.gradients [--backend cuda] [--shape Llama-3.2-1B] [--tokens 2048]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch

from trainready_kernels import reference_operations, triton_operations
from trainready_runtime.backends.engine.autotune import choose_lora_ops
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.backends.memory import MemoryPlan, Workload
from trainready_runtime.bench.shapes import SHAPES
from trainready_runtime.bench.subjects import write_model
from trainready_runtime.core.devices import Compute, torch_device
from trainready_runtime.core.settings import Settings
from trainready_runtime.models import families
from trainready_runtime.models.loading import load_model
from trainready_runtime.models.lora import add_adapters, trained_parameters
from trainready_runtime.ops.attention_autotune import choose_attention
from trainready_runtime.ops.batches import continued, pack
from trainready_runtime.train.memory_planner import describe_model


def engine_loss(model: Any, tokens: list[int], compute: Compute) -> torch.Tensor:
    """Returns the mean next-token loss from our engine, with the kernels that training would choose."""
    on_gpu = compute.device.type != "cpu"
    operations = triton_operations() if on_gpu else reference_operations()
    spec = families.describe(model.get_base_model())
    work = Workload(
        **describe_model(model, 0), spec=spec, longest=len(tokens), step_tokens=len(tokens), triton=on_gpu
    )
    predicted_tokens = len(tokens) - 1
    lora_ops = choose_lora_ops(compute, operations.passes, work)
    attention = choose_attention(
        compute,
        spec.head_shapes,
        predicted_tokens,
        triton=True,
        window=spec.window,
        always_windowed=spec.always_windowed,
    )
    print(f"fused LoRA matmuls: {lora_ops.fused}; cuDNN's attention: {attention.uses_cudnn}")
    engine = Engine(model, compute, operations, attention, MemoryPlan(), lora_ops=lora_ops)
    batch = pack([continued(tokens[:1], tokens[1:])])
    return engine.losses(batch) / predicted_tokens


def peft_loss(model: Any, tokens: list[int], compute: Compute) -> torch.Tensor:
    """Returns the mean next-token loss from transformers and PEFT."""
    row = torch.tensor([tokens], device=compute.device)
    with torch.autocast(compute.device.type, torch.bfloat16, enabled=compute.dtype == torch.bfloat16):
        loss: torch.Tensor = model(input_ids=row, labels=row).loss
    return loss


def soften_attention(model: Any) -> None:
    """Shrinks the keys where attention does not scale its scores down, as in Gemma 4.

    With random weights those scores reach 50, and rounding alone makes any bf16 gradient as wrong as noise.
    """
    for module in model.modules():
        if getattr(module, "scaling", None) == 1 and getattr(module, "k_norm", None):
            module.k_norm.weight.data = module.k_norm.weight.data / 16  # exact in bf16


def gradient(folder: Path, tokens: list[int], compute: Compute, *, ours: bool) -> torch.Tensor:
    """Returns the gradients of all adapters as one vector."""
    model = load_model(folder, compute, as_stored=ours)
    soften_attention(model)
    model = add_adapters(model, Settings())
    parameters = trained_parameters(model)
    torch.manual_seed(0)
    for name, parameter in parameters.items():
        if "lora_B" in name:  # at zero, A would have no gradient
            parameter.data.copy_(0.02 * torch.randn(parameter.shape))
    loss_function = engine_loss if ours else peft_loss
    torch.autograd.backward(loss_function(model, tokens, compute))
    return torch.cat([each.grad.flatten() for each in parameters.values() if each.grad is not None])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", default="cuda", choices=("cuda", "rocm", "xpu", "cpu"))
    parser.add_argument("--shape", default="Llama-3.2-1B", choices=SHAPES)
    parser.add_argument("--tokens", type=int, default=2048)
    options = parser.parse_args()
    device, shape = torch_device(options.backend), SHAPES[options.shape]
    fp32, bf16 = Compute(device, torch.float32, True), Compute(device, torch.bfloat16, True)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(shape, folder, device)
        tokens = torch.randint(shape.config().vocab_size, (options.tokens,)).tolist()
        exact = gradient(folder, tokens, fp32, ours=False)
        for name, ours in (("PEFT", False), ("ours", True)):
            error = gradient(folder, tokens, bf16, ours=ours) - exact
            print(f"{name}: off by {error.norm() / exact.norm():.2%} of the norm")


if __name__ == "__main__":
    main()
