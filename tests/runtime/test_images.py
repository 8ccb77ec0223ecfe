"""Each family against transformers and PEFT in fp32, on packed rows with no image, one and several."""

import inspect
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import MllamaForConditionalGeneration
from transformers.models.mllama import processing_mllama as mllama

from tests.runtime.cuda_graphs import graphs  # noqa: F401
from tests.runtime.tiny import FP32, MODELS, gradients, lean_plan, network_of, worst_error
from trainready_kernels import reference_operations
from trainready_runtime.backends import offload
from trainready_runtime.backends.base import Sampling
from trainready_runtime.backends.family_check import find_image_mismatch
from trainready_runtime.backends.images import feature_cache, prefetch
from trainready_runtime.backends.images.inputs import ImageSource
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.examples import Row
from trainready_runtime.data.images import StoredImage
from trainready_runtime.models import qwen_tower, tiny
from trainready_runtime.models.families import describe, family_of, qwen3_vl
from trainready_runtime.models.lora import add_adapters, trained_parameters
from trainready_runtime.models.structure import is_within, structure_of
from trainready_runtime.ops.batches import continued
from trainready_runtime.ops.image_attention import ImageAttention
from trainready_runtime.train.objectives.base import batch_of
from trainready_runtime.train.objectives.kto import mismatched
from trainready_runtime.train.objectives.orpo import ORPO

IMAGE_TOKEN = 63
NAMES = [name for name, (model_type, _) in MODELS.items() if family_of(model_type).tiny_image]
LORA = Settings(rank=4, alpha=6)
VISION = replace(LORA, train_vision=True)
each_model = pytest.mark.parametrize("name", NAMES)


class Subject:
    """A tiny model with three images. It is also their processor, and counts how often it is asked."""

    image_token_id = IMAGE_TOKEN

    def __init__(self, name, settings=LORA, **vision):
        model_type, values = MODELS[name]
        values = values | {"image_token_id": IMAGE_TOKEN, "vision_config": values["vision_config"] | vision}
        torch.manual_seed(0)
        self.base = tiny.build(tiny.tiny_config(model_type, values, {}))
        self.towers = structure_of(self.base).vision_towers
        self.model = self.base if settings.method == "full" else add_adapters(self.base, settings)
        tiny.randomize(self.model)
        arguments = inspect.signature(self.base.forward).parameters
        self.token_type_key = next((key for key in arguments if key.endswith("token_type_ids")), None)
        self.pixels = {digest: family_of(model_type).tiny_image() for digest in "abc"}
        if "image_grid_thw" in self.pixels["b"]:
            self.pixels["b"]["image_grid_thw"] = torch.tensor([[1, 12, 2]])
        with torch.no_grad():
            features = self.base.model.get_image_features(**self.pixels["a"], return_dict=True).pooler_output
        self.tokens_each = sum(each.numel() for each in features) // 64
        self.asked = 0
        self.rows = [
            self.row([1, 3, 4, 5, 6, "a", 7], range(8, 19)),
            self.row([7, 3, 9], [3, 7]),
            self.row([1, "b", 9, 10, "c", 4, "a", 11], range(50, 55)),
        ]

    def row(self, prompt, answer):
        """In `prompt`, a letter stands for that image."""
        tokens, images, spans = [], [], []
        for each in prompt:
            if isinstance(each, str):
                images.append(StoredImage(each, Path(), each, 0, 0))
                spans.append((len(tokens), len(tokens) + self.tokens_each))
            tokens += [IMAGE_TOKEN] * self.tokens_each if isinstance(each, str) else [each]
        return Row((replace(continued(tokens, answer), images=tuple(images), image_spans=tuple(spans)),), {})

    def model_inputs(self, images):
        self.asked += 1
        each = [self.pixels[image.digest] for image in images]
        dim = 1 if each[0]["pixel_values"].ndim == 5 else 0  # Idefics3 has a dimension for the prompts
        return {key: torch.cat([own[key] for own in each], dim) for key in each[0]}

    def backend(self, backend_name, cache_folder=None, **options):
        return network_of(backend_name, self.model, images=ImageSource(self, cache_folder), **options)

    def forward(self, tokens, images, **options):
        inputs = self.model_inputs(images) if images else {}
        if self.token_type_key:
            inputs[self.token_type_key] = (tokens == IMAGE_TOKEN).long()[None]
        return self.model(input_ids=tokens[None], use_cache=False, **inputs, **options)

    def transformers_loss(self):
        total = 0
        for example in (row.examples[0] for row in self.rows):
            tokens, trained = torch.from_numpy(example.tokens), torch.from_numpy(example.trained)
            labels = tokens.masked_fill(~trained, -100)[None]
            total += self.forward(tokens, example.images, labels=labels).loss * trained.sum()
        return total

    def assert_matches(self, backend_name, **options):
        """Returns the backend and the names of the weights in the towers that got a gradient."""
        backend, parameters = self.backend(backend_name, **options)
        self.model.zero_grad()
        actual, expected = backend.losses(batch_of(self.rows)), self.transformers_loss()
        assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
        grads = gradients(expected, trained_parameters(self.model))
        assert worst_error(gradients(actual, parameters), grads) < 1e-3
        names = (name.removeprefix("base_model.model.") for name, grad in grads.items() if grad.any())
        return backend, [name for name in names if is_within(name, self.towers)]


