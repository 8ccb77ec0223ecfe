"""Writes and reads a GGUF file, one tensor at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import (
    GGML_QUANT_SIZES,
    GGML_QUANT_VERSION,
    GGMLQuantizationType,
    GGUFReader,
    GGUFWriter,
    LlamaFileType,
    quants,
)

from trainready_runtime.core.errors import Failure
from trainready_runtime.models.weights import Weight, Weights

_VALUES_AT_ONCE = 2**22  # quantising makes several copies
# llama.cpp requires f32 for vectors, biases and convolutions. Rounding a router would change its choices.
_ALWAYS_F32: tuple[str, ...] = (
    ".bias",
    "ssm_conv1d.weight",
    "ffn_gate_inp.weight",
    "patch_embd.weight",
    "patch_embd.weight.1",
)
# llama.cpp resizes or transposes these as it runs, which not every backend can do in 16 bits.
_ALWAYS_F32 += ("v.position_embd.weight", "mm.input_projection.weight")


def write(
    writer: GGUFWriter, tensors: Weights, kind: str, path: Path, progress: Callable[[int, int], None]
) -> None:
    """Writes the writer's metadata and the tensors. `kind` is f32, f16, bf16 or q8_0."""
    writer.add_file_type(LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    types = {name: _type_of(name, weight, kind) for name, weight in tensors.items()}
    for name, weight in tensors.items():
        block, size = GGML_QUANT_SIZES[types[name]]
        writer.add_tensor_info(name, weight.shape, np.dtype("f4"), weight.count // block * size, types[name])
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for done, (name, weight) in enumerate(tensors.items(), 1):
            writer.write_tensor_data(_encoded(name, weight, types[name]))
            progress(done, len(tensors))
    finally:
        writer.close()


def _type_of(name: str, weight: Weight, kind: str) -> GGMLQuantizationType:
    if len(weight.shape) == 1 or name.endswith(_ALWAYS_F32):
        return GGMLQuantizationType.F32
    wanted = GGMLQuantizationType[kind.upper()]
    block_size, _ = GGML_QUANT_SIZES[wanted]
    if weight.shape[-1] % block_size:  # the rows do not divide into quantization blocks
        return GGMLQuantizationType.F16
    return wanted


def require_f16(name: str, tensor: torch.Tensor) -> None:
    """Raises if the tensor would overflow f16."""
    if tensor.half().isinf().any():
        raise Failure(f"`{name}` has values that f16 cannot hold", blame="input", hint="give `--type bf16`")


def _encoded(name: str, weight: Weight, kind: GGMLQuantizationType) -> Any:
    row_length = weight.shape[-1]
    rows = weight.load().reshape(-1, row_length)
    encoded = np.empty(quants.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    step = max(1, _VALUES_AT_ONCE // row_length)
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step].float().contiguous()
        if kind == GGMLQuantizationType.F16:
            require_f16(name, chunk)
        encoded[start : start + step] = quants.quantize(chunk.numpy(), kind).view(np.uint8)
    return encoded


def read(path: Path) -> Weights:
    """Lists a GGUF file's tensors. Each is mapped and dequantized only when it is loaded."""

    def decoded(offset: int, shape: tuple[int, ...], stored: Any, kind: GGMLQuantizationType) -> torch.Tensor:
        return torch.tensor(quants.dequantize(np.memmap(path, stored, "r", offset, shape), kind))

    return {
        each.name: Weight(
            tuple(reversed(each.shape.tolist())),
            torch.float32,
            partial(decoded, each.data_offset, each.data.shape, each.data.dtype, each.tensor_type),
        )
        for each in GGUFReader(path).tensors
    }
