"""Progress where stderr is a log."""

import queue

from trainready.cli.render import output, progress


def test_a_long_step_is_named_even_if_it_starts_right_after_another(tmp_path, monkeypatch):
    lines = queue.Queue()
    monkeypatch.setattr(output, "say", lambda text, stream: lines.put(text))
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)
    with progress.ConsoleReporter(tmp_path / "log").working("Evaluating") as show:
        assert lines.get_nowait() == "Evaluating"
        for step in ("scoring", "asking"):
            show(step)
            assert lines.get(timeout=30) == f"  {step}"
    assert lines.empty()
