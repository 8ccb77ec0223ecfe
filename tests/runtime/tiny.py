"""Small models of each family, with weights large enough that a wrong formula shows."""

import copy

import pytest
import torch
from peft import PeftModel

from tests.runtime.running import DEVICE
from trainready_kernels import reference_operations, triton_operations
from trainready_runtime.backends.base import Sampling
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.backends.hf import HFBackend, PatchedHFBackend
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.devices import Compute, torch_device
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.examples import Row
from trainready_runtime.models import tiny
from trainready_runtime.models.families import all_families, describe
from trainready_runtime.models.lora import add_adapters, trained_parameters
from trainready_runtime.models.spec import TINY
from trainready_runtime.ops.attention_autotune import choose_attention
from trainready_runtime.ops.batches import continued
from trainready_runtime.train.objectives.base import batch_of

FP32 = Compute(torch_device(DEVICE), torch.float32, fused_attention=True)
# Every family's tiny configurations, by name, each with its `model_type`.
MODELS = {
    name: (model_type, config)
    for model_type, family in all_families().items()
    for name, config in family.tiny.items()
}
ROWS = [
    Row((continued(prompt, answer),), {})
    for prompt, answer in [([1], range(3, 22)), ([7, 3, 9], [3, 7]), (range(40, 33, -1), range(50, 55))]
]
BATCH = batch_of(ROWS)


def config_of(name, **changes):
    """Returns the configuration of a name in `MODELS`, or of any `model_type` at the usual tiny sizes."""
    return tiny.tiny_config(*MODELS.get(name, (name, TINY)), changes)


def model_of(name, settings=Settings(rank=4, alpha=6), token_rows=(), **changes):  # noqa: B008
    torch.manual_seed(0)
    model = tiny.build(config_of(name, **changes))
    model = model if settings.method == "full" else add_adapters(model, settings, token_rows)
    tiny.randomize(model)
    return model


def operations_here():
    return reference_operations() if DEVICE == "cpu" else triton_operations()


def network_of(backend_name, model, compute=FP32, plan=MemoryPlan(), images=None, **options):  # noqa: B008
    """Returns a backend and its trained parameters. It works on a copy, since a backend changes its model."""
    own = copy.deepcopy(model)
    operations = operations_here()
    if backend_name == "generic":
        backend = HFBackend(own.to(compute.device), compute, operations, images)
    else:
        spec = describe(own.get_base_model() if isinstance(own, PeftModel) else own)
        attention = choose_attention(compute, spec.head_shapes, triton=True, window=spec.window)
        if backend_name == "patched":
            backend = PatchedHFBackend(own.to(compute.device), compute, operations, attention, images)
        else:
            backend = Engine(own, compute, operations, attention, plan, images=images, **options)
    backend.arrange(plan)
    if backend_name == "generic":
        backend.probe()
    return backend, trained_parameters(own)


def lean_plan(model):
    """Returns a plan with chunks, some checkpointed blocks, offloaded activations and one resident layer."""
    spec = describe(model.get_base_model())
    return MemoryPlan(
        checkpointed_blocks=frozenset(index for index in range(len(spec.blocks)) if index % 3 != 2),
        offloaded_layers=frozenset(range(1, len(spec.layers))),
        activation_budget=20_000,
        saved_token_bytes=3000,
        chunk_tokens=30,
    )


def assert_matches_transformers(backend_name, model, **options):
    backend, parameters = network_of(backend_name, model, **options)
    model.zero_grad()
    actual, expected = backend.losses(BATCH), transformers_loss(model)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert worst_error(gradients(actual, parameters), gradients(expected, trained_parameters(model))) < 1e-3


@torch.no_grad()
def assert_generates_as_transformers(backend_name, model):
    """Sampling at a temperature near zero must give the greedy completions."""
    prompts = [[5, 9, 11, 4, 8, 30, 31], [7], [5, 9, 11, 4, 8, 30, 31], [3, 4]]
    sampling = Sampling(max_new_tokens=12, temperature=1e-5, end_tokens=(2, 17))
    expected = []
    for prompt in prompts:
        tokens = list(prompt)
        for _ in range(sampling.max_new_tokens):
            logits = model.eval()(input_ids=torch.tensor([tokens]), use_cache=False).logits
            tokens.append(int(logits[0, -1].argmax()))
        expected.append(sampling.cut(tokens[len(prompt) :]))
    backend, _ = network_of(backend_name, model, plan=MemoryPlan(tokens=8))
    assert backend.generate(prompts, sampling) == expected


def transformers_loss(model, rows=ROWS):
    """Sums transformers' own loss over the examples, each run alone."""
    total = 0
    for example in (example for row in rows for example in row.examples):
        tokens, trained = (
            torch.from_numpy(x)[None].to(model.device) for x in (example.tokens, example.trained)
        )
        total += model(input_ids=tokens, labels=tokens.masked_fill(~trained, -100)).loss * trained.sum()
    return total


def gradients(loss, parameters):
    loss.backward()
    return {name: each.grad.cpu() for name, each in parameters.items() if each.grad is not None}


def worst_error(actual, expected):
    assert actual.keys() == expected.keys()
    return max(
        float((actual[name] - value).norm() / (value.norm() + 1e-3)) for name, value in expected.items()
    )
