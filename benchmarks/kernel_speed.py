"""Times each operation, forward and backward, beside plain PyTorch on this GPU, at Llama-3.1-8B's shapes."""

import argparse
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from trainready_kernels import Operations, reference_operations, triton_operations

HIDDEN, INTERMEDIATE, VOCABULARY = 4096, 14336, 128256
QUERY_HEADS, KEY_HEADS, HEAD = 32, 8, 128
LENGTH = 2048
WARM_UPS, REPEATS, CALLS_PER_REPEAT = 2, 7, 5

Step = Callable[[Operations], object]


def random(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * scale


def rms_norm_step(batches: int) -> Step:
    x, weight = random(batches, LENGTH, HIDDEN).requires_grad_(), random(HIDDEN)
    grad = torch.randn_like(x)
    return lambda operations: torch.autograd.grad(operations.rms_norm(x, weight, 1e-5), x, grad)


def rope_step(batches: int) -> Step:
    q, k = (
        random(batches, LENGTH, n, HEAD).transpose(1, 2).requires_grad_() for n in (QUERY_HEADS, KEY_HEADS)
    )
    cos, sin = random(2, 1, LENGTH, HEAD)
    grads = torch.randn_like(q), torch.randn_like(k)
    return lambda operations: torch.autograd.grad(operations.rope(q, k, cos, sin), (q, k), grads)


def swiglu_step(batches: int) -> Step:
    gate, up = (random(batches, LENGTH, INTERMEDIATE).requires_grad_() for _ in range(2))
    grad = torch.randn_like(gate)
    return lambda operations: torch.autograd.grad(operations.swiglu(gate, up), (gate, up), grad)


def loss_step(batches: int, *, train_head: bool) -> Step:
    hidden = random(batches * LENGTH, HIDDEN).requires_grad_()
    head = random(VOCABULARY, HIDDEN, scale=0.02).requires_grad_(train_head)
    labels = torch.randint(VOCABULARY, (len(hidden),), device="cuda")
    inputs = [hidden, head] if train_head else [hidden]
    return lambda operations: torch.autograd.grad(
        operations.linear_cross_entropy(hidden, head, labels), inputs
    )


def full_logits_loss(hidden: Tensor, weight: Tensor, labels: Tensor, **options: object) -> Tensor:
    return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), labels, reduction="sum")


def milliseconds(step: Step, operations: Operations) -> float:
    """Returns the GPU's time for one call.

    As in training, the launches are hidden: a large matmul keeps the GPU busy while the host queues them.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    torch.linalg.matrix_power(random(16384, 16384, scale=0.01), 3)
    torch.cuda.reset_peak_memory_stats()
    start.record()
    for _ in range(CALLS_PER_REPEAT):
        step(operations)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / CALLS_PER_REPEAT


def measure(step: Step, operations: Operations) -> str:
    """Returns the median time, and the peak of allocated memory above the inputs."""
    try:
        for _ in range(WARM_UPS):
            step(operations)
        before = torch.cuda.memory_allocated()
        median = statistics.median(milliseconds(step, operations) for _ in range(REPEATS))
    except torch.OutOfMemoryError:
        return "out of memory"
    return f"{median:.2f} ms, {(torch.cuda.max_memory_allocated() - before) / 2**20:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=8, help=f"sequences of {LENGTH} tokens (default: 8)")
    batches = parser.parse_args().batches
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs an AMD or NVIDIA GPU, and torch sees none")
    import triton

    kernels, references = triton_operations(), reference_operations()
    plain = replace(references, linear_cross_entropy=full_logits_loss)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}, ", end="")
    print(f"bf16, {batches} x {LENGTH} tokens\n")
    print("| operation | Triton | reference | with full logits |\n|---|---|---|---|")
    for name, make_step in ("RMSNorm", rms_norm_step), ("RoPE", rope_step), ("SwiGLU", swiglu_step):
        step = make_step(batches)
        print(f"| {name} | {measure(step, kernels)} | {measure(step, references)} | |")
    for head, train_head in ("frozen", False), ("trained", True):
        step = loss_step(batches, train_head=train_head)
        cells = [measure(step, operations) for operations in (kernels, references, plain)]
        print(f"| cross-entropy, {head} head | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