@each_model
def test_lora_with_a_frozen_tower_has_transformers_loss_and_gradients(name):
    subject = Subject(name)
    for backend_name in "engine", "patched":
        assert subject.assert_matches(backend_name)[1] == []


@pytest.mark.slow
@each_model
def test_adapters_train_in_the_tower_and_the_projector_with_checkpointing_and_offloading(name, monkeypatch):
    monkeypatch.setattr(offload, "PAGE_BYTES", 5000)
    subject = Subject(name, VISION)
    with torch.no_grad(), subject.model.disable_adapter():
        reference = subject.transformers_loss().item()
    for backend_name in "engine", "generic":
        plan = lean_plan(subject.model)
        backend, trained = subject.assert_matches(backend_name, plan=plan)
        assert all(any(is_within(weight, [tower]) for weight in trained) for tower in subject.towers)
        with torch.no_grad():
            without_adapters = backend.losses(batch_of(subject.rows), adapters=False).item()
        assert without_adapters == pytest.approx(reference, rel=1e-5)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_full_fine_tuning_has_them_too(name):
    plan = MemoryPlan(checkpointed_blocks=frozenset({0}))
    assert Subject(name, Settings(method="full")).assert_matches("patched", plan=plan)[1]


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
@torch.no_grad()
def test_qwens_faster_tower_keeps_several_images_of_one_call_apart(name):
    subject = Subject(name)
    model, pixels = subject.base.model, subject.model_inputs(subject.rows[2].examples[0].images)
    expected = model.get_image_features(**pixels, return_dict=True).pooler_output
    qwen_tower.speed_up(model.visual, reference_operations(), replace(FP32, device=torch.device("cpu")), 0)
    actual = model.get_image_features(**pixels, return_dict=True).pooler_output
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_each_deepstack_layer_gets_its_own_features():
    Subject("qwen3_vl", VISION, depth=3, deepstack_visual_indexes=[0, 2]).assert_matches("engine")


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_without_fused_attention_the_result_is_the_same(name):
    Subject(name).assert_matches("engine", compute=replace(FP32, fused_attention=False))


@pytest.mark.parametrize("backend_name", ["engine", "patched", "generic"])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4 with experts"])
def test_in_bf16_the_adapters_stay_in_fp32_and_the_loss_is_close(name, backend_name):
    subject = Subject(name, VISION)
    expected = subject.transformers_loss().item()
    backend, parameters = subject.backend(backend_name, compute=replace(FP32, dtype=torch.bfloat16))
    loss = backend.losses(batch_of(subject.rows))
    assert loss.item() == pytest.approx(expected, rel=0.02)
    grads = gradients(loss, parameters)
    assert grads.keys() == parameters.keys()
    assert all(grad.dtype == torch.float32 and grad.isfinite().all() for grad in grads.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "gemma4_unified"])
