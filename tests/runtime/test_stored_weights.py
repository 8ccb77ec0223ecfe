"""Reading a checkpoint's weights: their values, and the memory that they leave behind."""

import sys

import psutil
import pytest
import torch
from bitsandbytes.functional import quantize_4bit
from safetensors.torch import save_file

from tests.runtime.jobs import save_tiny_model
from trainready_kernels import reference_operations
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.devices import Compute
from trainready_runtime.core.settings import Settings
from trainready_runtime.models.loading import load_model
from trainready_runtime.models.lora import add_adapters
from trainready_runtime.models.mapped_pages import MappedPages
from trainready_runtime.models.weights import SINGLE, map_file, read_model
from trainready_runtime.ops.attention import Attention

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux releases the pages")


@on_linux
def test_the_engine_keeps_no_pages_of_the_weights_that_it_has_copied(tmp_path):
    file = save_tiny_model(tmp_path, intermediate_size=8192) / SINGLE
    compute = Compute(torch.device("cpu"), torch.bfloat16, fused_attention=True)
    model = add_adapters(load_model(tmp_path, compute, as_stored=True), Settings())
    Engine(model, compute, reference_operations(), Attention(), MemoryPlan())
    resident = sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(file))
    assert resident < file.stat().st_size / 10
    assert model.get_decoder().norm.weight.eq(1).all()  # a page that is still needed comes back


@on_linux
def test_a_mapped_tensor_that_was_changed_keeps_its_values(tmp_path):
    save_file({"x": torch.zeros(4096)}, tmp_path / SINGLE)
    changed = map_file(tmp_path / SINGLE)["x"].add_(1)
    MappedPages([changed]).release()
    assert changed.eq(1).all()


def test_four_bit_weights_are_read_right_where_a_block_spans_two_rows(tmp_path):
    weight = torch.randn(64, 96, generator=torch.Generator().manual_seed(0)).bfloat16()
    packed, state = quantize_4bit(weight, quant_type="nf4")
    parts = {f"w.{name}": each for name, each in state.as_dict(packed=True).items()}
    save_file({"w": packed, **parts}, tmp_path / SINGLE)
    assert (read_model(tmp_path)["w"].load() - weight).norm() < 0.125 * weight.norm()  # NF4 is off by 0.09
