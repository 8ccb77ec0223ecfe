"""Runs through the real `train` command, whose runtime is the stand-in."""

import shlex

import pytest

from tests.studio.running import started, until
from tests.train.conftest import trainer  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.linux]

OPTIONS = {"model": "owner/model", "data": "data.jsonl", "max_steps": "4"}


def reaches(studio, path, status, step):
    return until(
        lambda: studio.get("run", path=path), lambda run: (run["status"], run["step"]) == (status, step)
    )


def test_a_run_outlives_the_server_and_the_next_one_stops_and_resumes_it(trainer):  # noqa: F811
    options = OPTIONS | {"output": "my 'run' $x", "rslora": "yes", "targets": "q_proj,v_proj", "warmup": "2"}
    with started(trainer, FAULT="slow") as first:
        command = first.post("command", options=options)["command"]
        path = first.post("train", options=options)["path"]
        reaches(first, path, "running", 1)
        first.post("train", 400, options=options)
        first.child.kill()
    assert shlex.split(command) == [
        "trainready", "train", "--model", "owner/model", "--data", "data.jsonl", "--output", "my 'run' $x",
        "--targets", "q_proj", "--targets", "v_proj", "--rslora", "--max-steps", "4", "--warmup", "2",
    ]  # fmt: skip
    with started(trainer) as second:
        assert [(run["path"], run["status"]) for run in second.get("runs")["runs"]] == [(path, "running")]
        second.post("run/stop", path=path)
        assert reaches(second, path, "interrupted", 1)["command"] == command
        second.post("run/resume", path=path)
        run = reaches(second, path, "finished", 4)
    assert [point[1] for point in run["curves"]["loss"]] == [6, 3, 2, 1.5]
    assert run["settings"]["targets"] == ["q_proj", "v_proj"]


def test_a_run_from_a_terminal_is_listed_and_stopped_unless_it_is_outside_the_given_folders(
    trainer,  # noqa: F811
    tmp_path_factory,
):
    path = str(tmp_path_factory.mktemp("elsewhere") / "run")
    words = ["train", "--model", "owner/model", "--data", "data.jsonl", "--output", path]
    with trainer.start(*words, FAULT="slow") as command, started(trainer) as studio:
        try:
            until(lambda: [run for run in studio.get("runs")["runs"] if run["step"]])
            studio.post("run/stop", path=path)
            reaches(studio, path, "interrupted", 1)
        finally:
            command.terminate()
        studio.get("run", 403, path=f"{path}/..")
    with started(trainer, ".") as studio:
        assert studio.get("runs") == {"runs": [], "outside": 1}
        studio.get("run", 403, path=path)


def test_a_start_that_fails_says_why_until_it_is_dismissed(trainer):  # noqa: F811
    with started(trainer, FAULT="bad row") as studio:
        path = studio.post("train", options=OPTIONS)["path"]
        error = reaches(studio, path, "failed", 0)["error"]
        assert (error["message"], error["hint"]) == ("data.jsonl, line 3 is not JSON", "mend that line")
        studio.post("run/dismiss", path=path)
        assert studio.get("runs")["runs"] == []