@torch.no_grad()
def test_generation_gives_transformers_greedy_completions(name):
    subject = Subject(name)
    # The last prompt has the first one's tokens, and another image.
    rows = [*subject.rows, subject.row([1, 3, 4, 5, 6, "b", 7], [8])]
    examples = [row.examples[0] for row in rows]
    prompts = [example.tokens[~example.trained].tolist() for example in examples]
    sampling = Sampling(max_new_tokens=5, temperature=0, end_tokens=(IMAGE_TOKEN,))
    expected = []
    for prompt, example in zip(prompts, examples, strict=True):
        tokens = list(prompt)
        while len(tokens) < len(prompt) + sampling.max_new_tokens and tokens[-1] != IMAGE_TOKEN:
            tokens.append(int(subject.forward(torch.tensor(tokens), example.images).logits[0, -1].argmax()))
        expected.append(tokens[len(prompt) :])
    for backend_name in "engine", "generic":
        backend, _ = subject.backend(backend_name, plan=MemoryPlan(tokens=70))
        assert backend.generate(prompts, sampling, [example.images for example in examples]) == expected


@each_model
def test_the_check_at_start_up_passes(name):
    assert find_image_mismatch(tiny.tiny_config(*MODELS[name], {})) is None


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "wrong"),
    [
        ("qwen3_5", qwen3_vl.QwenVision, "rope_positions", lambda self, batch, runs, grids: batch.positions),
        ("gemma3", ImageAttention, "applies_to", lambda self, heads: bool(heads.window)),
    ],
)
def test_the_check_notices_other_positions_and_other_attention(monkeypatch, name, owner, attribute, wrong):
    monkeypatch.setattr(owner, attribute, wrong)
    assert "disagrees" in find_image_mismatch(tiny.tiny_config(*MODELS[name], {}))


@pytest.mark.slow
@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_cuda_graph_is_replayed_with_new_images_but_never_with_another_layout(name):
    subject = Subject(name, VISION)
    # All have one length. Image b has another grid, and the last prompts have the image in another place.
    prompts = [[1, 3, image, 4] for image in "acacbbb"] + [[1, image, 3, 4] for image in "aca"]

    def run(plan):
        backend, parameters = subject.backend("engine", plan=plan)
        losses, replays = [], 0
        for prompt in prompts:
            loss = backend.losses(batch_of([subject.row(prompt, range(8, 14))]))
            loss.backward()
            losses.append(loss.item())
            del loss
            replays += backend.graphs.captured is not None
        return (
            losses,
            {name: each.grad for name, each in parameters.items() if each.grad is not None},
            replays,
        )

    losses, grads, replays = run(MemoryPlan(cuda_graphs=True))
    expected_losses, expected_grads, _ = run(MemoryPlan())
    assert replays >= 4
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    assert worst_error(grads, expected_grads) < 1e-4


def test_qwens_tower_reads_nothing_back_from_its_device():
    """On the meta device, reading a value raises, and so does arithmetic with a tensor left on the host."""
    subject = Subject("qwen3_vl")
    vision = describe(subject.base).vision
    inputs = vision.tower_inputs(subject.pixels["a"])
    subject.base.to("meta")
    moved = {name: x if name in vision.host_inputs else x.to("meta") for name, x in inputs.items()}
    assert vision.features(moved).shape == (6, 2 * 64)


def epochs_of(subject, backend):
    """Returns the losses of two epochs, in which each row is a micro-batch."""
    return [
        [backend.losses(batch_of(rows)).item() for rows in backend.groups(subject.rows)] for _ in range(2)
    ]


