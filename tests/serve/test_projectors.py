"""Which projector goes with a GGUF file, in folders as publishers and users leave them."""

import pytest

from tests.serve.tiny import write_model, write_projector
from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.llamacpp.projector import Projector
from trainready.serve.models import find_model
from trainready.serve.projectors import chosen_projector


def find(path):
    return find_model(str(path), Home(path.parent / "home"), Reporter())


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["mmproj-eye-2B-Q4_K_M.gguf", "mmproj-eye-2B-f16.gguf"], "mmproj-eye-2B-Q4_K_M.gguf"),
        (["mmproj-eye-2B-Q8_0.gguf", "mmproj-eye-2B-f16.gguf", "mmproj-F16.gguf"], "mmproj-eye-2B-f16.gguf"),
        (
            ["Eye-2B.mmproj-Q8_0.gguf", "eye-9B-Q8_0.gguf", "mmproj-eye-9B-f16.gguf"],
            "Eye-2B.mmproj-Q8_0.gguf",
        ),
        (["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf", "other.gguf"], "mmproj-F16.gguf"),
        (["mmproj-model-f16.gguf", "other.gguf"], "mmproj-model-f16.gguf"),
        (["mmproj-before-renaming.gguf", "eye-2B-Q8_0.gguf"], "mmproj-before-renaming.gguf"),
        (["mmproj-other.gguf", "other.gguf"], None),
        ([], None),
    ],
)
def test_the_projector_is_found_by_its_name(tmp_path, others, expected):
    model = write_model(tmp_path / "eye-2B-Q4_K_M.gguf")
    for name in others:
        (write_projector if "mmproj" in name else write_model)(tmp_path / name)
    assert find(model).projector == (expected and Projector(tmp_path / expected))


def test_an_unnamed_projector_of_another_width_is_another_models(tmp_path):
    write_projector(tmp_path / "mmproj-F16.gguf", width=64)
    assert find(write_model(tmp_path / "text.gguf")).projector is None


def test_a_projector_under_any_name_is_never_the_model(tmp_path):
    write_projector(tmp_path / "a-tower.gguf")
    with pytest.raises(BadInput, match="is a model's vision projector"):
        find(tmp_path / "a-tower.gguf")
    with pytest.raises(BadInput, match="holds no run and no model"):
        find(tmp_path)
    model = write_model(tmp_path / "eye.gguf")
    assert find(tmp_path).file == model


def test_the_users_arguments_decide(tmp_path):
    found, own = Projector(tmp_path / "found.gguf"), write_projector(tmp_path / "own.gguf", image_size=512)
    assert chosen_projector(found, ["--metrics"]) == found
    assert chosen_projector(found, ["--no-mmproj"]) is None
    assert chosen_projector(found, ["-mm", str(own)]) == Projector(own, image_size=512)
    assert chosen_projector(Projector.read(own), ["--image-max-tokens", "99"]) == Projector(own)
    with pytest.raises(BadInput, match="is not a projector"):
        chosen_projector(found, ["--mmproj", str(write_model(tmp_path / "eye.gguf"))])
