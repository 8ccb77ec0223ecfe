"""Small models of each family, with weights large enough that a wrong formula shows."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.runtime.running import DEVICE
from trainready_kernels import reference_operations, triton_operations
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.backends.hf import HFBackend, PatchedHFBackend
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.devices import Compute, torch_device
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.examples import Row
from trainready_runtime.models.lora import add_adapters, trained_parameters
from trainready_runtime.ops.attention_autotune import choose_attention
from trainready_runtime.ops.batches import continued

FP32 = Compute(torch_device(DEVICE), torch.float32, fused_attention=True)
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
MODELS = {
    "llama": ("llama", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 6}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "layer_types": MIXED}),
    "qwen3": ("qwen3", {}),
    "gemma": ("gemma", {"hidden_act": "gelu"}),
    "gemma2": (
        "gemma2",
        {"sliding_window": 6, "attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0},
    ),
    "gemma3_text": ("gemma3_text", {"sliding_window": 6, "layer_types": MIXED, "query_pre_attn_scalar": 5}),
    "gemma3": ("gemma3", {"sliding_window": 6, "layer_types": MIXED}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0, 1]}),
}
ROWS = [
    Row((continued(prompt, answer),), {})
    for prompt, answer in [([1], range(3, 22)), ([7, 3, 9], [3, 7]), (range(40, 33, -1), range(50, 55))]
]


def model_of(name, settings=Settings(rank=4, alpha=6), **changes):  # noqa: B008
    kind, own = MODELS.get(name, (name, {}))
    values = SIZES | own | changes
    if kind == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        values = {
            "text_config": values,
            "vision_config": vision | {"image_size": 32},
            "mm_tokens_per_image": 1,
        }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **values), attn_implementation="eager"
    )
    model = model if settings.method == "full" else add_adapters(model, settings)
    for label, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in label and "gemma" not in kind), std=0.15)
    return model


def network_of(route, model, compute=FP32, plan=MemoryPlan(), **options):  # noqa: B008
    """It takes a copy, since a network makes the model its own."""
    own = copy.deepcopy(model)
    operations = reference_operations() if DEVICE == "cpu" else triton_operations()
    if route == "generic":
        network = HFBackend(own.to(compute.device), compute)
    elif route == "patched":
        network = PatchedHFBackend(
            own.to(compute.device), compute, operations, choose_attention(compute, own.config)
        )
    else:
        network = Engine(own, compute, operations, choose_attention(compute, own.config), plan, **options)
    network.arrange(plan)
    return network, trained_parameters(own)


def transformers_loss(model, rows=ROWS):
    """Each example alone, through transformers' own loss."""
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
