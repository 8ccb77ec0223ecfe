"""Stores conversations, one file each. They are deleted only when the user asks."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from trainready.core import documents
from trainready.core.errors import Damaged, TrainreadyError
from trainready.serve.conversation import Reply
from trainready.studio.allowed_folders import Missing


class Call(Struct, kw_only=True):
    id: str
    server: str
    name: str
    arguments: dict[str, Any]
    repaired: bool
    status: Literal["asking", "allowed", "refused", "done", "failed"] = "asking"
    result: str = ""


class Step(Reply, kw_only=True):
    """One completion by the model. If it calls tools, another step follows with their results."""

    calls: list[Call] = field(default_factory=list)


class Setup(Struct, kw_only=True):
    model: str
    compare: bool = False
    tools: bool = False
    system: str = ""
    temperature: Annotated[float, Meta(ge=0, le=10)] | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=2**24)] | None = None


class Turn(Struct, kw_only=True):
    question: str
    model: str
    answers: dict[str, list[Step]]  # by `base` and `tuned`
    forgotten: int = 0  # earlier turns that did not fit the context
    warnings: list[str] = []
    error: dict[str, str] | None = None

    def calls(self) -> list[Call]:
        return [call for steps in self.answers.values() for step in steps for call in step.calls]


class Chat(Struct, kw_only=True):
    id: str
    updated: str
    setup: Setup
    turns: list[Turn] = []

    def move_model(self, path: Path | None) -> None:
        """Records that the model has been renamed, or with None that it has been deleted."""
        old_name = Path(self.setup.model).name
        self.setup.model = str(path or "")
        for turn in self.turns:
            if path and turn.model == old_name:
                turn.model = path.name


class Summary(Struct, frozen=True):
    id: str
    title: str
    updated: str
    model: str


class Conversations:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _file(self, name: str) -> Path:
        file = self.folder / f"{name}.json"
        if not re.fullmatch(r"[0-9a-f]{16}", name) or not file.is_file():
            raise Missing("there is no such conversation", hint="start a new one")
        return file

    def read(self, name: str) -> Chat:
        return documents.read(self._file(name), Chat, Damaged, "start a new conversation")

    def write(self, chat: Chat, *, is_activity: bool = True) -> None:
        if is_activity:
            chat.updated = documents.now()
        documents.write(self.folder / f"{chat.id}.json", chat)

    def delete(self, name: str) -> None:
        self._file(name).unlink()

    def summaries(self) -> list[Summary]:
        """Returns the conversations, the latest first."""
        found = []
        for file in self.folder.glob("*.json"):
            with suppress(TrainreadyError, IndexError):
                chat = self.read(file.stem)
                found.append(Summary(chat.id, chat.turns[0].question[:80], chat.updated, chat.setup.model))
        return sorted(found, key=lambda summary: summary.updated, reverse=True)