@pytest.mark.parametrize("backend_name", ["engine", "patched"])
def test_a_frozen_towers_features_are_computed_once_and_give_the_same_losses(tmp_path, backend_name):
    subject, plan = Subject("qwen3_vl"), MemoryPlan(tokens=1)
    first, second = epochs_of(subject, subject.backend(backend_name, tmp_path, plan=plan)[0])
    assert (subject.asked, sorted(path.name for path in tmp_path.iterdir())) == (3, ["a", "b", "c"])
    assert [first, second] == epochs_of(subject, subject.backend(backend_name, plan=plan)[0])


def test_nothing_is_cached_of_a_tower_that_trains_or_on_a_disk_that_fills_up(tmp_path, monkeypatch):
    trained = Subject("idefics3", VISION)
    epochs_of(trained, trained.backend("engine", tmp_path)[0])
    frozen = Subject("idefics3")
    backend, _ = frozen.backend("engine", tmp_path, plan=MemoryPlan(tokens=1))
    monkeypatch.setattr(feature_cache.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    first, second = epochs_of(frozen, backend)
    assert first == second
    assert not any(tmp_path.iterdir())


def test_the_prefetcher_holds_few_results_and_raises_where_one_is_asked_for():
    def load(key):
        loaded.append(key)
        return 1 / key

    loaded = []
    prefetcher = prefetch.Prefetcher(load)
    prefetcher.expect(range(1000))
    with pytest.raises(ZeroDivisionError):
        prefetcher.get(0)
    assert [prefetcher.get(key) for key in (2, 4, -1)] == [0.5, 0.25, -1]
    assert max(loaded) <= 4 + prefetch.AHEAD


def test_the_prefetcher_keeps_what_it_loaded_for_the_next_step():
    loaded = []
    prefetcher = prefetch.Prefetcher(loaded.append)
    prefetcher.expect("ab")
    prefetcher.expect("cd", afterwards=True)
    for step, keys in enumerate(["ab", "cd"]):
        if step:
            prefetcher.expect(keys)
        for key in keys:
            prefetcher.get(key)
    assert sorted(loaded) == ["a", "b", "c", "d"]


def test_a_model_with_cross_attention_gets_the_mask_that_its_processor_makes():
    tokens, tiles = torch.tensor([1, 63, 63, 4, 5, 63, 6]), [2, 1, 3]
    sparse = mllama.get_cross_attention_token_mask(tokens.tolist(), IMAGE_TOKEN)
    expected = mllama.convert_sparse_cross_attention_mask_to_dense([sparse], [tiles], 4, len(tokens))
    source = ImageSource(SimpleNamespace(image_token_id=IMAGE_TOKEN, token_type_key=None))
    pixels = {"aspect_ratio_mask": (torch.arange(4) < torch.tensor(tiles)[:, None]).long()[None]}
    inputs = source.forward_inputs(MllamaForConditionalGeneration, tokens, pixels)
    assert inputs["cross_attention_mask"].tolist() == expected.tolist()


def test_an_image_after_the_last_trained_token_is_left_out():
    subject = Subject("idefics3")
    (example,) = subject.row([1, "a", 3, 4, 5, "b", 6], [7]).examples
    trained = torch.arange(len(example)) == subject.tokens_each + 3
    subject.rows = [Row((replace(example, trained=trained.numpy()),), {})]
    subject.assert_matches("engine")


def test_a_processor_that_does_not_suit_the_tower_is_named():
    subject = Subject("idefics3")
    subject.tokens_each += 1
    with pytest.raises(Failure, match="the processor gave some images 9 tokens, and the model 8"):
        subject.backend("engine")[0].losses(batch_of([subject.row([1, "a", 3], [4])]))


def test_orpo_trains_no_image_token_and_ktos_mismatched_rows_keep_their_prompts_images():
    rows = Subject("idefics3").rows
    (pair,) = ORPO(0.1).annotate([Row(rows[2].examples * 2, {})], None)
    chosen = pair.examples[0]
    assert chosen.tokens[chosen.trained].tolist() == [9, 10, 4, 11, *range(50, 55)]
    assert chosen.images == rows[2].examples[0].images
    assert [row.examples[0].images for row in mismatched(rows, 99)] == [
        row.examples[0].images for row in rows
    ]
