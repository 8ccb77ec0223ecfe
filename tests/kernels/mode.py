"""What executes the kernels in this run: a GPU, the AMD emulator, or else Triton's interpreter."""

from tests.support.triton_mode import DEVICE, EMULATED_GPU

INTERPRETED = DEVICE == "cpu" and not EMULATED_GPU
