"""The export's connection to the runtime, which stays running for all steps of one export."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import replace

from trainready.core.errors import Command, TrainreadyError, runtime_failure
from trainready.core.home import Home
from trainready.core.process import Exit
from trainready.core.reporter import Reporter
from trainready.env.runtime_client import await_answer, start_runtime
from trainready.env.runtime_wheel import runtime_command
from trainready.train import launch
from trainready_runtime import startup
from trainready_runtime.core import protocol
from trainready_runtime.core.protocol import (
    Comparison,
    ExportSource,
    ExportStep,
    ExportStepName,
    Outcome,
    Reply,
)

Show = Callable[[str], None]


def show_nothing(progress: str) -> None:
    pass


class Runtime(Struct, frozen=True):
    """Each public method runs the step of the same name, which `protocol.ExportSteps` describes."""

    python: Path
    env: dict[str, str]
    call: Callable[[ExportStep, Show], Any]
    show: Show = show_nothing

    def showing(self, show: Show) -> Runtime:
        """Returns the same connection, with the steps' progress sent to `show`."""
        return replace(self, show=show)

    def open(self, source: ExportSource) -> dict[str, Any]:
        return cast("dict[str, Any]", self._step("open", source=source))

    def write_adapter(self, folder: Path) -> None:
        self._step("write_adapter", folder=str(folder))

    def write_merged(self, folder: Path, kind: str | None, *, base: bool = False) -> None:
        self._step("write_merged", folder=str(folder), kind=kind, base=base)

    def write_gguf(self, path: Path, kind: str, name: str, *, base: bool) -> None:
        self._step("write_gguf", path=str(path), kind=kind, name=name, base=base)

    def write_gguf_adapter(self, path: Path, kind: str, name: str) -> None:
        self._step("write_gguf_adapter", path=str(path), kind=kind, name=name)

    def write_projector(self, path: Path, kind: str, name: str) -> None:
        self._image_step("write_projector", path=str(path), kind=kind, name=name)

    def add_image_size(self, converted: Path, path: Path) -> None:
        self._image_step("add_image_size", converted=str(converted), path=str(path))

    def modelfile(self, file: str, projector: str | None, *, needs_projector: bool) -> str:
        return str(self._step("modelfile", file=file, projector=projector, needs_projector=needs_projector))

    def questions(self) -> dict[str, Any]:
        return cast("dict[str, Any]", self._step("questions"))

    def compare(self, replies: list[Reply]) -> Comparison:
        return cast("Comparison", self._step("compare", replies=replies))

    def image_question(self) -> dict[str, Any]:
        return cast("dict[str, Any]", self._image_step("image_question"))

    def compare_image(self, reply: Reply, prompt_tokens: int, tolerance: float) -> dict[str, Any]:
        result = self._image_step(
            "compare_image", reply=reply, prompt_tokens=prompt_tokens, tolerance=tolerance
        )
        return cast("dict[str, Any]", result)

    def compare_folder(self, folder: Path, *, on_image: bool = False) -> Comparison:
        return cast("Comparison", self._step("compare_folder", folder=str(folder), on_image=on_image))

    def compare_gguf(self, path: Path) -> Comparison:
        return cast("Comparison", self._step("compare_gguf", path=str(path)))

    def compare_projector(self, model: Path, path: Path) -> Comparison:
        return cast("Comparison", self._image_step("compare_projector", model=str(model), path=str(path)))

    def repository(self, name: str) -> str:
        return str(self._step("repository", name=name))

    def push(self, name: str, files: Mapping[str, Path], card: str, *, public: bool) -> str:
        paths = {file: str(path) for file, path in files.items()}
        return str(self._step("push", name=name, files=paths, card=card, public=public))

    def _image_step(self, step: ExportStepName, /, **arguments: object) -> object:
        """Runs a step whose failure leaves the runtime running."""
        outcome = cast("Outcome", self._step(step, **arguments))
        if outcome["failure"]:
            raise runtime_failure(*outcome["failure"])
        return outcome["value"]

    def _step(self, step: ExportStepName, /, **arguments: object) -> object:
        return self.call(ExportStep(format=protocol.FORMAT, step=step, arguments=arguments), self.show)


@contextmanager
def started(home: Home, reporter: Reporter) -> Iterator[Runtime]:
    """Starts the runtime in the active environment, which is kept from deletion meanwhile."""
    environment = launch.verified_environment(home)
    generation = environment.generation
    with ExitStack() as stack:
        stack.callback(os.close, startup.hold(str(generation.venv)))
        log = stack.enter_context(tempfile.TemporaryFile("a+b"))
        argv = [*runtime_command(generation), "export"]
        client = stack.enter_context(start_runtime(argv, environment.env, log))

        def call(step: ExportStep, show: Show) -> Any:
            client.send(step)
            return await_answer(client, show, home, reporter, partial(process_error, "the export"))

        yield Runtime(generation.python, environment.env, call)


def process_error(program: str, ended: Exit) -> TrainreadyError:
    """Returns the error for a program of the export that died."""
    if ended.out_of_memory:
        return TrainreadyError(f"{program} {ended.explain()}", hint="close other programs, then run it again")
    return TrainreadyError(f"{program} {ended.describe()}", details=ended.last_line, hint=Command("doctor"))
