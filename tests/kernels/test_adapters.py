"""The thin products, plain and fused, against autograd on the formula in fp64."""

import pytest
import torch
from transformers import LlamaConfig

from tests.kernels import exact
from tests.kernels.exact import TOLERANCE, assert_close
from tests.kernels.mode import INTERPRETED
from tests.support.triton_mode import DEVICE
from trainready_kernels import reference_operations
from trainready_kernels.adapters import LoraOps
from trainready_runtime.backends.engine import autotune
from trainready_runtime.backends.engine.autotune import Mlp
from trainready_runtime.backends.memory import Workload
from trainready_runtime.core.devices import Compute
from trainready_runtime.models.families import describe
from trainready_runtime.models.loading import meta_model
from trainready_runtime.train.memory_planner import describe_model

# The interpreter cannot multiply matrices in bf16.
DTYPES = [torch.float16] if INTERPRETED else [torch.float16, torch.bfloat16]


@pytest.fixture
def fused_adapters(kernels):
    from trainready_kernels import fused_adapters

    return fused_adapters


@pytest.fixture(params=["fused", "plain"])
def products(request):
    if request.param == "plain":
        return LoraOps(reference_operations().passes)
    return request.getfixturevalue("fused_adapters").FusedLoraOps(request.getfixturevalue("kernels").passes)


def expected_of(mlp):
    """In the order of `Mlp.run`."""
    first, second, width = mlp.in_proj, mlp.out_proj, mlp.grad.shape[1]
    gate_up = mlp.gate_up[:, : 2 * width].double().requires_grad_()
    mixed = exact.swiglu(*gate_up.chunk(2, 1), mlp.activation)
    (grad_gate_up,) = torch.autograd.grad(mixed, gate_up, mlp.grad.double())
    low, grad_out = mixed @ second.a.double().T, mlp.grad_out[:, : len(second.b)].double()
    grad_xa, grad_first_low = grad_out @ second.b.double(), grad_gate_up @ first.b.double()
    a_grad = second.a_grad + second.scale * grad_xa[:, : len(second.a_grad)].T @ mixed
    b_grads = [
        total + grad[:, rows].T @ own_low[:, columns].double()
        for adapters, grad, own_low in ((first, grad_gate_up, mlp.xa), (second, grad_out, low))
        for total, rows, columns in adapters.b_grads
    ]
    whole = torch.cat([grad_gate_up, grad_first_low], 1)
    return [mixed, low, grad_xa, a_grad, whole, grad_first_low, *b_grads]


@pytest.mark.slow
@pytest.mark.parametrize("kind", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "hidden", "width", "rank", "activation"),
    [(1, 8, 8, 8, "gelu"), (300, 72, 136, 16, "silu"), (33, 200, 520, 24, "gelu_pytorch_tanh")],
)
def test_all_between_an_mlps_large_products(products, kind, rows, hidden, width, rank, activation):
    mlp = Mlp(Compute(torch.device(DEVICE), kind, True), hidden, width, rank, activation, rows)
    expected = expected_of(mlp)
    for actual, wanted in zip(mlp.run(products), expected, strict=True):
        assert_close(actual, wanted, TOLERANCE[kind])


@pytest.mark.parametrize("kind", DTYPES, ids=str)
def test_a_copy_lora_down(products, kind):
    mlp = Mlp(Compute(torch.device(DEVICE), kind, True), 8, 1032, 8, "silu", 19)
    source = mlp.gate_up[:, 8:1040]
    low = products.copy_lora_down(source, mlp.out_proj, mlp.x)
    assert torch.equal(mlp.out_proj.inputs(mlp.x), source)
    assert torch.equal(low[:, :8], mlp.out_proj.xa(mlp.x)[:, :8])
    assert_close(mlp.out_proj.xa(mlp.x), source.double() @ mlp.out_proj.a.double().T, TOLERANCE[kind])


@pytest.mark.parametrize(
    ("architecture", "kind", "rank", "width", "can"),
    [
        ("gfx942", torch.bfloat16, 16, 4096, True),
        ("gfx1201", torch.float16, 32, 1000, True),
        ("sm_120", torch.bfloat16, 8, 576, True),
        ("gfx1030", torch.float16, 16, 4096, False),
        ("sm_75", torch.float16, 16, 4096, False),
        ("sm_90", torch.float32, 16, 4096, False),
        ("sm_90", torch.bfloat16, 64, 4096, False),
        ("sm_90", torch.bfloat16, 4, 4096, False),
        ("sm_90", torch.bfloat16, 16, 4100, False),
    ],
)
def test_where_fusing_is_tried(fused_adapters, architecture, kind, rank, width, can):
    assert fused_adapters.can_fuse(architecture, kind, rank, [width]) == can


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on what a lost tile leaves unwritten
@pytest.mark.parametrize("fault", [None, "slower", "a lost tile", "no binary"])
def test_the_trial_takes_only_what_is_right_and_faster(fused_adapters, kernels, monkeypatch, fault):
    launch = fused_adapters.launch

    def refuse(*arguments, **constants):
        raise ValueError("out of resources")

    def leave_one_out(kernel, programs, *arguments, **constants):
        launch(kernel, max(programs - 1, 1), *arguments, **constants)

    def seconds_of(run, device):
        return float(run.args[1].fused == (fault == "slower"))

    monkeypatch.setattr(autotune, "architecture", lambda device: "gfx1100")
    monkeypatch.setattr(autotune, "seconds_of", seconds_of)
    monkeypatch.setattr(autotune, "_ROWS", 40)
    if fault == "no binary":
        monkeypatch.setattr(fused_adapters, "launch", refuse)
    if fault == "a lost tile":
        monkeypatch.setattr(fused_adapters, "launch", leave_one_out)
    sizes = {"hidden_size": 16, "intermediate_size": 40, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = meta_model(LlamaConfig(**sizes))
    work = Workload(**describe_model(model, 0), spec=describe(model), longest=8, step_tokens=8, triton=True)
    compute = Compute(torch.device(DEVICE), torch.float16, True)
    assert autotune.choose_lora_ops(compute, kernels.passes, work).fused == (fault is None)
