"""GPUs that are not here, as torch would describe them."""

from types import SimpleNamespace

import pytest
import torch

from trainready_runtime.backends.base import Sampling
from trainready_runtime.backends.engine import generation
from trainready_runtime.core.devices import architecture, has_bf16
from trainready_runtime.core.errors import Failure, as_failure
from trainready_runtime.verify.compare import poisoned_memory
from trainready_runtime.verify.device import check_architecture, check_placement, visible_devices

GPU = torch.device("cuda", 0)


@pytest.fixture
def radeon(monkeypatch):
    gpu = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.delenv("HSA_OVERRIDE_GFX_VERSION", raising=False)
    monkeypatch.setattr(torch.version, "hip", "7.15.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    return gpu


def test_every_visible_gpu_is_tried(radeon):
    assert visible_devices("rocm") == [GPU, torch.device("cuda", 1)]


def test_a_rocm_build_does_not_pass_for_cuda(radeon):
    with pytest.raises(Failure, match=r"the plan is for CUDA, but torch \S+ is a ROCm build") as caught:
        visible_devices("cuda")
    assert caught.value.blame == "build"


def test_the_right_build_without_a_gpu_is_the_machines_fault(radeon, monkeypatch):
    def init():
        raise RuntimeError("No HIP GPUs are available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
    with pytest.raises(Failure, match=r'sees no GPU; .*HIP_VISIBLE_DEVICES="-1".*No HIP GPUs') as caught:
        visible_devices("rocm")
    assert caught.value.blame == "machine"


def test_an_integrated_gpu_in_the_planned_ones_place_is_named(radeon):
    assert architecture(GPU) == "gfx942"
    check_architecture(GPU, ["gfx942"])
    radeon.gcnArchName = "gfx1036"
    with pytest.raises(Failure, match="the plan is for gfx1100, but torch computes on gfx1036"):
        check_architecture(GPU, ["gfx1100"])


@pytest.mark.parametrize(("override", "posed"), [("10.3.0", "gfx1030"), ("9.0.10", "gfx90a")])
def test_an_override_excuses_only_the_architecture_that_it_names(radeon, monkeypatch, override, posed):
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", override)
    with pytest.raises(Failure):
        check_architecture(GPU, ["gfx1032"])
    radeon.gcnArchName = posed
    check_architecture(GPU, ["gfx1032"])


@pytest.mark.parametrize(("major", "expected"), [(7, False), (8, True)])
def test_an_nvidia_gpu_that_only_emulates_bf16_has_none(monkeypatch, major, expected):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=major))
    assert has_bf16(GPU) is expected


@pytest.mark.parametrize(
    ("avx512", "native", "expected"), [(True, False, False), (True, True, True), (False, False, True)]
)
def test_a_cpu_that_only_emulates_bf16_has_none(monkeypatch, avx512, native, expected):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True, raising=False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_supported", lambda: avx512)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert has_bf16(torch.device("cpu")) is expected


def test_a_tensor_left_on_the_cpu_is_named():
    with pytest.raises(Failure, match="the loss is on cpu, and should be on cuda:0"):
        check_placement({"the loss": torch.ones(())}, GPU)


def test_poisoned_memory_holds_no_earlier_result():
    with poisoned_memory():
        assert torch.empty_like(torch.ones(1000, dtype=torch.bfloat16)).isnan().all()


@pytest.mark.parametrize(
    ("error", "blame"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), "machine"),
        (MemoryError(), "machine"),
        (RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"), "machine"),
        (RuntimeError("Found no NVIDIA driver on your system"), "machine"),
        (OSError(28, "No space left on device"), "machine"),
        (RuntimeError("HIP error: invalid device function"), "build"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "build"),
    ],
)
def test_blame(error, blame):
    assert as_failure(error).blame == blame


@pytest.mark.parametrize(
    ("hip", "integrated", "allowed"), [(None, False, True), ("7.16", False, False), (None, True, False)]
)
def test_generation_captures_graphs_only_where_training_does(monkeypatch, hip, integrated, allowed):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=integrated)
    )
    captured = []
    monkeypatch.setattr(generation, "_captured", lambda step: captured.append(step) or step)
    monkeypatch.setattr(
        generation,
        "_Decoder",
        lambda *_: SimpleNamespace(step=list, read_side_inputs=list, tokens=torch.ones(1), capturable=True),
    )
    monkeypatch.setattr(torch, "tensor", lambda values, device: torch.as_tensor(values))
    compute = SimpleNamespace(device=torch.device("cuda"))
    engine = SimpleNamespace(compute=compute)

    assert generation.generate(engine, [[1]], Sampling(3, 1.0, (0,))) == [[1, 1, 1]]
    assert bool(captured) == allowed
