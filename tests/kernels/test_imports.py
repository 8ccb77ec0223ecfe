import os
import subprocess
import sys

import pytest


def run_python(code):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False
    )


@pytest.mark.slow
def test_the_references_work_without_triton():
    result = run_python(
        "import sys; sys.modules['triton'] = None\n"
        "import torch, trainready_kernels\n"
        "operations = trainready_kernels.reference_operations()\n"
        "print(operations.rms_norm(torch.ones(2), torch.ones(2), 3.0).tolist())"
    )
    assert result.stdout == "[0.5, 0.5]\n", result.stderr


@pytest.mark.slow
def test_compiled_kernels_say_what_cpu_tensors_need():
    pytest.importorskip("triton")
    result = run_python(
        "import torch, trainready_kernels\n"
        "trainready_kernels.triton_operations().swiglu(torch.ones(2), torch.ones(2))"
    )
    assert "ValueError: the Triton kernels take CPU tensors only if TRITON_INTERPRET=1" in result.stderr
