"""A served picture gets the size that the model's own processor gave it in training."""

import pytest
from PIL import Image
from transformers import AutoTokenizer

from tests.runtime.image_models import save_image_model
from trainready.llamacpp.projector import Projector
from trainready.serve.picture_sizes import sizing_of
from trainready_runtime.data.processor import Processor

SIZES = [(40, 40), (100, 37), (333, 500), (640, 480), (1500, 1000), (900, 60), (257, 129)]


def processor_of(folder, name, image_size):
    save_image_model(folder, name)
    return Processor(folder, AutoTokenizer.from_pretrained(folder), image_size)


def inputs_of(processor):
    return [processor.model_inputs([Image.new("RGB", size)]) for size in SIZES]


def served(kind, numbers, **stored):
    metadata = {"clip.projector_type": kind} | {f"clip.vision.{key}": n for key, n in numbers.items()}
    return [sizing_of(Projector(None, **stored), metadata)(*size) for size in SIZES]


@pytest.mark.slow
def test_qwen(tmp_path):
    processor = processor_of(tmp_path, "qwen3_vl", 256)
    own = processor.image_processor
    patch, token_area = own.patch_size, (own.patch_size * own.merge_size) ** 2
    grids = [each["image_grid_thw"][0].tolist() for each in inputs_of(processor)]
    tokens = {
        "image_min_tokens": own.size["shortest_edge"] // token_area,
        "image_max_tokens": 256**2 // token_area,
    }
    sizes = served("qwen3vl_merger", {"patch_size": patch}, image_size=256, **tokens)
    assert sizes == [(columns * patch, rows * patch) for _, rows, columns in grids]


@pytest.mark.slow
def test_gemma_4(tmp_path):
    processor = processor_of(tmp_path, "gemma4", 1)
    own = processor.image_processor
    corners = [each["image_position_ids"][0].amax(0) for each in inputs_of(processor)]
    numbers = {"patch_size": own.patch_size, "projector.scale_factor": own.pooling_kernel_size}
    sizes = served("gemma4v", numbers, image_max_tokens=70)
    assert sizes == [tuple(((corner + 1) * own.patch_size).tolist()) for corner in corners]


@pytest.mark.slow
def test_smolvlm(tmp_path):
    processor = processor_of(tmp_path, "idefics3", 4096)
    tile = processor.image_processor.max_image_size["longest_edge"]
    sizes = served("idefics3", {"image_size": tile, "preproc_image_size": processor.image_size})
    last_tiles = [f"<row_{height // tile}_col_{width // tile}>" for width, height in sizes]
    for size, last in zip(SIZES, last_tiles, strict=True):
        expansion = processor.expansion(Image.new("RGB", size))
        assert expansion[expansion.rindex("<row_") :].startswith(last)


def test_any_other_picture_is_only_scaled_down():
    assert served("other", {}, image_size=100)[:3] == [(40, 40), (100, 37), (67, 100)]
    assert sizing_of(Projector(None), {})(8192, 2048) == (4096, 1024)
