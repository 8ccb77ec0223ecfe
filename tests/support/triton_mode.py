"""The kernels run compiled on a GPU, and in Triton's interpreter without one."""

import importlib.util
import os

import pytest
import torch

from trainready_kernels import triton_operations

HAS_TRITON = importlib.util.find_spec("triton") is not None
EMULATED_GPU = os.environ.get("EMULATED_GPU")
# The emulator reads host memory, also on a machine that has a GPU.
DEVICE = "cuda" if torch.cuda.is_available() and not EMULATED_GPU else "cpu"


def choose_triton_mode(patch):
    patch.setenv("TRITON_INTERPRET", "1" if DEVICE == "cpu" else "0")


# Triton settles its mode at import, so the top conftest imports this, before a test module can.
# The variable is set only for that moment and for our own tests: other tests' children must not inherit it.
if HAS_TRITON:
    with pytest.MonkeyPatch.context() as during_import:
        choose_triton_mode(during_import)
        triton_operations()
        importlib.import_module("trainready_kernels.fused_adapters")
        importlib.import_module("trainready_kernels.softmax")
        importlib.import_module("trainready_kernels.window_gradient")
