"""`--data-weights`: what an epoch holds, and that a run with weights resumes."""

import numpy as np
import pytest

from tests.runtime.jobs import sums
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import Settings
from trainready_runtime.train.mixing import Mix, quotas


def mix_of(sizes, weights):
    settings = Settings(data=tuple(f"source{n}" for n in range(len(sizes))), data_weights=weights)
    return Mix.of(settings, np.repeat(np.arange(len(sizes)), sizes))


def test_each_epoch_has_the_shares_and_a_sources_examples_are_drawn_equally_often():
    mix, drawn = mix_of([7, 93], (3.0, 1.0)), np.zeros(100, int)
    for epoch in range(9):
        order = mix.order(epoch)
        assert np.bincount(mix.sources[order]).tolist() == [75, 25]
        drawn += np.bincount(order, minlength=100)
        assert np.ptp(drawn[:7]) <= 1 and np.ptp(drawn[7:]) <= 1


def test_the_order_never_changes_since_stored_runs_resume_with_it():
    assert mix_of([2, 6], (1.0, 1.0)).order(1).tolist() == [0, 4, 3, 1, 3, 1, 0, 4]


@pytest.mark.parametrize(
    ("weights", "total", "expected"),
    [((0.7, 0.3), 10, [7, 3]), ((1, 1, 1), 10, [4, 3, 3]), ((1e9, 1e-6, 1e-6), 5, [3, 1, 1])],
)
def test_quotas_fill_the_epoch_and_leave_no_source_out(weights, total, expected):
    assert quotas(weights, total) == expected


def test_a_weight_for_a_source_without_examples_is_refused():
    with pytest.raises(Failure, match="`source1` has a weight, but no example"):
        mix_of([3, 0], (1.0, 1.0))


@pytest.mark.slow
def test_a_run_trains_on_the_mix_and_resumes(place):
    short = [{"prompt": "?", "completion": "a"}] * 14  # 2 trained tokens each
    long = [{"prompt": row["prompt"], "completion": "abcd"} for row in sums(2)]  # 5 each
    options = {
        "data": (place.data(short, "a.jsonl"), place.data(long, "b.jsonl")),
        "data_weights": (1.0, 3.0),
    }
    plan = place.train("unbroken", max_steps=4, **options).plan
    assert plan["mix"] == [
        {"name": "a.jsonl", "examples": 14, "share": 0.25, "passes": 0.571},
        {"name": "b.jsonl", "examples": 2, "share": 0.75, "passes": 12},
    ]
    place.train(max_steps=4, stop_after=1, **options)
    place.train(max_steps=4, resume=True, **options)
    assert sum(line["trained_tokens"] for line in place.metrics()) == 8 * 2 + 24 * 5
    assert place.losses() == pytest.approx(place.losses("unbroken"), rel=1e-5)
