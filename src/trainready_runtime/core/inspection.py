"""The messages of the two quick jobs behind studio's form: a table's first rows, and a model's least memory.

The manager starts `python -I -m trainready_runtime.jobs.inspection` and writes one job to its stdin. The
runtime sends an `Answer` for each source or model, in order.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from trainready_runtime.core.protocol import Device, Feature

ASSUMED_LENGTH = 1024  # tokens in a row, where memory is planned without the data


class Problem(TypedDict):
    message: str
    hint: str


class TablesJob(TypedDict):
    job: Literal["tables"]
    settings: dict[str, Any]  # the fields of `Settings` that say how to read
    sources: list[str]
    one_of_many: bool  # the run has several sources


class Column(TypedDict):
    name: str  # as in the file
    key: str  # a spelling that `--columns` takes, whatever the name holds
    role: str | None
    entries: dict[str, str]  # those of `--columns` that name it, each with its role


class Cell(TypedDict):
    text: str
    pictures: list[str]  # thumbnails, as data: URLs


class Table(TypedDict):
    name: str  # the file or sheet that the rows are from
    sheets: list[str]  # of a workbook
    columns: list[Column]  # empty for raw text, whose start is then the only cell
    rows: list[list[Cell]]
    notices: list[str]
    problem: Problem | None  # why training could not read it like this


class MemoryJob(TypedDict):
    job: Literal["memory"]
    models: dict[str, str | None]  # the folder of each name, or None if only the Hub has it
    device: Device
    unified_memory: bool
    disabled: dict[Feature, str]
    precision: str
    device_bytes: int
    host_bytes: int


class Way(TypedDict):
    method: Literal["lora", "qlora"]
    placement: Literal["device", "host", "disk"]  # the slowest memory that it uses
    bytes: int  # of the device's memory


class LeastMemory(TypedDict):
    ways: list[Way]  # the preferred one first
    available_bytes: int  # on an idle device
    problem: Problem | None
