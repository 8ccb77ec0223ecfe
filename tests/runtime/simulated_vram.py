"""Counts what the engine allocates for a model of full size, without a GPU.

The real engine runs on the CPU, but nothing large is computed or written, so its tensors take no RAM.
"""

import traceback
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime import KernelInterface

from trainready_kernels import launch, triton_operations
from trainready_kernels.fused_adapters import FusedLoraOps
from trainready_runtime.backends import offload
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.core.devices import Compute
from trainready_runtime.core.settings import Settings
from trainready_runtime.models import lora
from trainready_runtime.models.blocks import experts
from trainready_runtime.models.loading import meta_model
from trainready_runtime.ops import slice_softmax
from trainready_runtime.ops.batches import continued, pack

aten = torch.ops.aten
SMALL = 64  # elements; such tensors are really computed, since the engine may read them


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes, self.total, self.peak, self.where = {}, 0, 0, []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
        is_large = any(each.is_floating_point() and each.numel() > SMALL for each in tensors)
        if function.is_view or function.overloadpacket is aten.set_:
            return function(*arguments, **options)
        if function.overloadpacket is aten.zeros:
            result = aten.empty(*arguments, **options)
        elif not is_large:
            result = function(*arguments, **options)
        elif function._schema.is_mutable:
            return options.get("out", arguments[0])
        else:
            arguments, options = tree_map_only(torch.Tensor, empty_on("meta"), (arguments, options))
            options |= {"device": "meta"} if "device" in options else {}
            result = tree_map_only(torch.Tensor, empty_on("cpu"), function(*arguments, **options))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                self.note(each.untyped_storage())
        if function.overloadpacket is aten._flash_attention_backward:
            # Its fp32 sums for q, and the gradients of k and v for every query head.
            self.note_peak(4 * arguments[1].nbytes)
        return result

    def note(self, storage):
        key = id(storage)
        if key not in self.sizes:
            weakref.finalize(storage, self.forget, key)
        self.total += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key] = storage.nbytes()
        self.note_peak()

    def forget(self, key):
        self.total -= self.sizes.pop(key)

    def note_peak(self, temporary=0):
        if self.total + temporary > self.peak:
            self.peak = self.total + temporary
            self.where = [frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]


def empty_on(device):
    return lambda like: torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


@contextmanager
def counted_allocations():
    allocations, resize = Allocations(), torch.UntypedStorage.resize_

    def counted_resize(storage, size):
        resize(storage, size)
        allocations.note(storage)

    with (
        patch.object(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None),
        patch.object(launch, "_refuse_cpu", lambda _: None),  # beside a GPU, the kernels are not interpreted
        patch.object(launch, "_warp_size", lambda _: 32),
        patch.object(torch.UntypedStorage, "resize_", counted_resize),
        patch.object(offload.CopyStreams, "pages", lambda _, count: [None] * count),
        patch.object(offload.OffloadedTensors, "_pairs", lambda _: []),
        patch.object(slice_softmax, "_multiplies_into_fp32", lambda *_: True),
        patch.object(experts, "architecture", lambda _: "sm_90"),
        allocations,
    ):
        yield allocations


def simulate_step(config, plan, attention, row_tokens, *, four_bit):
    """Returns the allocations of one micro-batch of bf16 LoRA or QLoRA, with AdamW's state."""
    model = meta_model(config).to(torch.bfloat16).to_empty(device="cpu")
    model.tie_weights()
    model = lora.add_adapters(model, Settings())
    compute, operations = Compute(torch.device("cpu"), torch.bfloat16, True), triton_operations()
    batch = pack([continued([0], [0] * (row_tokens - 1))] * (plan.tokens // row_tokens))
    lora_ops = FusedLoraOps(operations.passes)
    with counted_allocations() as allocations:
        engine = Engine(model, compute, operations, attention, plan, lora_ops=lora_ops, quantize=four_bit)
        adapters = lora.trained_parameters(model).values()
        for parameter in adapters:
            allocations.note(parameter.untyped_storage())
        allocations.total += 2 * sum(parameter.nbytes for parameter in adapters)
        engine.losses(batch).backward()
    return allocations
