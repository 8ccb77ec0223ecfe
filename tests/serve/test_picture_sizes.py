"""A served picture gets the size that the model's own processor gave it in training."""

import numpy as np
import pytest
from PIL import Image
from transformers import AutoTokenizer

from tests.runtime.image_models import save_image_model, save_picture
from trainready.llamacpp.projector import Projector
from trainready.serve.picture_sizes import resizer_of
from trainready_runtime.data.processor import Processor

SIZES = [(40, 40), (100, 37), (333, 500), (640, 480), (1500, 1000), (900, 60), (257, 129)]


def processor_of(folder, name, image_size):
    save_image_model(folder, name)
    return Processor(folder, AutoTokenizer.from_pretrained(folder), image_size)


def inputs_of(processor):
    return [processor.model_inputs([Image.new("RGB", size)]) for size in SIZES]


def resizer(kind, numbers, **stored):
    metadata = {"clip.projector_type": kind} | {f"clip.vision.{key}": n for key, n in numbers.items()}
    return resizer_of(Projector(None, **stored), metadata)


def served(kind, numbers, **stored):
    return [resizer(kind, numbers, **stored)(Image.new("RGB", size)).size for size in SIZES]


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
@pytest.mark.parametrize(
    ("name", "image_size", "numbers"),
    [
        ("idefics3", 64, {"image_size": 16, "preproc_image_size": 64}),
        ("idefics3", 16, {"image_size": 16}),
        ("idefics3", 10, {"image_size": 16}),
        ("gemma3", 48, {"image_size": 48}),
    ],
)
def test_smolvlm_and_gemma_3_get_the_pixels_of_training(tmp_path, name, image_size, numbers):
    processor, resized = (
        processor_of(tmp_path, name, image_size),
        resizer(name, numbers, image_size=image_size),
    )
    tile = numbers["image_size"]
    for size in SIZES:
        picture = Image.open(save_picture(tmp_path / "picture.png", 0, size))
        trained = processor.model_inputs([picture])["pixel_values"].numpy().reshape(-1, 3, tile, tile)
        rows = np.asarray(resized(picture))
        tiles = rows.reshape(len(rows) // tile, tile, -1, tile, 3).transpose(0, 2, 4, 1, 3)
        tiles = tiles.reshape(-1, 3, tile, tile) / 127.5 - 1
        without_overview = trained[:-1] if len(trained) > 1 else trained
        np.testing.assert_allclose(tiles, without_overview, atol=1e-5)


def test_any_other_picture_is_only_scaled_down():
    assert served("other", {}, image_size=100)[:3] == [(40, 40), (100, 37), (67, 100)]
    assert resizer("other", {})(Image.new("1", (8192, 2048))).size == (4096, 1024)
