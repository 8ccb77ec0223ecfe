"""The model card's snippet loads the export."""

import pytest
import torch

from tests.export.parts import save_adapter, save_model
from trainready.export.card import model_card
from trainready.export.request import make_request
from trainready.export.source import find_source


@pytest.mark.parametrize("kind", ["adapter", "merged"])
def test_the_snippet_loads_the_trained_model_on_either_kind_of_class(kind, exported, tmp_path):
    tuned = save_adapter(tmp_path / "tuned", save_model(tmp_path / "base"))
    check = exported(tuned, kind, output="out").check
    order = make_request(find_source(str(tuned)), kind, output="out")
    outputs = []
    for model_class in "AutoModelForCausalLM", "LlamaForCausalLM":
        card = model_card(order, check, None, model_class)
        assert str(tmp_path) not in card
        exec(card.partition("```python")[2].partition("```")[0], names := {})
        outputs.append(names["model"](torch.tensor([[1, 5, 9]])).logits)
    torch.testing.assert_close(*outputs)
