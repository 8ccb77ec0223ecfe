"""An export that fails its check is told which limit it exceeded."""

import pytest

from trainready.export.image_parity import judge_reply
from trainready.export.parity import Deviates, require_parity

COUNTS = {"positions": 64, "same_tokens": 58, "base_deviation": None, "adapter_effect": None}


@pytest.mark.parametrize(
    ("deviation", "expected"),
    [(0.2, "off by 0.2, where 0.15 is allowed"), (0.12, "0.4 below its own choice, where 0.3 is allowed")],
)
def test_the_error_names_the_limit_that_was_exceeded(deviation, expected):
    with pytest.raises(Deviates) as caught:
        require_parity({**COUNTS, "deviation": deviation, "worst_miss": 0.4}, "q8_0", lossy=False)
    assert expected in caught.value.details


def reply(deviation, **changes):
    comparison = {**COUNTS, "deviation": deviation, "worst_miss": 0}
    usual = {"same_length": True, "departure": None, "deviation_from_other_image": None}
    return {"comparison": comparison, "deviation_as_trained": deviation, **usual, **changes}


def test_a_departure_of_llama_cpp_is_named_only_if_it_matters():
    assert judge_reply(reply(0.01, departure="errs", deviation_as_trained=0.04), "f16", (9, 9)) == (0.05, [])
    _, [warning] = judge_reply(reply(0.01, departure="errs", deviation_as_trained=0.3), "f16", (9, 9))
    assert "this build of llama.cpp errs. That moves the logits by 0.3" in warning
    with pytest.raises(Deviates):
        judge_reply(reply(0.06, departure="errs", deviation_as_trained=0.3), "f16", (9, 9))


def test_a_tower_without_a_mapping_must_be_much_nearer_to_the_image_than_to_another():
    limit, [warning] = judge_reply(
        reply(0.2, same_length=False, deviation_from_other_image=0.8), "f16", (7, 9)
    )
    assert limit == 0.4
    assert "makes 7 tokens of the test image's prompt, where training made 9" in warning
    with pytest.raises(Deviates):
        judge_reply(reply(0.5, deviation_from_other_image=0.8), "f16", (9, 9))
