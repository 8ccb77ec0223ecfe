"""Runs the engine on behalf of a PEFT model, and returns the adapters' gradients through autograd."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import Identity

from trainready_kernels.adapters import LoraOps
from trainready_runtime.accelerate.checks import CannotAccelerate, checked_spec
from trainready_runtime.accelerate.inputs import NeedsTransformers, PackedInputs
from trainready_runtime.accelerate.shadow import ENGINE_ADAPTER, Shadow
from trainready_runtime.backends.base import Sampling
from trainready_runtime.backends.engine.autotune import choose_lora_ops
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.backends.engine.planner import plan_engine
from trainready_runtime.backends.memory import MemoryPlan, Workload
from trainready_runtime.core import devices
from trainready_runtime.core.devices import Compute
from trainready_runtime.core.protocol import Feature
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.models.quantization import stored_quantization
from trainready_runtime.models.spec import Layer, ModelSpec
from trainready_runtime.ops.attention_autotune import choose_attention
from trainready_runtime.ops.operations import choose_operations
from trainready_runtime.train.distributed import World
from trainready_runtime.train.memory_planner import describe_model, measure_budget

# For each trained parameter: AdamW's moments, and the engine's own value, gradient and returned gradient.
_EXTRA_BYTES = 8 + 12
_LOGIT_BYTES = 14  # a 16-bit logit, and its fp32 copy, log-probability and gradient

_LayerLayout = tuple[int, float, bool] | None


@dataclass(frozen=True)
class Options:
    max_memory: int | None = None
    recompute: bool | None = None  # gradient checkpointing; None leaves it to the planner
    disabled: Mapping[Feature, str] = field(default_factory=dict)  # features that failed verification


@dataclass(frozen=True)
class Adapter:
    """The state of the user's LoRA layers during one call."""

    parameters: list[Tensor]  # each layer's A and B; empty while the adapters are disabled
    layout: list[_LayerLayout]  # adapters with equal layouts differ only in their values

    @property
    def trains(self) -> bool:
        return torch.is_grad_enabled() and any(each.requires_grad for each in self.parameters)


