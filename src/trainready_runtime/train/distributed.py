"""The processes that train together, as torchrun started them."""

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

_PATIENCE = timedelta(hours=2)  # one machine may still be downloading the model
_BUCKET_ELEMENTS = 2**24

T = TypeVar("T")


class SharedFailure(Failure):
    """Every process raises it at the same point, so they can still talk to each other."""


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    neighbours: int = 1  # the processes on this machine

    @classmethod
    def join(cls, backend: Device) -> World:
        device = torch_device(backend, int(os.environ.get("LOCAL_RANK", "0")))
        if device.type in ("cuda", "xpu"):
            torch.get_device_module(device).set_device(device)
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return cls(device)
        distributed.init_process_group(
            distributed.Backend.default_device_backend_map[device.type], timeout=_PATIENCE
        )
        return cls(
            device, distributed.get_rank(), distributed.get_world_size(), int(os.environ["LOCAL_WORLD_SIZE"])
        )

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def together(self, work: Callable[[], T]) -> T:
        """Where it fails in one process, it fails in all. `work` must not itself wait for the others."""
        if self.size == 1:
            return work()
        own = None
        try:
            result = work()
        except Exception as error:
            traceback.print_exc()
            own = as_failure(error)
        for rank, failure in enumerate(self.gather(own)):
            if failure:
                raise SharedFailure(
                    f"in process {rank}, {failure.cause}", blame=failure.blame, hint=failure.hint
                )
        return result

    def sum(self, figures: dict[str, float]) -> dict[str, float]:
        every = self.gather(figures)
        return {
            name: sum(each.get(name, 0) for each in every)
            for name in dict.fromkeys(n for each in every for n in each)
        }

    def sum_gradients(self, gradients: Sequence[Tensor]) -> None:
        """Once a step, so a process that runs out of memory can try again while the others wait."""
        if self.size == 1:
            return
        buckets: list[list[Tensor]] = []
        filled = _BUCKET_ELEMENTS
        for gradient in gradients:
            if (filled := filled + gradient.numel()) > _BUCKET_ELEMENTS:
                buckets.append([])
                filled = gradient.numel()
            buckets[-1].append(gradient.view(-1))
        for bucket in buckets:
            flat = torch.cat(bucket) if len(bucket) > 1 else bucket[0]
            distributed.all_reduce(flat)
            torch._foreach_copy_(bucket, torch.split(flat, [len(part) for part in bucket]))


def shard(network: Any, compute: Compute, world: World) -> None:
    """FSDP2. The model comes on the CPU, and each layer is widened and divided before the next is touched."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(compute.device.type, (world.size,))
    policy = MixedPrecisionPolicy(compute.dtype, torch.float32, cast_forward_inputs=False)
    kinds = set(network.base._no_split_modules or ())
    for module in [*(module for module in network.modules() if type(module).__name__ in kinds), network]:
        for parameter in module.parameters():
            if not hasattr(parameter, "full_tensor"):
                parameter.data = parameter.data.to(
                    torch.float32 if parameter.requires_grad else compute.dtype
                )
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)


def whole(tensor: Any) -> Tensor:
    """Of a sharded tensor, every process must ask."""
    gathered: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return gathered.detach()


def shard_like(parameter: Any, tensor: Tensor) -> Tensor:
    if not hasattr(parameter, "full_tensor") or tensor.shape != parameter.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements)
