import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cli import MACHINES, machine_file
from tests.support.planning import plan_of
from trainready.core.errors import BadInput, TrainreadyError
from trainready.hardware.snapshot import read_snapshot

GOOD = machine_file("radeon-860m-linux-no-rocm")
LINUX = '"platform": {"system": "Linux", "machine": "x86_64"}'


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_snapshot_saved_by_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "m.json"
    path.write_bytes(GOOD.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_snapshot(path) == read_snapshot(GOOD)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b"", "it is empty", id="empty"),
        pytest.param(GOOD.read_bytes()[:900], "it is not JSON", id="cut"),
        pytest.param(b"\x89PNG\xff\xfe", "it is not JSON", id="binary"),
        pytest.param(b"[1]", "no `format` number", id="list"),
        pytest.param(b'{"format": true}', "no `format` number", id="true"),
        pytest.param(b'{"format": 1}', "missing required field `platform`", id="no platform"),
        pytest.param(b'{"format": 1, %s, "files": {"a": 1}}' % LINUX.encode(), r"\$.files", id="wrong type"),
        pytest.param(
            b'{"format": 1, %s, "env": {"a": "\\ud800"}}' % LINUX.encode(), "not JSON", id="surrogate"
        ),
        pytest.param(b"[" * 200_000, "nested too deeply", id="deep"),
        pytest.param(b" " * 2**24 + b"{}", "larger than 16 MiB", id="large"),
    ],
)
def test_a_bad_snapshot_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "m.json").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        read_snapshot(tmp_path / "m.json")


def test_a_newer_format_asks_for_an_update(tmp_path):
    (tmp_path / "m.json").write_text(f'{{"format": 2, {LINUX}}}')
    with pytest.raises(TrainreadyError, match="format 2") as refusal:
        read_snapshot(tmp_path / "m.json")
    assert (refusal.value.exit_status, refusal.value.hint) == (2, "update trainready with its installer")


@pytest.mark.parametrize("name", ["absent.json", "."])
def test_what_is_no_file_is_bad_input(tmp_path, name):
    with pytest.raises(BadInput, match="cannot read"):
        read_snapshot(tmp_path / name)


def texts_in(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, str):
            yield value, key
        elif isinstance(item, dict | list):
            yield from texts_in(item)


@pytest.mark.slow
@given(st.sampled_from(sorted(MACHINES.glob("*/*.json"))), st.data())
def test_nonsense_in_any_text_still_gives_a_plan_or_a_refusal(path, data):
    snapshot = json.loads(path.read_text())
    del snapshot["about"], snapshot["expect"]
    places = list(texts_in(snapshot))
    for holder, key in data.draw(st.lists(st.sampled_from(places), min_size=1, max_size=12)):
        start = data.draw(st.integers(0, len(holder[key])))
        noise = data.draw(st.text("0123456789.,- \ngfxGPU²٣", max_size=30))
        holder[key] = holder[key][:start] + noise + holder[key][start + data.draw(st.integers(0, 30)) :]
    plan = plan_of(snapshot)
    assert plan.candidates or plan.findings[0].severity == "error"
    json.dumps(plan.document())
