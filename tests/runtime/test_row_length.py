"""By default rows are taken whole, and only a few may be cut."""

import pytest

from tests.runtime.jobs import Place, save_tiny_model, sums
from trainready_runtime.core import devices
from trainready_runtime.core.errors import Failure
from trainready_runtime.train.row_length import longest_that_fits


def long_rows(count, tokens):
    """The tiny tokenizer makes a token of each letter."""
    return [{"prompt": f"{number}?", "completion": "x" * tokens} for number in range(count)]


def planned(run):
    (event,) = run.of_kind("planned")
    return event["plan"]


def notices(run):
    return " ".join(event["message"] for event in run.of_kind("notice"))


@pytest.fixture
def roomy(tmp_path, monkeypatch):
    """A model with a long context, in a process whose own size does not count."""
    monkeypatch.setattr(devices, "process_memory_bytes", lambda: 0)
    return Place(tmp_path, save_tiny_model(tmp_path / "model", max_position_embeddings=2**17))


def test_long_rows_are_taken_whole(roomy):
    plan = planned(roomy.train(data=roomy.data(long_rows(20, 6000)), dry_run=True))
    assert plan["data"]["longest"] > 6000
    assert (plan["data"]["examples"], plan["data"]["truncated"]) == (20, 0)


def test_raw_text_is_still_split_into_moderate_examples(roomy):
    (roomy.folder / "book.txt").write_text("word " * 4000)
    plan = planned(roomy.train(data=str(roomy.folder / "book.txt"), dry_run=True))
    assert (plan["data"]["longest"], plan["data"]["truncated"]) == (4096, 0)


@pytest.mark.parametrize("source", ["data", "validation_data"])
def test_more_than_a_twentieth_beyond_the_models_limit_stops_the_run(place, source):
    data = {source: place.data([*sums(18), *long_rows(2, 3000)], "long.jsonl")}
    with pytest.raises(Failure, match="2 of 20 rows would be truncated") as caught:
        place.train(**data, dry_run=True)
    assert caught.value.blame == "input"
    assert "`--max-length 2048`" in caught.value.hint
    assert "2 rows were truncated" in notices(place.train(**data, max_length=2048, dry_run=True))


def test_a_twentieth_is_cut_with_a_notice(place):
    run = place.train(data=place.data([*sums(19), *long_rows(1, 3000)]), dry_run=True)
    assert planned(run)["data"]["truncated"] == 1
    assert "1 row was truncated" in notices(run)


@pytest.mark.slow
def test_an_outlier_that_memory_cannot_hold_is_cut_and_a_resumed_run_keeps_that_limit(roomy):
    data = roomy.data([*sums(39), *long_rows(1, 100_000)])
    run = roomy.train(data=data, max_memory=520 * 2**20, max_steps=1, batch_size=1)
    plan = planned(run)
    assert 128 <= plan["data"]["longest"] == plan["max_length"] < 100_000
    assert sum(plan["memory"].values()) <= plan["free_memory_bytes"]
    assert notices(run).count("1 row was truncated") == 1
    resumed = roomy.train(data=data, max_steps=2, batch_size=1, resume=True, dry_run=True)
    assert planned(resumed)["max_length"] == plan["max_length"]


def test_many_rows_that_memory_cannot_hold_stop_the_run(roomy):
    data = roomy.data([*sums(10), *long_rows(2, 100_000)])
    with pytest.raises(Failure, match="is estimated to need") as caught:
        roomy.train(data=data, max_memory=520 * 2**20)
    assert "--max-length" in caught.value.hint


@pytest.mark.parametrize(("budget", "limit"), [(100, None), (128, 128), (1000, 896), (9999, 4992)])
def test_the_longest_limit_that_fits(budget, limit):
    assert longest_that_fits(5000, lambda tokens: tokens <= budget) == limit
