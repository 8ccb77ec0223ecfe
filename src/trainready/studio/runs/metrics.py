"""Reads a run's metrics for the page's charts. It reads only new lines, and downsamples each curve."""

from __future__ import annotations

import threading
from array import array
from collections import defaultdict
from contextlib import suppress
from itertools import compress, repeat
from operator import attrgetter, is_not
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

MAX_POINTS = 500
TIMED_STEPS = 50
BLOCK_BYTES = 4 * 2**20
CHARTED = (
    "loss", "validation_loss", "grad_norm", "learning_rate", "tokens_per_second", "peak_memory_bytes",
    "reward", "accuracy", "margin", "kl", "sft_loss",
)  # fmt: skip

Point = tuple[float, float, float, float]
"""The step, and the mean, least and greatest value of the steps around it: no spike is lost."""


class Line(msgspec.Struct, gc=False):
    step: int
    seconds: float | None = None
    loss: float | None = None
    validation_loss: float | None = None
    initial_validation_loss: float | None = None
    grad_norm: float | None = None
    learning_rate: float | None = None
    tokens_per_second: float | None = None
    peak_memory_bytes: float | None = None
    reward: float | None = None
    accuracy: float | None = None
    margin: float | None = None
    kl: float | None = None
    sft_loss: float | None = None


DECODER = msgspec.json.Decoder(Line)


def lines_of(block: bytes) -> list[Line]:
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        return DECODER.decode_lines(block)
    lines = []
    for text in block.splitlines():
        try:
            lines.append(DECODER.decode(text))
        except (ValueError, msgspec.DecodeError, RecursionError):  # a killed run may leave half a line
            continue
    return lines


def last_line(file: Path) -> Line | None:
    with suppress(OSError, IndexError), file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - 4096, 0))
        return lines_of(stream.read())[-1]
    return None


class Series:
    def __init__(self) -> None:
        self.steps, self.values = array("d"), array("d")
        self._bucket_size = 1
        self._points: list[Point] = []

    def extend(self, steps: array[float], values: list[Any]) -> None:
        """Appends values, skipping the steps whose value is None."""
        try:
            self.values += array("d", values)
            self.steps += steps
        except TypeError:
            self.steps.extend(compress(steps, map(is_not, values, repeat(None))))
            self.values.extend([value for value in values if value is not None])

    def points(self) -> list[Point]:
        """Returns the downsampled curve. Buckets only ever double in size, so finished ones are reused."""
        while len(self.values) > self._bucket_size * MAX_POINTS:
            self._bucket_size, self._points = self._bucket_size * 2, []
        del self._points[-1:]
        for start in range(len(self._points) * self._bucket_size, len(self.values), self._bucket_size):
            steps, values = (
                self.steps[start : start + self._bucket_size],
                self.values[start : start + self._bucket_size],
            )
            exact = sum(values) / len(values), min(values), max(values)
            mean, least, most = (float(f"{each:.8g}") for each in exact)
            self._points.append(((steps[0] + steps[-1]) // 2, mean, least, most))
        return list(self._points)


class Metrics:
    def __init__(self, file: Path) -> None:
        self.file, self._lock = file, threading.Lock()
        self._reset()

    def _reset(self) -> None:
        self._offset, self._ending = 0, b""
        self._series: dict[str, Series] = defaultdict(Series)
        self._recent: list[Line] = []

    def read(self, names: tuple[str, ...] = CHARTED) -> dict[str, Any]:
        with self._lock:
            try:
                self._read_new_lines()
            except OSError:
                self._reset()
            # The first step compiles kernels, so its duration is not typical.
            durations = [line.seconds for line in self._recent if line.seconds and line.step > 1]
            found = {name: self._series[name] for name in names if self._series[name].values}
            return {
                "curves": {name: series.points() for name, series in found.items()},
                "latest": {name: series.values[-1] for name, series in found.items()},
                "seconds_a_step": fmean(durations) if durations else None,
            }

    def _read_new_lines(self) -> None:
        with self.file.open("rb") as stream:
            stream.seek(self._offset - len(self._ending))
            if stream.read(len(self._ending)) != self._ending:  # a resumed run drops the steps it does again
                self._reset()
                stream.seek(0)
            while block := stream.read(BLOCK_BYTES) + stream.readline():
                whole = block[: block.rfind(b"\n") + 1]
                self._offset, self._ending = self._offset + len(whole), (self._ending + whole[-512:])[-512:]
                self._take(lines_of(whole))
                if whole != block:  # the rest is being written just now
                    break

    def _take(self, lines: list[Line]) -> None:
        if lines and lines[0].initial_validation_loss is not None:
            lines = [Line(0, validation_loss=lines[0].initial_validation_loss), *lines]
        self._recent = (self._recent + lines[-TIMED_STEPS:])[-TIMED_STEPS:]
        steps = array("d", [line.step for line in lines])
        for name in CHARTED:
            self._series[name].extend(steps, list(map(attrgetter(name), lines)))
