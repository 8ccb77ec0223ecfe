"""Runs the checks in order: each feature is verified before the smoke fine-tune relies on it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from trainready_kernels import Operations
from trainready_runtime.core import imports
from trainready_runtime.core.devices import (
    DTYPE_NAMES,
    Compute,
    architecture,
    avoid_cudnn_attention,
    device_name,
    has_bf16,
    torch_device,
)
from trainready_runtime.core.events import Events
from trainready_runtime.core.protocol import BenchFamily, VerifyJob
from trainready_runtime.ops.operations import choose_operations
from trainready_runtime.verify import device as device_checks
from trainready_runtime.verify import four_bit, kernels
from trainready_runtime.verify.attention import check_attention, check_sliced_attention
from trainready_runtime.verify.delta_net import check_delta_net
from trainready_runtime.verify.experts import check_experts
from trainready_runtime.verify.fine_tune import FineTune
from trainready_runtime.verify.grading import Deviation, Grader
from trainready_runtime.verify.images import check_images
from trainready_runtime.verify.smoke_model import BUILT_IN, SmokeModel, real_model, tiny_llama

NO_KERNELS_HINT = "`trainready install --no-kernels` uses the PyTorch references, which are slower"


@dataclass
class SmokeTest:
    job: VerifyJob
    events: Events
    grader: Grader
    scratch: Path
    _model: SmokeModel = field(init=False)

    @property
    def device(self) -> torch.device:
        return torch_device(self.job["device"])

    def run(self) -> None:
        torch.manual_seed(0)
        self.events.facts(model=self.job["model"] or BUILT_IN, model_revision=None)
        self.grader.require("device", self._check_device)
        self.grader.device_works = partial(device_checks.still_works, self.device)
        self.grader.require("model", self._find_model)

        dtype = self._verify_dtype()
        compute = Compute(self.device, dtype, self._verify_attention(dtype))
        operations = self._verify_kernels(dtype)
        self.grader.attempt(
            "four_bit_product", "four_bit", partial(four_bit.check_matmul, self.device, dtype)
        )

        fine_tune = FineTune(self._model, compute, operations, self.events)
        hint = NO_KERNELS_HINT if self._trains_with_triton() else ""
        self.grader.require("adapter_gradients", fine_tune.check_gradients, hint=hint)
        self.grader.require("placement", fine_tune.check_placement)
        self.grader.require("training", fine_tune.check_training, hint=hint)
        self.grader.require("adapter_reload", partial(fine_tune.check_reload, self.scratch / "adapter"))
        if self.job["model"] is None and (folder := self.job.get("specimen")):
            self.grader.record("gguf_export", partial(self._write_smoke_gguf, Path(folder)))
        self.grader.attempt("four_bit_training", "four_bit", fine_tune.check_four_bit_steps)
        if self.job["model"] is None:  # the tolerance is for the built-in model's logits
            self.grader.record("generation", fine_tune.check_generation)
        self.grader.record("sliced_attention", partial(check_sliced_attention, self.device, dtype))
        self.grader.record("images", check_images)
        if family := self.job.get("bench"):
            self._benchmark(family, compute)

    def _write_smoke_gguf(self, folder: Path) -> None:
        """Exports the fine-tuned model as GGUF. llama.cpp is later verified on that file."""
        from trainready_runtime.verify.smoke_gguf import write_smoke_gguf

        with torch.random.fork_rng(devices=[]):
            write_smoke_gguf(self._model, self.scratch / "adapter", folder)

    def _benchmark(self, family: BenchFamily, compute: Compute) -> None:
        from trainready_runtime.bench.short import benchmark

        device, disabled = self.job["device"], self.grader.disabled
        results = benchmark(family, device, compute, disabled, self.scratch, self.events.progress)
        self.events.facts(benchmark=results)

    def _check_device(self) -> Deviation:
        devices = device_checks.visible_devices(self.job["device"])
        self.events.facts(
            device=self.job["device"], arch=architecture(self.device), device_name=device_name(self.device)
        )
        device_checks.check_architecture(self.device, self.job["archs"])
        return device_checks.check_arithmetic(devices)

    def _find_model(self) -> None:
        name = self.job["model"]
        self._model = (
            tiny_llama(self.scratch / "model") if name is None else real_model(name, self.events.progress)
        )
        self.events.facts(model_revision=self._model.files.revision)

    def _verify_dtype(self) -> torch.dtype:
        if not has_bf16(self.device):
            self.grader.disable("bf16", "this device has no fast bf16")
        self.grader.attempt("bf16", "bf16", partial(device_checks.check_bf16, self.device))
        fallback = torch.float32 if self.device.type == "cpu" else torch.float16
        dtype = torch.bfloat16 if self.grader.is_on("bf16") else fallback
        self.events.facts(dtype=DTYPE_NAMES[dtype])
        return dtype

    def _verify_attention(self, dtype: torch.dtype) -> bool:
        avoid_cudnn_attention()
        self.grader.attempt("attention", "fused_attention", partial(check_attention, self.device, dtype))
        fused = self.grader.is_on("fused_attention")
        self.events.facts(attention="fused" if fused else "math")
        return fused

    def _verify_kernels(self, dtype: torch.dtype) -> Operations:
        if self.device.type == "mps":
            self.grader.disable("triton", "Triton does not support Apple GPUs")
        self.grader.attempt("triton_import", "triton", self._import_triton)
        if self.grader.is_on("triton"):
            self.events.facts(kernels="interpreter" if self.device.type == "cpu" else "triton")
        for name in kernels.CASES:
            check = partial(kernels.check_kernel, name, self.device, dtype)
            self.grader.attempt(name, "triton", check, wrong_is_fatal=True, hint=NO_KERNELS_HINT)
        if not self.grader.is_on("triton"):
            self.events.facts(kernels="reference")
            self.grader.disable("delta_net", self.grader.disabled["triton"])
            self.grader.disable("experts", self.grader.disabled["triton"])
        self.grader.attempt("delta_net", "delta_net", partial(check_delta_net, self.device, dtype))
        self.grader.attempt("experts", "experts", partial(check_experts, self.device, dtype))
        return choose_operations(self.device, self.grader.disabled)

    def _trains_with_triton(self) -> bool:
        return self.device.type != "cpu" and self.grader.is_on("triton")

    def _import_triton(self) -> None:
        imports.import_optional("triton")
        self.events.facts(versions=imports.versions())
