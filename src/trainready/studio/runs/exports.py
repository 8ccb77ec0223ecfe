"""Starts a run's exports, and lists those that are still in place."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trainready.core.errors import BadInput
from trainready.studio.allowed_folders import AllowedFolders, Missing
from trainready.studio.jobs import Job, Jobs
from trainready.studio.runs import export_files
from trainready.studio.runs.history import Run
from trainready.studio.stamps import modified
from trainready.studio.train_form import unused

CLOCK_SLACK_SECONDS = 2  # an export may be on another file system than its job


class Exports:
    def __init__(self, places: AllowedFolders, jobs: Jobs) -> None:
        self.places, self.jobs = places, jobs

    def start(self, run: Run, kind: str, weights: str) -> dict[str, Any]:
        path = self.places.tree_inside(run.path)
        name = "-".join(filter(None, [path.name, "" if kind == "gguf" else kind, weights]))
        suffix = ".gguf" if "gguf" in kind else ""
        with self.jobs.lock:
            if any(map(self.jobs.is_running, self.jobs.all("export", str(path)))):
                raise BadInput(f"{path.name} is being exported already", hint="let that finish")
            target = self.places.inside(unused(self.places.folders[0] / "exports", name, suffix))
            target.parent.mkdir(exist_ok=True)
            argv = ["export", str(path), "--format", kind, "--output", str(target)]
            if weights:
                argv += ["--type", weights]
            job = self.jobs.start("export", argv, str(path), run.require_record().attempt)
            return self.jobs.state(job)

    def of(self, run: Run) -> list[dict[str, Any]]:
        """Returns the export jobs of the run's present weights, without results that were moved or changed.

        Those made in a terminal count too, if they are in an allowed folder. A finished one has
        `downloads`: its folder, or its file and those that go with it.
        """
        exports = []
        for job in self.jobs.all("export", str(run.path)):
            state = self.jobs.state(job)
            is_current = bool(run.record and job.stamp == run.record.attempt)
            if is_current and (output := (state["result"] or {}).get("output")):
                is_current = self._is_in_place(Path(output), job)
                state["downloads"] = export_files.downloads(Path(output)) if is_current else []
            if is_current or state["running"]:
                exports.append(state)
        return exports

    def _is_in_place(self, output: Path, job: Job) -> bool:
        if not self.places.allows(output) or not output.exists() or output.is_symlink():
            return False
        newest = max(map(modified, [output, *export_files.in_folder(output)]))
        return newest <= self.jobs.ended(job) + CLOCK_SLACK_SECONDS

    def outputs(self, run: Run) -> list[Path]:
        """Returns the file or the folder of each finished export."""
        outputs = (Path(job["result"]["output"]) for job in self.of(run) if "downloads" in job)
        return list(dict.fromkeys(outputs))

    def downloadable(self, run: Run, text: str) -> Path:
        """Returns the path of one of the run's downloads. No other file can be downloaded."""
        if any(each["path"] == text for job in self.of(run) for each in job.get("downloads", ())):
            return self.places.inside(text)
        raise Missing("that export has been moved, changed or deleted", hint="export the run again")
