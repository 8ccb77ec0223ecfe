"""Patches one PEFT model so that the engine computes it, and undoes that.

Only that model's own modules are patched, and no class. A call that the engine cannot compute exactly goes to
the original method, which still works, since the modules keep their weights.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from trainready_runtime.accelerate import sampling
from trainready_runtime.accelerate.checks import check_family, checked_spec
from trainready_runtime.accelerate.inputs import NeedsTransformers, pack_inputs
from trainready_runtime.accelerate.runner import Adapter, Options, Runner
from trainready_runtime.accelerate.shadow import unshare
from trainready_runtime.accelerate.trl_head import TrlHead
from trainready_runtime.backends.base import Head, Sampling, head_losses
from trainready_runtime.core.devices import release_memory

_ATTRIBUTE = "_trainready"  # of an accelerated model
_TRL_ARGUMENTS = ("fused_lm_head", "support_ids", "score_ids", "router_aux_loss_coef")
_NEEDS_LOGITS = ("shift_labels", "logits_to_keep", "support_ids", "score_ids")

Method = Callable[..., Any]


def accelerate(model: Any, options: Options) -> None:
    """Patches the model. The engine is built at the first call, since a trainer may still move the model."""
    checked_spec(model)
    check_family(model)
    restore(model)
    Acceleration(model, options).apply()


def restore(model: Any) -> None:
    """Undoes `accelerate`, if the model is accelerated."""
    if acceleration := vars(model).get(_ATTRIBUTE):
        acceleration.restore()


class _DecoderOutput(BaseModelOutputWithPast):
    """Has None for the fields that some families add, such as `rope_deltas` and `router_logits`."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class _Patch(NamedTuple):
    ours: Method
    replaced: Method | None  # an earlier patch of the same module


