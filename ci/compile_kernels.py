"""Compiles every kernel for GPUs that need not be present, and fails on spills or too much shared memory.

The operations run forward and backward on tensors without storage, with Triton told that the target is its
GPU and to stop short of launching. So the tiles, warps and specialisations are the product's own.
"""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from trainready_kernels import Activation, HeadNorm, Residual, triton_operations
from trainready_kernels.delta_net import DeltaHeads, Packing
from trainready_kernels.delta_net.layer import DeltaNetLayer
from trainready_kernels.experts import ClampedGlu, ExpertAdapter, ExpertLinear, routed_experts
from trainready_kernels.matmul import has_matrix_units
from trainready_runtime.backends.engine.autotune import Mlp
from trainready_runtime.core.devices import Compute
from trainready_runtime.ops.matrices import ALIGNMENT

DEFAULT_TARGETS = ["gfx942", "gfx1100", "sm_90"]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
META = torch.device("meta")
MAX_THREADS = 1024
# The KiB of shared memory that a program may have. Every GPU that Triton serves grants the last.
SHARED_KIB = {
    "sm_80": 163,
    "sm_86": 99,
    "sm_89": 99,
    "sm_90": 227,
    "sm_100": 227,
    "sm_120": 99,
    "gfx950": 160,
}
LEAST_SHARED_KIB = 64
# For the fused products, by rank. The higher ranks get the activation that needs the most registers.
ACTIVATIONS: dict[int, Activation] = {8: "silu", 16: "silu", 24: "gelu_pytorch_tanh", 32: "gelu_pytorch_tanh"}


@dataclass(frozen=True)
class Model:
    hidden: int
    intermediate: int
    head: int
    vocabulary: int
    fused_widths: tuple[int, int]  # hidden and intermediate, for the fused products
    fused_ranks: tuple[int, ...]
    activation: Activation = "silu"
    softcap: float | None = None
    delta_net_head: int | None = None  # the size of a head, if Gated DeltaNet is compiled for this model
    expert_dims: tuple[int, int] | None = None  # hidden and inner, if routed experts are


MODELS = {
    "llama-8b": Model(
        hidden=4096,
        intermediate=14336,
        head=128,
        vocabulary=128256,
        fused_widths=(4096, 14336),
        fused_ranks=(16, 32),
        delta_net_head=128,  # as in every Qwen3.5, whose rows are all aligned
        expert_dims=(2048, 768),
    ),
    # Unaligned rows cannot be loaded as vectors, which costs the most registers. So do Gemma's formulas.
    "unaligned": Model(
        hidden=5003,
        intermediate=1001,
        head=42,
        vocabulary=50257,
        # The fused products take only multiples of 8, and Triton specialises only on those of 16.
        fused_widths=(5000, 1000),
        fused_ranks=(8, 24),
        activation="gelu_pytorch_tanh",
        softcap=30.0,
    ),
}


@dataclass(frozen=True)
class Kernel:
    name: str
    model: str
    dtype: str
    threads: int
    registers: int
    spilled_bytes: int
    shared_bytes: int


@dataclass(frozen=True)
class Result:
    kernels: list[Kernel]
    problems: list[str]


class AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, target: str) -> None:
        from triton.backends.compiler import GPUTarget

        if target.startswith("gfx"):
            self.target = GPUTarget("hip", target, 64 if target.startswith("gfx9") else 32)
        else:
            self.target = GPUTarget("cuda", int(target.removeprefix("sm_")), 32)
        self.shared_bytes, self.utils = 1024 * SHARED_KIB.get(target, LEAST_SHARED_KIB), self

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": self.shared_bytes}

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def run_operations(model: Model, dtype: torch.dtype, length: int, target: str) -> None:
    def activation(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=META, requires_grad=True)

    operations = triton_operations()
    hidden, gate = activation(length, model.hidden), activation(length, model.intermediate)
    q, k = (activation(1, length, heads, model.head).transpose(1, 2) for heads in (32, 8))
    table = activation(1, length, model.head).detach()
    head = activation(model.vocabulary, model.hidden).detach()
    labels = torch.empty(length, dtype=torch.int64, device=META)
    outputs = [
        operations.rms_norm(hidden, activation(model.hidden), 1e-5),
        *operations.rope(q, k, table, table),
        operations.swiglu(gate, gate, model.activation),
        operations.linear_cross_entropy(hidden, head, labels, softcap=model.softcap),
    ]
    torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
    with torch.no_grad():
        operations.linear_cross_entropy(hidden, head, labels, softcap=model.softcap)
        run_passes(model, dtype, length, fp8_of(target))
        run_fused_products(model, dtype, length, target)
        if model.delta_net_head:
            run_delta_net(model.delta_net_head, dtype, length)
        run_softmax(dtype, length)
        if has_matrix_units(target) and dtype.itemsize == 2:
            run_score_gradient(dtype, length)
            run_window_gradient(dtype, length)
    if model.expert_dims and has_matrix_units(target) and dtype.itemsize == 2:
        run_experts(*model.expert_dims, dtype, length)


def run_experts(hidden: int, inner: int, dtype: torch.dtype, length: int) -> None:
    """Runs a layer in which one projection has a bias, as in gpt-oss, and then gpt-oss's GLU."""
    ops, experts, top_k, rank = triton_operations().experts, 128, 8, 16

    def empty(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=META)

    def linear(outputs: int, inputs: int, bias: torch.Tensor | None) -> ExpertLinear:
        a, b = empty(experts, rank, inputs).float(), empty(outputs, rank, experts).float().permute(2, 1, 0)
        weight = empty(experts, outputs, inputs)
        return ExpertLinear(lambda: [weight], experts, outputs, bias, ExpertAdapter(a, b, 2.0))

    x, chosen = empty(length, hidden).requires_grad_(), empty(length, top_k, dtype=torch.int64)
    linears = linear(2 * inner, hidden, empty(experts, 2 * inner)), linear(hidden, inner, None)
    out = routed_experts(ops, x, chosen, chosen.float(), *linears, "silu")
    torch.autograd.backward(out, torch.empty_like(out))
    arguments = empty(length, 2 * inner), empty(length).float(), ClampedGlu(1.702, 7.0)
    ops.glu_backward(*arguments, ops.glu(*arguments))


def run_delta_net(dim: int, dtype: torch.dtype, length: int) -> None:
    def empty(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=META)

    decays = empty(32, dtype=torch.float32)
    heads = DeltaHeads(16, dim, dim, decays, decays)
    channels, values = sum(heads.widths), heads.widths[2]
    layer = DeltaNetLayer(triton_operations().delta_net, heads, empty(4, channels), empty(dim), 1e-6)
    projected, out = empty(length, channels + values + 2 * heads.value_heads), empty(length, values)
    positions, packing = empty(length, dtype=torch.int64), Packing([length], empty(2, dtype=torch.int32))
    layer.recur(layer.convolve(layer.split(projected)[0], positions), projected, packing, out)
    layer.backward(projected, positions, packing, out)


def run_softmax(dtype: torch.dtype, length: int) -> None:
    from trainready_kernels import softmax

    widths = [tile.columns for tile in softmax.WHOLE_ROW_TILES]
    queries = min(length, 256)  # a slice of them; AMD compiles another kernel for scores of 2 GiB
    for keys in length + -length % softmax.KEY_ALIGNMENT, *widths, 2 * max(widths):
        scores = torch.empty(1, 16 * queries, keys, device=META)
        mask = softmax.CausalMask(torch.arange(length, device=META), slice(0, queries), slice(0, keys))
        softmax.causal_softmax(scores, mask, dtype, scores.new_empty(length, 16))
        softmax.causal_softmax_backward(scores, mask, scores, dtype)


def run_score_gradient(dtype: torch.dtype, length: int) -> None:
    """Runs the heads of Gemma 4 12B's layers without a window."""
    from trainready_kernels import score_gradient, softmax

    keys = length + -length % softmax.KEY_ALIGNMENT
    q, k = (torch.empty(size, dtype=dtype, device=META) for size in ((length, 16, 512), (keys, 1, 512)))
    mask = softmax.CausalMask(torch.arange(length, device=META), slice(0, length), slice(0, keys))
    dots, rows = score_gradient.output_dots(q, q), q.view(1, -1, 512)
    score_gradient.score_gradient(rows, rows, k, k, score_gradient.RowSums(dots, dots), mask)


