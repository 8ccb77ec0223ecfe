"""Checkpoints in bitsandbytes' 4 bits whose rows are not a whole number of blocks, such as SigLIP's."""

import pytest
import torch
from bitsandbytes.functional import quantize_4bit

from tests.runtime.image_models import save_image_model
from tests.runtime.jobs import Place, save_tiny_model
from tests.runtime.test_image_runs import data_of
from tests.support.four_bit import rounded, save_packed_and_rounded
from trainready_runtime.models.four_bit import dequantize

# Like the real Gemma 3's 4,304, a width of 80 is 16 more than a multiple of 64.
TOWER_SIZES = {"idefics3": {}, "gemma3": {"hidden_size": 64, "intermediate_size": 80}}


@pytest.mark.parametrize("shape", [(8, 128), (8, 96), (8, 32), (5, 40), (3, 7)])
def test_any_shape_dequantizes_to_the_stored_values(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(dequantize(*quantize_4bit(weight, quant_type="nf4")), rounded(weight))


def first_losses(place, **options):
    """Returns the first loss on the 4-bit checkpoint, and on a plain one with the same values."""
    losses = []
    for model in save_packed_and_rounded(place.model, place.folder):
        place.model = model
        place.train(f"on {model.name}", max_steps=1, **options)
        losses += place.losses(f"on {model.name}")
    return losses


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0.0, 0.1], ids=["engine", "patched"])
def test_a_decoder_trains_on_the_stored_values(tmp_path, dropout):
    place = Place(tmp_path, save_tiny_model(tmp_path / "base", intermediate_size=96))
    packed, plain = first_losses(place, dropout=dropout)
    assert packed == pytest.approx(plain, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", TOWER_SIZES)
@pytest.mark.parametrize("train_vision", [False, True])
def test_a_tower_runs_on_the_stored_values(tmp_path, name, train_vision):
    place = Place(tmp_path, save_image_model(tmp_path / "base", name, vision=TOWER_SIZES[name]))
    packed, plain = first_losses(place, data=data_of(place), train_vision=train_vision)
    assert packed == pytest.approx(plain, rel=1e-4)
