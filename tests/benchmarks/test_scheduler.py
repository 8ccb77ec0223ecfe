"""The scheduler, with real processes that only sleep and note the time in place of training."""

import sys

import pytest

from benchmarks import contender, scheduler, tables, training
from benchmarks.scheduler import Scheduler, Turn

SLEEPER = """
import json, os, sys, time

def tick(count):
    times = []
    for _ in range(count):
        time.sleep(0.01)
        times.append(time.time())
    return times

request, began = json.loads(input()), time.time()
if sys.argv[1] == "make":
    os.makedirs(request["tables"][0]["model"])
    sys.exit(print("{}"))
models = sorted(name for name in os.listdir(os.path.dirname(request["model"])))
warm_up = tick(request["options"].get("ticks", 1))
print(json.dumps({"start_up": [[began, time.time()]]}), flush=True)
input()
result = {"warm_up": warm_up, "timed": tick(20), "models": models, "options": request["options"]}
print(json.dumps(result | {"peak_memory_bytes": 7}))
"""
CONTENDERS = {
    "peer": ("unsloth", {"ticks": 150}),
    "at its peak": ("ours", tables.AT_PEERS_PEAK),
    "ours": ("ours", {}),
}


@pytest.fixture
def make(tmp_path, monkeypatch):
    (tmp_path / "sleeper.py").write_text(SLEEPER)
    monkeypatch.setattr(contender, "SCRIPT", tmp_path / "sleeper.py")
    monkeypatch.setattr(scheduler, "DRAIN_SECONDS", 0.1)
    for name in "ab":
        monkeypatch.setitem(tables.TABLES, name, tables.Table(shape=name, contenders=CONTENDERS))
        monkeypatch.setitem(tables.MODEL_GIB, name, 2)

    def make(names, peers, timeout=60, folders=("models",), **own_options):
        turns = [Turn(table, name, "cpu") for table in names for name in CONTENDERS]
        paths = [tmp_path / folder for folder in folders]
        for path in paths:
            path.mkdir()
        return Scheduler(turns, paths, peers, timeout, sys.executable, own_options)

    return make


def test_a_peer_warms_up_in_the_background_and_stands_still_while_ours_is_timed(make):
    run = make("a", peers=1, max_host_memory=9)
    assert [turn.name for turn in run.run()] == ["ours", "peer", "at its peak"]
    peer, capped, ours = (run.results[Turn("a", name, "cpu")] for name in CONTENDERS)
    first, last = ours["timed"][0], ours["timed"][-1]
    assert peer["warm_up"][-1] > last
    assert not [tick for tick in peer["warm_up"] if first <= tick <= last]
    assert capped["options"] == {"max_memory": 7, "max_host_memory": 9}
    assert peer["options"] == {"ticks": 150}


@pytest.mark.parametrize(("peers", "disk_gib"), [(0, 100), (2, 3)])
def test_one_model_is_on_disk_at_a_time_without_background_peers_or_room(make, peers, disk_gib):
    run = make("ab", peers)
    run.free_gib[run.folder] = disk_gib
    assert [run.results[turn]["models"] for turn in run.run()] == [["a"]] * 3 + [["b"]] * 3
    assert not list(run.folder.iterdir())


def test_a_model_goes_to_the_next_folder_when_the_first_is_full(make):
    run = make("ab", peers=2, folders=("small", "other"))
    run.free_gib[run.folder] = 3
    turns = list(run.run())
    assert all(run.results[turn]["models"] == [turn.table] for turn in turns)
    first, second = (run.results[Turn(table, "peer", "cpu")]["warm_up"] for table in "ab")
    assert second[0] < first[-1]


def test_a_contender_that_times_out_is_reported_and_so_is_the_one_that_needs_it(make):
    run = make("a", peers=0, timeout=0.01)
    peer, capped, _ = (training.table_row(turn.name, run.results[turn], {}) for turn in run.run())
    assert "failed: no result after 0.01 s; raise `--timeout`" in peer
    assert "failed: its peer gave no peak" in capped
