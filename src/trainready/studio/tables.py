"""Shows the first rows of the form's data sources, as the runtime's readers read them."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainready.core.errors import BadInput
from trainready.studio import inspection, stamps
from trainready.studio.form_values import lines, parse_fields
from trainready.studio.jobs import problem
from trainready.studio.train_form import TrainForm
from trainready.train.launch import verified_environment
from trainready_runtime.core.image_log import IMAGE_LOG
from trainready_runtime.core.inspection import TablesJob

ROW_OPTIONS = ("split", "subset", "encoding")  # these decide which rows there are
ROLE_OPTIONS = ("columns", "method", "shape")  # and these what is made of them


class Tables:
    def __init__(self, form: TrainForm) -> None:
        self.form, self.places = form, form.places
        self._lock = threading.Lock()
        self._newest: dict[str, tuple[int, threading.Event]] = {}  # each tab's request: its number and stop

    def stamp(self, typed: Mapping[str, str]) -> stamps.DataStamp:
        """Returns a stamp of what the rows depend on. Their roles are not part of it."""
        sources, _ = self._located(typed)
        paths = [path for path in map(Path, sources.values()) if path.is_absolute()]
        options = [typed.get(name) for name in ("data", *ROW_OPTIONS)]
        return stamps.data_stamp(paths, options, stamps.environment_stamp(self.places.home))

    def read(self, typed: Mapping[str, str], downloads: list[str], tab: str, number: int) -> dict[str, Any]:
        """Returns a table or a problem for each source. A Hub dataset must be among the `downloads`."""
        sources, problems = self._located(typed)
        wanted = {
            text: name for text, name in sources.items() if Path(name).is_absolute() or text in downloads
        }
        values, _ = parse_fields({name: typed.get(name, "") for name in (*ROW_OPTIONS, *ROLE_OPTIONS)})
        job = TablesJob(
            job="tables",
            settings=values,
            sources=list(wanted.values()),
            one_of_many=len(sources) + len(problems) > 1,
        )
        answers = self._run(job, self.stamp(typed).image_log, tab, number) if wanted else []
        tables = dict(zip(wanted, answers, strict=True))
        return {"tables": tables, "problems": problems, "on_hub": sorted(sources.keys() - wanted.keys())}

    def _located(self, typed: Mapping[str, str]) -> tuple[dict[str, str], dict[str, dict[str, str]]]:
        """Returns the full path or Hub name of each usable source, and the problem with each other one."""
        sources, problems = {}, {}
        for text in lines(typed.get("data", "")):
            try:
                sources[text] = self.form.source(text)
            except BadInput as error:
                problems[text] = problem(error)
        return sources, problems

    def _run(self, job: TablesJob, image_log: Path, tab: str, number: int) -> list[Any]:
        """Runs the job. Of a tab's requests, only the one with the highest number goes on."""
        stop = threading.Event()
        with self._lock:
            other_number, other_stop = self._newest.get(tab, (number, threading.Event()))
            if number >= other_number:
                other_stop.set()
                self._newest[tab] = number, stop
            else:
                stop.set()
        environment = verified_environment(self.places.home)
        variables = self.places.variables() | {IMAGE_LOG: str(image_log)}
        return list(inspection.answers(environment, job, variables, stop))
