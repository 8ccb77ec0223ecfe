"""Parts: the objects that own a model's weights on behalf of its blocks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from trainready_kernels import InplaceOps, reference_experts
from trainready_kernels.experts import ExpertOps
from trainready_runtime.core.devices import Compute
from trainready_runtime.ops.context import Context


class Unsupported(Exception):
    """The fast path cannot compute this model. The message completes "transformers' own code, as ..."."""


@dataclass(frozen=True)
class Loader:
    """Where and how the engine wants its weights."""

    compute: Compute
    passes: InplaceOps
    quantize: bool = False  # to 4 bits, as they are loaded
    quantize_experts: bool = False
    experts: ExpertOps = reference_experts.OPS


class Part(ABC):
    """Wraps some of transformers' modules. Making one touches no data, so it works on the meta device.

    Until `load`, a part computes with the modules themselves, as full fine-tuning needs.
    """

    @abstractmethod
    def parameters(self) -> Iterable[Parameter]:
        """Lists the parameters that this part accounts for."""

    @abstractmethod
    def load(self, loader: Loader) -> None:
        """Moves the weights to the device for the engine. The modules may be unusable afterwards."""

    def lora_targets(self) -> Iterable[Module | Parameter]:
        """Lists the linear layers and stacked expert weights whose adapters this part computes."""
        return ()

    def frozen_tensors(self) -> list[Tensor]:
        """Lists the loaded tensors that may be offloaded between passes. Each needs a storage of its own."""
        return []

    def checkpoint_views(self) -> list[tuple[Module, Tensor]]:
        """Pairs layers with the slices of `frozen_tensors` that hold their `weight` unchanged.

        These can be read from the checkpoint again. The rest of those tensors is then zero, and stale.
        """
        return []

    def device_tensors(self) -> list[Tensor]:
        """Lists the loaded weights that autograd may save, so that none is mistaken for an activation."""
        return self.frozen_tensors()

    def mark_stale(self) -> None:  # noqa: B027
        """Notes that copies of the adapters, if the part keeps any, are out of date."""

    def keeps_adapter_copies(self) -> bool:
        """Whether `refresh` has any work to do."""
        return False

    def refresh(self) -> None:  # noqa: B027
        """Updates stale copies of the adapters now, rather than at their next use."""

    def quantize_fp8(self) -> None:  # noqa: B027
        """Converts the frozen weights to FP8, if the part supports that."""


class Norm(Part):
    """RMSNorm over the last dimension. Gemma scales by `1 + weight`, which is `offset=1`."""

    def __init__(self, module: Any, eps: float, *, offset: float = 0.0) -> None:
        self.module, self.eps, self.offset = module, eps, offset
        self._loaded: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        if self._loaded is not None:
            return self._loaded
        weight: Tensor = self.module.weight
        return self.offset + weight.float() if self.offset else weight

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        return context.operations.rms_norm(x, self.weight, self.eps)

    def parameters(self) -> Iterable[Parameter]:
        return [self.module.weight]

    def load(self, loader: Loader) -> None:
        self._loaded = self.weight.detach().to(loader.compute.device, copy=True)


class Weight(Part):
    """A small frozen parameter that a mixer reads directly. It stays on the device, in its own dtype."""

    def __init__(self, module: Module, name: str = "weight") -> None:
        self.module, self.name = module, name

    @property
    def tensor(self) -> Parameter:
        parameter: Parameter = getattr(self.module, self.name)  # anew each time: FSDP swaps parameters
        return parameter

    def parameters(self) -> Iterable[Parameter]:
        return [self.tensor]

    def load(self, loader: Loader) -> None:
        self.tensor.data = self.tensor.data.to(loader.compute.device, copy=True)

    def device_tensors(self) -> list[Tensor]:
        return [self.tensor]