class Runner:
    """An engine that was built for the model as it is now: its device, its dtype and its adapter's layout."""

    def __init__(self, model: Any, options: Options, lengths: Sequence[int]) -> None:
        """`lengths` are those of the first batch's examples. Attention is tuned to them if all are equal."""
        spec, base = checked_spec(model), model.get_base_model()
        self.options, self._embedding = options, spec.embedding
        self._layers = _lora_layers(spec)
        (name,) = model.active_adapters
        self.layout = [_layout(layer, name) for layer in self._layers]

        self.compute = Compute(base.device, _compute_dtype(spec), "fused_attention" not in options.disabled)
        shadow = Shadow(model, name)
        mirrors: dict[Any, Any] = {user: ours for ours, user in shadow.originals.items()}
        self._copies: list[Tensor] = [
            factor[ENGINE_ADAPTER].weight
            for layer in self._layers
            if layer in mirrors
            for factor in (mirrors[layer].lora_A, mirrors[layer].lora_B)
        ]
        with devices.forked_rng(self.compute.device), self._engine_state():
            self._build_engine(model, spec, shadow, lengths)

        self._frozen = [
            (module, name)
            for module in shadow.originals.values()
            for name, _ in module.named_parameters(recurse=False)
        ]
        self._fingerprint = self._frozen_fingerprint()
        self._plans: dict[tuple[int, bool], MemoryPlan] = {}
        self._loaded: Adapter | None = None
        self._awaiting_backward: weakref.WeakSet[_Pass] = weakref.WeakSet()

    def _build_engine(self, model: Any, spec: ModelSpec, shadow: Shadow, lengths: Sequence[int]) -> None:
        compute, device, disabled = self.compute, self.compute.device, self.options.disabled
        operations = choose_operations(device, disabled)
        common_length = lengths[0] if len(set(lengths)) == 1 else None
        attention = choose_attention(
            compute,
            spec.head_shapes,
            common_length,
            triton="triton" not in disabled,
            window=spec.window,
            always_windowed=spec.always_windowed,
        )
        budget = measure_budget(
            compute,
            World(device),
            self.options.max_memory,
            unified=devices.has_unified_memory(device),
            attention=attention,
        )
        # The model is in memory already, and so may be other things, such as a reward model.
        held = (
            budget.used if device.type == "cpu" else torch.get_device_module(device).memory_allocated(device)
        )
        self._budget = replace(budget, used=max(held - sum(each.nbytes for each in model.parameters()), 0))

        ranks_and_scales = {layout[:2] for layout in self.layout if layout}
        self._work = Workload(
            **describe_model(model.get_base_model(), sum(each.numel() for each in self._copies)),
            longest=0,
            step_tokens=0,
            spec=spec,
            itemsize=compute.dtype.itemsize,
            rank=max((rank for rank, _ in ranks_and_scales), default=0),
            four_bit=stored_quantization(model.config) == "4-bit",
            optimizer_bytes=_EXTRA_BYTES,
            triton=device.type != "cpu" and "triton" not in disabled,
            repetitive=True,  # allows CUDA graphs, which are captured only once a shape does repeat
            resident_weights=True,
        )
        lora_ops = LoraOps(operations.passes)
        if len(ranks_and_scales) == 1:  # as the fused kernels assume
            lora_ops = choose_lora_ops(compute, operations.passes, self._work)

        def share(layer: Layer) -> None:
            shadow.share([part for block in layer.blocks for part in block.parts], layer.module.modules())

        self.engine = Engine(
            shadow.model,
            compute,
            operations,
            attention,
            MemoryPlan(),
            lora_ops=lora_ops,
            on_layer_loaded=share,
        )
        shadow.share(self.engine.spec.outer_parts, shadow.model.modules())
        devices.release_memory(device)

    def is_current(self) -> bool:
        """Returns whether the frozen weights are unchanged. `model.to()` and resizing replace them."""
        return self._frozen_fingerprint() == self._fingerprint

    def _frozen_fingerprint(self) -> list[object]:
        parameters = (module._parameters[name] for module, name in self._frozen)
        return [(each.data_ptr(), each._version, each.requires_grad) for each in parameters]

    def active_adapter(self) -> Adapter:
        """Reads which adapter PEFT would apply now."""
        states = {(layer.disable_adapters, *layer.active_adapters) for layer in self._layers}
        if len(states) != 1 or len(next(iter(states))) != 2:
            raise NeedsTransformers("several adapters are active")
        if any(layer.merged_adapters for layer in self._layers):
            raise NeedsTransformers("the adapter is merged")
        if any(layer._forward_pre_hooks or layer._forward_hooks for layer in self._layers):
            raise NeedsTransformers("a LoRA layer has a hook, as `adapter_names` adds")
        disabled, name = states.pop()
        if disabled:
            return Adapter([], self.layout)
        adapted = [layer for layer in self._layers if name in layer.r]
        parameters = [factor[name].weight for each in adapted for factor in (each.lora_A, each.lora_B)]
        return Adapter(parameters, [_layout(layer, name) for layer in self._layers])

    def hidden_states(self, inputs: PackedInputs, adapter: Adapter, *, for_logits: bool) -> Tensor:
        """Returns the head's input for `inputs.outputs`. `for_logits` leaves memory for the full logits."""
        device = self.compute.device
        if inputs.input_ids.device not in (device, torch.device("cpu")):
            hint = "`DataParallel` does not work: start one process for each GPU, or make only one visible"
            raise CannotAccelerate(f"it is on {device}, and its input on {inputs.input_ids.device}", hint)
        with torch.no_grad():  # through the user's module, since NEFTune adds its noise in a hook
            embeds = self._embedding(inputs.input_ids.to(device)).flatten(0, 1)
            embeds = embeds[inputs.real.to(device, non_blocking=device.type == "cuda")]
        if not adapter.trains:
            with torch.no_grad():
                return self._forward(inputs, embeds, adapter)

        plan = self._plan(inputs.input_ids.numel() if for_logits else len(embeds), for_logits)
        if plan is not self.engine.plan:
            self.engine.arrange(plan)
        if self._awaiting_backward:  # a CUDA graph has memory for the activations of only one pass
            self.engine.graphs.clear()
        with torch.enable_grad():
            current = _Pass(self, adapter, self._forward(inputs, embeds, adapter))
        self._awaiting_backward.add(current)
        return cast(Tensor, _Differentiable.apply(current, *adapter.parameters))  # type: ignore[no-untyped-call]

    def backward(self, current: _Pass, grad: Tensor) -> Sequence[Tensor]:
        """Returns the gradients of the pass's adapter."""
        if current not in self._awaiting_backward:
            raise RuntimeError(
                "an accelerated model frees its activations during the backward pass, so `retain_graph` does "
                "not work: sum the losses and call `backward` once"
            )
        self._awaiting_backward.remove(current)
        if self._loaded is not current.adapter:  # such as a reference adapter, which ran in between
            self._load(current.adapter)
        gradients = [cast(Tensor, each.grad) for each in self._copies]
        torch._foreach_zero_(gradients)
        with self._engine_state():
            torch.autograd.backward(current.hidden, grad)
        del current.hidden
        return torch._foreach_mul(gradients, 1.0)  # copies

    def generate(self, prompts: list[list[int]], sampling: Sampling, adapter: Adapter) -> list[list[int]]:
        self._load(adapter)
        self.engine.graphs.clear()  # its memory is needed for the cache
        with self._engine_state():
            return self.engine.generate(prompts, sampling)

    def _forward(self, inputs: PackedInputs, embeds: Tensor, adapter: Adapter) -> Tensor:
        enabled = bool(adapter.parameters)
        if enabled:
            self._load(adapter)
        with self._engine_state():
            return self.engine.hidden_states(inputs.batch, adapters=enabled, inputs_embeds=embeds)

    def _load(self, adapter: Adapter) -> None:
        """Copies the adapter into the engine.

        Every pass does so. A parameter's version would not show all updates: bitsandbytes' optimizers and
        writes through `.data` leave it unchanged.
        """
        with torch.no_grad():
            torch._foreach_copy_(self._copies, adapter.parameters)
        self.engine.updated()
        self._loaded = adapter

    def _plan(self, tokens: int, for_logits: bool) -> MemoryPlan:
        """Returns the plan for a pass. Sizes are rounded up by at most an eighth, so that plans repeat."""
        step = max(64, 2 ** tokens.bit_length() // 16)
        tokens = -(-tokens // step) * step
        if (tokens, for_logits) not in self._plans:
            logit_bytes = _LOGIT_BYTES * tokens * self._work.vocabulary if for_logits else 0
            budget = replace(self._budget, used=self._budget.used + logit_bytes)
            work = replace(self._work, longest=tokens, step_tokens=tokens)
            self._plans[tokens, for_logits] = plan_engine(work, budget, tokens, self.options.recompute)
        return self._plans[tokens, for_logits]

    @contextmanager
    def _engine_state(self) -> Iterator[None]:
        """Sets torch up as the engine expects it, and afterwards as the caller had it."""
        with torch.autocast(self.compute.device.type, enabled=False), devices.without_cudnn_attention():
            yield


@dataclass(eq=False)
class _Pass:
    """A forward pass that waits for its backward pass."""

    runner: Runner
    adapter: Adapter
    hidden: Tensor  # the end of the engine's own graph


class _Differentiable(torch.autograd.Function):
    """Makes a pass's output a function of the user's parameters, so that DDP and hooks see the gradients."""

    @staticmethod
    def forward(ctx: Any, current: _Pass, *parameters: Tensor) -> Tensor:
        ctx.current = current
        return current.hidden.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.current.runner.backward(ctx.current, grad)


def _lora_layers(spec: ModelSpec) -> list[Any]:
    """Lists the LoRA layers that text passes through, and so not those of a vision tower."""
    modules: list[Any] = [module for layer in spec.layers for module in layer.module.modules()]
    modules += [target for part in spec.outer_parts for target in part.lora_targets()]
    return [module for module in modules if isinstance(module, LoraLayer)]


def _layout(layer: Any, name: str) -> _LayerLayout:
    """Returns an adapter's rank and scale in a layer, and whether it is plain LoRA."""
    if name not in layer.r:
        return None
    has_dropout = not isinstance(layer.lora_dropout[name], Identity) and layer.lora_dropout[name].p > 0
    is_plain = not (has_dropout or name in layer.lora_variant or layer.lora_bias[name])
    return layer.r[name], layer.scaling[name], is_plain


def _compute_dtype(spec: ModelSpec) -> torch.dtype:
    """Returns the dtype of the linear layers. For 4-bit ones it is the model's, or their `compute_dtype`."""
    layer = next(part for part in spec.parts if isinstance(part, Projection)).layers[0]
    if getattr(layer.weight, "quant_state", None) is None:
        return cast(torch.dtype, layer.weight.dtype)
    dtype: torch.dtype = spec.embedding.weight.dtype
    # `prepare_model_for_kbit_training` casts all the other weights to fp32.
    return (layer.compute_dtype or dtype) if dtype == torch.float32 else dtype
