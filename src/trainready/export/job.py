"""What the steps of one export share."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainready.core.errors import TrainreadyError
from trainready.core.home import Home
from trainready.core.text import download_size
from trainready.export import image_parity, parity, replacing
from trainready.export.parity import ParityCheck
from trainready.export.reporter import ExportReporter
from trainready.export.request import ExportRequest
from trainready.export.runtime import Runtime
from trainready_runtime.core.protocol import Comparison

COMPARING = "Comparing it with the trained model"
COMPARING_ON_IMAGE = "Comparing it with the trained model on an image"
_MAX_METADATA_BYTES = 50 * 10**6  # a large vocabulary


@dataclass
class Job:
    request: ExportRequest
    home: Home
    reporter: ExportReporter
    runtime: Runtime
    work: Path  # the staging folder
    type: str | None
    model: dict[str, Any] = field(init=False)  # the runtime's description of the source
    check: ParityCheck = field(init=False)  # the last one that passed
    image_check: ParityCheck | None = None

    @property
    def staged(self) -> Path:
        """The export, before it is renamed to its output."""
        return self.work / ("export" if self.request.is_folder else "export.gguf")

    @contextmanager
    def stage(self, title: str) -> Iterator[Runtime]:
        """Shows `title` during the block, with the progress of the steps that run in it."""
        with self.reporter.working(title) as show:
            yield self.runtime.showing(show)

    def require_parity(
        self,
        loaded_by: str,
        comparison: Comparison,
        kind: str | None,
        warnings: Sequence[str] = (),
        *,
        lossy: bool = False,
    ) -> None:
        self.reporter.log(f"{kind}: {comparison}")
        for warning in (*warnings, *parity.require_parity(comparison, kind, lossy=lossy)):
            self.reporter.warn(warning)
        self.check = ParityCheck.of(loaded_by, comparison, parity.tolerance_of(kind, lossy=lossy))

    def require_image_parity(self, loaded_by: str, comparison: Comparison, kind: str | None) -> None:
        self.reporter.log(f"{kind}, on an image: {comparison}")
        tolerance = parity.tolerance_of(kind, lossy=False)
        image_parity.require_parity(comparison, kind, tolerance)
        self.image_check = ParityCheck.of(loaded_by, comparison, tolerance)

    def require_disk_space(self, bits_per_parameter: float, more_bytes: float = 0) -> None:
        parameters = self.model["parameters"]
        needed = parameters * bits_per_parameter / 8 + more_bytes + min(_MAX_METADATA_BYTES, parameters)
        free = shutil.disk_usage(self.work).free
        if free < needed:
            sizes = f"{download_size(needed)} needed, {download_size(free)} free"
            hint = f"free some space, or {replacing.ANOTHER_PLACE}"
            raise TrainreadyError(
                f"not enough disk space in {self.request.output.parent}: {sizes}", hint=hint
            )
