"""Runs `eval` on a run, and lists the reports that still hold."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainready.core.errors import BadInput
from trainready.evaluation.request import make_request
from trainready.evaluation.verdict import verdict
from trainready.studio import stamps
from trainready.studio.allowed_folders import AllowedFolders
from trainready.studio.jobs import Job, Jobs, flag_values
from trainready.studio.runs.history import Run
from trainready.train.options import SPECS, Values, as_argv, checked
from trainready.train.paths import REWARD_FILE, local_inputs
from trainready_runtime.core import stages
from trainready_runtime.core.settings import Settings

# The options of `eval` that the page has fields for, with the fields' labels.
FIELDS = {
    "data": "Held-out data",
    "reward": "Reward",
    "split": "Split",
    "columns": "Columns",
    "max_new_tokens": "Max new tokens",
}


class Evaluations:
    def __init__(self, places: AllowedFolders, jobs: Jobs) -> None:
        self.places, self.jobs = places, jobs

    def command(self, run: Run, typed: Mapping[str, str], against: str, samples: int) -> list[str]:
        """Checks the fields and their paths, and returns `eval`'s arguments."""
        values = self._values(typed)
        path = self.places.tree_inside(run.path)
        other = str(self.places.tree_inside(against).resolve()) if against else None
        settings = Settings.from_json(make_request(str(path), values, against=other)["settings"])
        located = {name: getattr(settings, name) for name in values}
        for file in local_inputs(Settings(**located)):
            self.places.tree_inside(file)
        argv = ["eval", str(path), *as_argv(located), "--samples", str(samples)]
        return [*argv, "--against", other] if other else argv

    def _values(self, typed: Mapping[str, str]) -> Values:
        texts = {name: text for name in FIELDS if (text := typed.get(name, "").strip())}
        if "data" not in texts:
            raise BadInput("there is no held-out data", hint="choose a file that the run was not trained on")
        for name in texts.keys() & {"data", "reward"}:  # before anything says whether such a file exists
            self.places.inside(texts[name])
        hint = "correct that field"
        return {name: checked(SPECS[name], text, f"“{FIELDS[name]}”", hint) for name, text in texts.items()}

    def start(self, run: Run, argv: list[str]) -> dict[str, Any]:
        """Starts `eval`, in place of any earlier job with the same arguments."""
        with self.jobs.lock:
            earlier = self.jobs.all("eval", str(run.path))
            if any(map(self.jobs.is_running, earlier)):
                raise BadInput(f"{run.path.name} is being evaluated already", hint="let that finish")
            for job in earlier:
                if job.argv == argv or self.jobs.state(job)["error"]:
                    self.jobs.forget(job)
            return self.jobs.state(self.jobs.start("eval", argv, str(run.path), _stamp(argv)))

    def of(self, run: Run) -> list[dict[str, Any]]:
        """Returns the run's evaluations, newest first. One whose inputs have changed has no result."""
        return [self._state(job) for job in self.jobs.all("eval", str(run.path))]

    def _state(self, job: Job) -> dict[str, Any]:
        state = self.jobs.state(job)
        state["data"] = self.places.short(Path(flag_values(job.argv, "--data")[0]))
        state["against"] = next(iter(flag_values(job.argv, "--against")), None)
        if not state["running"] and (job.stamp != _stamp(job.argv) or self.jobs.has_changed_images(job)):
            return state | {"outdated": True, "result": None, "error": None}
        for name, change in (state["result"] or {}).get("difference", {}).items():
            change["verdict"] = verdict(name, change)
        return state


def _stamp(argv: list[str]) -> str:
    """Returns a stamp of the data, the reward's code, and the weights of both models."""
    rewards = [found[1] for each in flag_values(argv, "--reward") if (found := REWARD_FILE.fullmatch(each))]
    files = map(Path, [*flag_values(argv, "--data"), *rewards])
    models = [argv[1], *flag_values(argv, "--against")]
    return stamps.stamp(files, [stages.run_record(Path(model)).get("attempt") for model in models])