def run_window_gradient(dtype: torch.dtype, length: int) -> None:
    """Runs the heads of Gemma 4 12B's layers with a window."""
    from trainready_kernels.window_gradient import Window, window_gradient

    q, k = (torch.empty(length, heads, 256, dtype=dtype, device=META) for heads in (16, 8))
    window = Window(torch.arange(length, device=META), 1024, 1.0)
    window_gradient(q, k, k, q, torch.empty(16, length, device=META), q, window, 4)


def run_passes(model: Model, dtype: torch.dtype, length: int, fp8: torch.dtype | None) -> None:
    """As the engine calls them: on matrices with spare columns."""

    def matrix(width: int, rows: int = length) -> torch.Tensor:
        return torch.empty(rows, width + ALIGNMENT, dtype=dtype, device=META)[:, :width]

    passes = triton_operations().passes
    hidden, wide = matrix(model.hidden), matrix(model.intermediate)
    weight = hidden.new_empty(model.hidden)
    passes.norm_backward(hidden, weight, passes.norm(hidden, weight, 1e-5, hidden, hidden), hidden, hidden)
    passes.norm_and_add(hidden, weight, 1e-5, hidden, Residual(hidden, 1.0, 0.5))
    passes.glu_backward(wide, wide, model.activation, wide)
    passes.copy(hidden, hidden)
    for dim in model.head, 4 * model.head:
        heads, table = matrix(8 * dim), hidden.new_empty(1, length, dim)
        for norm in HeadNorm(dim, 1e-6, hidden.new_empty(dim), (table, table)), HeadNorm(dim, 1e-6):
            passes.head_norm(heads, norm, heads)
            passes.head_norm_backward(heads, norm, heads, heads)
    blocks = model.hidden // 64
    packed, scales = (
        weight.new_empty(4, dtype=torch.uint8),
        weight.new_empty(16 * blocks, dtype=torch.float32),
    )
    passes.dequantize(packed, scales, scales, matrix(64 * blocks, 16))
    if fp8 and dtype == torch.bfloat16:
        passes.quantize(wide, wide.new_empty(length, -(-model.intermediate // 128) * 128, dtype=fp8))


def run_fused_products(model: Model, dtype: torch.dtype, length: int, target: str) -> None:
    from trainready_kernels import fused_adapters

    products, compute = fused_adapters.FusedLoraOps(triton_operations().passes), Compute(META, dtype, True)
    for rank in model.fused_ranks:
        if fused_adapters.can_fuse(target, dtype, rank, model.fused_widths):
            mlp = Mlp(compute, *model.fused_widths, rank, ACTIVATIONS[rank], length)
            mlp.run(products)
            mlp.run_as_attention(products)


def fp8_of(target: str) -> torch.dtype | None:
    """None for a GPU with no FP8 products."""
    if target.startswith("gfx94"):
        return torch.float8_e4m3fnuz
    has = target.startswith(("gfx95", "gfx12")) or (target.startswith("sm_") and int(target[3:]) >= 89)
    return torch.float8_e4m3fn if has else None


def compile_operations(model: Model, dtype: torch.dtype, length: int, target: str) -> dict[str, Any]:
    """The compiled kernels that a step of this length would launch, by their hashes."""
    from triton import JITFunction

    run = JITFunction.run
    binaries = {}

    def compile_only(kernel: Any, *arguments: object, **options: object) -> None:
        binary = run(kernel, *arguments, **options | {"warmup": True})
        binaries[binary.hash] = binary

    with mock.patch.object(JITFunction, "run", compile_only):
        run_operations(model, dtype, length, target)
    return binaries


def registers_and_spills(binary: Any) -> tuple[int, int]:
    """A thread's registers, and its bytes of scratch memory, where spilled registers go."""
    if "amdgcn" in binary.asm:
        report = binary.asm["amdgcn"]
        registers, scratch = r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)"
    else:
        report = cubin_resources(binary.asm["cubin"])
        registers, scratch = r"REG:(\d+)", r"STACK:(\d+)"
    return int(re.findall(registers, report)[0]), int(re.findall(scratch, report)[0])


def cubin_resources(cubin: bytes) -> str:
    import triton

    cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        return subprocess.check_output([cuobjdump, "-res-usage", file.name], text=True)


def exceeded_limits(kernel: Kernel, shared_bytes: int) -> list[str]:
    limits = [
        ("bytes of spilled registers", kernel.spilled_bytes, 0),
        ("bytes of shared memory", kernel.shared_bytes, shared_bytes),
        ("threads", kernel.threads, MAX_THREADS),
    ]
    return [
        f"{kernel.name} ({kernel.model}, {kernel.dtype}) has {used} {what}; the limit is {limit}"
        for what, used, limit in limits
        if used > limit
    ]


def compile_target(target: str, models: list[str], dtypes: list[str]) -> Result:
    os.environ.pop("TRITON_INTERPRET", None)
    os.dup2(2, 1)  # a failing compiler prints, and stdout is for the results
    from triton.runtime import driver

    gpu = AbsentGpu(target)
    driver.set_active(gpu)
    kernels, problems = [], []
    for model in models:
        for dtype in dtypes:
            binaries = compile_operations(MODELS[model], DTYPES[dtype], 2048, target)
            for binary in binaries.values():
                threads = binary.metadata.num_warps * gpu.target.warp_size
                usage = threads, *registers_and_spills(binary), binary.metadata.shared
                kernels.append(Kernel(binary.name, model, dtype, *usage))
                problems += exceeded_limits(kernels[-1], gpu.shared_bytes)
            for length in (1, 1031):
                problems += [
                    f"{binary.name} ({model}, {dtype}) compiles again at a length of {length}"
                    for key, binary in compile_operations(
                        MODELS[model], DTYPES[dtype], length, target
                    ).items()
                    if key not in binaries
                ]
    return Result(kernels, problems)


def compile_in_child(target: str, models: list[str], dtypes: list[str]) -> Result:
    """Triton keeps one target for a process, and its compiler may abort on one that it does not know."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        try:
            return child.submit(compile_target, target, models, dtypes).result()
        except Exception as error:
            return Result([], [f"does not compile: {type(error).__name__}: {error}"])


def summary(target: str, result: Result) -> str:
    lines = [f"{target}: {'failed' if result.problems else 'passed'}"]
    if result.kernels:
        registers = max(kernel.registers for kernel in result.kernels)
        shared = max(kernel.shared_bytes for kernel in result.kernels)
        lines[0] += (
            f", {len(result.kernels)} kernels, at most {registers} registers and {shared} shared bytes"
        )
    return "\n  ".join(lines + result.problems)


def target_name(text: str) -> str:
    if not re.fullmatch(r"gfx[0-9a-f]{3,4}|sm_\d{2,3}", text):
        raise argparse.ArgumentTypeError(f"`{text}` is not a target such as gfx942 or sm_90")
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", type=target_name, help=f"default: {' '.join(DEFAULT_TARGETS)}")
    parser.add_argument("--model", action="append", choices=MODELS, help="may be repeated; default: all")
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="may be repeated; default: all")
    parser.add_argument("--json", action="store_true", help="print each kernel's figures, by target")
    options = parser.parse_args()

    results = {}
    for target in options.targets or DEFAULT_TARGETS:
        results[target] = compile_in_child(target, options.model or [*MODELS], options.dtype or [*DTYPES])
        print(summary(target, results[target]), file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        import triton

        from trainready.env.runtime_wheel import kernels_hash

        targets = {
            name: {"passed": not result.problems, **asdict(result)} for name, result in results.items()
        }
        facts = {
            "triton": triton.__version__,
            "kernels": kernels_hash(),
            "complete": not (options.model or options.dtype),
        }
        print(json.dumps({"format": 1, **facts, "targets": targets}, indent=2))
    return int(any(result.problems for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
