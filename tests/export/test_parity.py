"""An export that fails its check is told which limit it exceeded."""

import pytest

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
