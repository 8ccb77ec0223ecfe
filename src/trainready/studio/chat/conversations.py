"""Stores conversations, one file each. They are deleted only when the user asks."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from trainready.core import documents
from trainready.core.errors import BadInput, Damaged
from trainready.serve.conversation import Reply
from trainready.studio.allowed_folders import Missing
from trainready.studio.chat.attachments import Attachment
from trainready.studio.tool import BuiltinName, Source

MAX_BYTES = documents.MAX_BYTES * 3 // 4  # the rest is left for the last answer


class Call(Struct, kw_only=True):
    id: str
    server: str
    name: str
    arguments: dict[str, Any]
    repaired: bool
    status: Literal["asking", "allowed", "refused", "done", "failed"] = "asking"
    result: str = ""
    sources: tuple[Source, ...] = ()


class Step(Reply, kw_only=True):
    """One completion by the model. If it calls tools, another step follows with their results."""

    calls: list[Call] = field(default_factory=list)
    raw: str = ""  # the text as the model wrote it, if calls were taken out of it
    edited: bool = False  # the user wrote this in the model's place


class Setup(Struct, kw_only=True):
    model: str
    compare: bool = False
    tools: bool = False  # those of the MCP servers
    builtin_tools: list[BuiltinName] = []
    system: str = ""
    temperature: Annotated[float, Meta(ge=0, le=10)] | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=2**24)] | None = None
    context: Annotated[int, Meta(ge=256, le=2**24)] | None = None


class Turn(Struct, kw_only=True):
    question: str
    model: str
    answers: dict[str, list[Step]]  # by `base` and `tuned`
    forgotten: int = 0  # earlier turns that did not fit the context
    warnings: list[str] = []
    error: dict[str, str] | None = None
    stopped: bool = False
    system: str | None = None  # None if it was not recorded
    attachments: list[Attachment] = []
    other_versions: list[list[Turn]] = []  # see versions.py
    version: int = 0  # this one's place among them

    def calls(self) -> list[Call]:
        return [call for steps in self.answers.values() for step in steps for call in step.calls]


class Chat(Struct, kw_only=True):
    id: str
    updated: str
    setup: Setup
    turns: list[Turn] = []
    revision: int = 0  # counts all changes but those of the answer in progress

    def move_model(self, path: Path | None) -> None:
        """Records that the model has been renamed, or with None that it has been deleted."""
        old_name = Path(self.setup.model).name
        self.setup.model = str(path or "")
        self.revision += 1
        for turn in self.turns:
            if path and turn.model == old_name:
                turn.model = path.name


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

    def require_room(self, chat: Chat) -> None:
        """Refuses to extend a conversation whose file could become too large to be read again."""
        if len(documents.encode(chat)) > MAX_BYTES:
            message = f"this conversation has reached its limit of {MAX_BYTES // 2**20} MiB"
            raise BadInput(message, hint="press New chat, and send the message there")

    def delete(self, name: str) -> None:
        self._file(name).unlink()
