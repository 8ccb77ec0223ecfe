"""Multi-GPU training: the process group that torchrun started, DDP's all-reduce, and FSDP."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from trainready_runtime.core.devices import Compute, torch_device
from trainready_runtime.core.errors import Failure, as_failure
from trainready_runtime.core.protocol import Device

_TIMEOUT = timedelta(hours=2)  # one machine may still be downloading the model
_BUCKET_ELEMENTS = 2**24

T = TypeVar("T")


class SharedFailure(Failure):
    """A failure that all ranks raise at the same point, so collectives still work after it."""


@dataclass(frozen=True)
class World:
    """This process's device and its place among the ranks."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # the number of ranks on this machine

    @classmethod
    def join(cls, backend: Device) -> World:
        """Joins the process group that torchrun's variables describe, if any."""
        device = torch_device(backend, int(os.environ.get("LOCAL_RANK", "0")))
        if device.type in ("cuda", "xpu"):
            torch.get_device_module(device).set_device(device)
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return cls(device)
        distributed.init_process_group(
            distributed.Backend.default_device_backend_map[device.type], timeout=_TIMEOUT
        )
        return cls(
            device, distributed.get_rank(), distributed.get_world_size(), int(os.environ["LOCAL_WORLD_SIZE"])
        )

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's `value`, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def together(self, work: Callable[[], T]) -> T:
        """Runs `work`, and raises on all ranks if it fails on any. `work` must not use collectives."""
        if self.size == 1:
            return work()
        own_failure = None
        try:
            result = work()
        except Exception as error:
            traceback.print_exc()
            own_failure = as_failure(error)
        for rank, failure in enumerate(self.gather(own_failure)):
            if failure:
                raise SharedFailure(
                    f"in process {rank}, {failure.cause}", blame=failure.blame, hint=failure.hint
                )
        return result

    def sum(self, values: dict[str, float]) -> dict[str, float]:
        """Sums each value over the ranks. A name that a rank lacks counts as 0 there."""
        totals: dict[str, float] = {}
        for rank_values in self.gather(values):
            for name, value in rank_values.items():
                totals[name] = totals.get(name, 0) + value
        return totals

    def sum_gradients(self, gradients: Sequence[Tensor]) -> None:
        """All-reduces the gradients in buckets.

        It runs once a step, not during the backward pass, so a rank that runs out of memory can retry while
        the others wait.
        """
        if self.size == 1:
            return
        buckets: list[list[Tensor]] = []
        filled = _BUCKET_ELEMENTS
        for gradient in gradients:
            filled += gradient.numel()
            if filled > _BUCKET_ELEMENTS:
                buckets.append([])
                filled = gradient.numel()
            buckets[-1].append(gradient.view(-1))
        for bucket in buckets:
            flat = torch.cat(bucket) if len(bucket) > 1 else bucket[0]
            distributed.all_reduce(flat)
            torch._foreach_copy_(bucket, torch.split(flat, [len(part) for part in bucket]))


def shard(backend: Any, compute: Compute, world: World) -> None:
    """Applies FSDP2 to a model on the CPU. Layers are cast and sharded one by one, to save memory."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(compute.device.type, (world.size,))
    policy = MixedPrecisionPolicy(compute.dtype, torch.float32, cast_forward_inputs=False)
    layer_classes = set(backend.base._no_split_modules or ())
    layers = [module for module in backend.modules() if type(module).__name__ in layer_classes]
    for module in [*layers, backend]:
        for parameter in module.parameters():
            if not hasattr(parameter, "full_tensor"):
                parameter.data = parameter.data.to(
                    torch.float32 if parameter.requires_grad else compute.dtype
                )
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)


def full_tensor(tensor: Any) -> Tensor:
    """Returns the unsharded tensor. For a sharded one this is a collective, which all ranks must call."""
    gathered: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return gathered.detach()


def shard_like(parameter: Any, tensor: Tensor) -> Tensor:
    """Shards an optimizer state tensor in the same way as its parameter."""
    if not hasattr(parameter, "full_tensor") or tensor.shape != parameter.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements)
