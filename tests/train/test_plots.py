from xml.etree import ElementTree

import pytest

from trainready.cli.render.train_report import text_plot
from trainready.train.curves import read_curves
from trainready.train.plot import svg


def lines_in(curves):
    found = ElementTree.fromstring(svg(curves)).iterfind(".//{*}polyline")
    return [line.get("points").split() for line in found]


def test_what_is_not_finite_or_not_whole_is_left_out(tmp_path):
    (tmp_path / "m").write_text(
        '{"step": 1, "loss": 3, "reward": 0.5}\n{"step": 2, "loss": NaN}\n{"step": 3, "loss": null}\n'
        '{"step": 5, "loss": 1, "validation_loss": 2}\n{"step": 6, "lo'
    )
    curves = read_curves(tmp_path / "m")
    assert curves == {"loss": [(1, 3), (5, 1)], "validation_loss": [(5, 2)], "reward": [(1, 0.5)]}
    assert lines_in(curves) == [["100.0,40.0", "690.0,255.0"], ["690.0,147.5"], ["100.0,147.5"]]


def test_the_baseline_is_step_0(tmp_path):
    (tmp_path / "m").write_text('{"step": 1, "initial_validation_loss": 3, "validation_loss": 2}')
    assert read_curves(tmp_path / "m") == {"validation_loss": [(0, 3), (1, 2)]}


@pytest.mark.parametrize(
    ("first", "last", "labels"),
    [(2.73, 0.0001952, "0 0.5 1 1.5 2 2.5 3"), (0.6931471, 0.6931472, "0.693 0.694"), (0, 0, "0")],
)
def test_the_ticks_are_round(first, last, labels):
    texts = ElementTree.fromstring(svg({"loss": [(1, first), (57, last)]})).iterfind(".//{*}text")
    assert " ".join(each.text for each in texts) == f"{labels} 10 20 30 40 50 step loss"


def test_a_long_run_is_thinned():
    (points,) = lines_in({"loss": [(step, 1 / step) for step in range(1, 20_001)]})
    assert len(points) == 400


def test_the_text_plot_falls_with_the_loss():
    rows = text_plot([(step, 8.0 - step) for step in range(1, 9)])
    assert [row.index("*") for row in rows[:-1]] == list(range(12, 68, 7))
    assert (rows[0].split()[0], rows[-2].split()[0], rows[-1].strip(" +-")) == ("7", "0", "steps 1 to 8")