class Acceleration:
    """The patches on one model, and its engine."""

    def __init__(self, model: Any, options: Options) -> None:
        self.model, self.causal_lm, self.options = model, model.get_base_model(), options
        self.runner: Runner | None = None
        self._active = False
        self._warned: set[str] = set()
        self._patches: dict[tuple[Any, str], _Patch] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the engine out of a copy of the model, which builds its own."""
        return vars(self) | {"runner": None}

    def apply(self) -> None:
        tuner = self.model.base_model
        # TRL replaces the causal model's `forward`, so PEFT's tuner, which calls that, is patched too.
        self._patch(tuner, "forward", self._model_forward)
        self._patch(self.causal_lm, "forward", self._model_forward)
        self._patch(self.causal_lm.base_model, "forward", self._decoder_forward)
        self._patch(self.causal_lm, "generate", self._generate)
        self._patch(self.causal_lm, "save_pretrained", self._unshare_first)
        self._patch(tuner, "merge_and_unload", self._restore_first)
        self._patch(tuner, "unload", self._restore_first)
        vars(self.model)[_ATTRIBUTE], self._active = self, True

    def restore(self) -> None:
        """Removes the patches and frees the engine. A patch that someone has wrapped only passes calls on."""
        self.runner, self._active = None, False
        vars(self.model).pop(_ATTRIBUTE, None)
        for (module, name), patch in self._patches.items():
            if vars(module).get(name) is patch.ours:
                del vars(module)[name]
                if patch.replaced:
                    vars(module)[name] = patch.replaced
        unshare(self.model)
        release_memory(self.causal_lm.device)

    def _patch(self, module: Any, name: str, handler: Method) -> None:
        original = getattr(module, name)
        ours = functools.partial(self._dispatch, handler, original)
        functools.update_wrapper(ours, original, updated=())  # `Trainer` and `generate` read the signature
        self._patches[module, name] = _Patch(ours, vars(module).get(name))
        vars(module)[name] = ours

    def _dispatch(self, handler: Method, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        return handler(original, args, kwargs) if self._active else original(*args, **kwargs)

    def _restore_first(self, original: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.restore()
        return original(*args, **kwargs)

    def _unshare_first(self, original: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Makes the frozen weights contiguous, which saving them needs. The next call builds a new engine."""
        self.runner = None
        unshare(self.model)
        return original(*args, **kwargs)

    def _model_forward(self, original: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Computes a training loss without the full logits. Other calls go on, to the patched decoder."""
        arguments = _by_name(self.causal_lm, args, kwargs)
        if arguments.get("labels") is None:
            return original(*args, **kwargs)
        if arguments.get("use_cache") is None:
            arguments["use_cache"] = False
        try:
            output = self._loss(arguments)
        except NeedsTransformers as reason:
            self._warn_of_slow_path(reason)
            with self._bypassing():
                return original(*args, **kwargs)
        return original(**arguments) if output is None else output

    def _loss(self, arguments: dict[str, Any]) -> Any:
        """Returns the model's output, or None where its own head has to compute that."""
        own = {name: value for name, value in arguments.items() if name not in _TRL_ARGUMENTS}
        inputs = pack_inputs(own, self.causal_lm.config.get_text_config())
        if any(torch.is_tensor(arguments.get(name)) or arguments.get(name) for name in _NEEDS_LOGITS):
            return None
        inputs = inputs.with_labels(arguments["labels"])
        trl_head = self._trl_head() if arguments.get("fused_lm_head") else None
        has_own_head = arguments.get("fused_lm_head") or hasattr(self.causal_lm, "_loss_function")
        # Evaluation may want the logits. TRL's never does, and its reference must round as its policy does.
        wants_only_loss = torch.is_grad_enabled() and not has_own_head
        if not len(inputs.batch.targets) or not (trl_head or wants_only_loss):
            return None

        runner, adapter = self._prepare(inputs.batch.lengths)
        hidden, engine = runner.hidden_states(inputs, adapter, for_logits=False), runner.engine
        count = arguments.get("num_items_in_batch")
        count = len(hidden) if count is None else count
        with torch.autocast(hidden.device.type, enabled=False):
            if trl_head:
                return trl_head(engine, hidden, inputs, count)
            loss = head_losses(
                Head.of(engine.spec),
                engine.operations,
                hidden,
                inputs.batch.targets.to(hidden.device, non_blocking=hidden.is_cuda),
                per_token=False,
                temperature=1.0,
                chunk_rows=engine.plan.loss_rows,
            )
        return CausalLMOutputWithPast(loss=loss / count)

    def _trl_head(self) -> TrlHead | None:
        """Finds TRL's head, which was added either after our patch or before it."""
        outermost, patch = self.causal_lm.forward, self._patches[self.causal_lm, "forward"]
        return TrlHead.of(patch.replaced if outermost is patch.ours else outermost)

    def _decoder_forward(self, original: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns the last hidden states, with zeros for padding."""
        arguments = _by_name(self.causal_lm.base_model, args, kwargs)
        config = self.causal_lm.config.get_text_config()
        if arguments.get("use_cache") is None and not torch.is_grad_enabled():
            arguments["use_cache"] = getattr(config, "use_cache", False)  # the caller may be decoding
        try:
            inputs = pack_inputs(arguments, config)
            runner, adapter = self._prepare(inputs.batch.lengths)
        except NeedsTransformers as reason:
            self._warn_of_slow_path(reason)
            return original(*args, **kwargs)
        hidden = runner.hidden_states(inputs, adapter, for_logits=True)
        dtype = self.causal_lm.get_output_embeddings().weight.dtype
        return _DecoderOutput(last_hidden_state=inputs.unpacked(hidden.to(dtype)))

    def _generate(self, original: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def sample(prompts: list[list[int]], options: Sampling) -> list[list[int]]:
            runner, adapter = self._prepare(())
            if not adapter.parameters:
                raise NeedsTransformers("the adapters are disabled")
            return runner.generate(prompts, options, adapter)

        if sampling.may_be_plain(args, kwargs):
            with suppress(NeedsTransformers):
                return original(*args, **kwargs, custom_generate=sampling.decoding_loop(sample))
        return original(*args, **kwargs)

    def _prepare(self, lengths: Sequence[int]) -> tuple[Runner, Adapter]:
        """Returns the engine's runner and the active adapter. Builds the engine anew if the model changed."""
        if self.runner and self.runner.is_current():
            adapter = self.runner.active_adapter()
            if adapter.layout == self.runner.layout:
                return self.runner, adapter
            if not adapter.trains:
                raise NeedsTransformers("this adapter's layout differs from the trained one's")
        self.runner = None
        with torch.inference_mode(False):  # the engine's tensors must be usable in training later
            self.runner = Runner(self.model, self.options, lengths)
        device_type = self.runner.compute.device.type
        if self.runner.compute.dtype == torch.float32 and torch.is_autocast_enabled(device_type):
            self._warn("the weights are in fp32, and the engine ignores autocast; load them in 16 bits")
        return self.runner, self.runner.active_adapter()

    @contextmanager
    def _bypassing(self) -> Iterator[None]:
        self._active = False
        try:
            yield
        finally:
            self._active = True

    def _warn_of_slow_path(self, reason: NeedsTransformers) -> None:
        if torch.is_grad_enabled():
            self._warn(f"this call runs transformers' own code, which is slower, because {reason}")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"trainready: {message}", stacklevel=2)


def _by_name(module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns all the arguments of a call of `module` as keyword arguments."""
    names = list(inspect.signature(type(module).forward).parameters)[1:] if args else []
    return dict(zip(names, args, strict=False)) | kwargs
