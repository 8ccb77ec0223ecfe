"""The endpoints of the Chat view."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from trainready.serve.conversation import COMPARED_TOKENS
from trainready.studio.api.services import Services
from trainready.studio.chat.attachments import Attachment, FileName, StoredName
from trainready.studio.chat.chats import Place
from trainready.studio.chat.conversations import Setup
from trainready.studio.chat.engines import DEFAULT_CONTEXT
from trainready.studio.chat.window import Window

Count = Annotated[int, Meta(ge=0)]
SearchText = Annotated[str, Meta(max_length=200)]


class ChatApi:
    def __init__(self, services: Services) -> None:
        self.places = services.places
        self.catalog = services.catalog
        self.history = services.history
        self.chats = services.chats

    def get_chat_choices(self) -> object:
        files = self.catalog.found(anew=True).ggufs
        runs = [run for run in self.history.listing()["runs"] if run["status"] == "finished"]
        return {
            "runs": [{"path": run["path"], "name": self.places.short(Path(run["path"]))} for run in runs],
            "files": [{"path": str(file), "name": self.places.short(file)} for file in files],
            "default_context": DEFAULT_CONTEXT,
            "compared_tokens": COMPARED_TOKENS,
            "tools": self.chats.tools.configuration(),
        }

    def get_chats(self, search: SearchText = "", limit: Count = 50) -> object:
        return self.chats.index.search(search, limit) | {"loaded": self.chats.engines.names}

    def get_chat(
        self,
        id: str,
        seen: int = 0,
        first: Count | None = None,
        end: Count | None = None,
        revision: int | None = None,
    ) -> object:
        view = self.chats.view(id, seen, Window(first, end, revision))
        model = view["setup"].model
        return view | {"has_model": bool(model) and os.path.exists(self.places.folders[0] / model)}  # noqa: PTH110

    def post_chat(
        self,
        question: str,
        setup: Setup,
        id: str | None = None,
        attachments: tuple[Attachment, ...] = (),
        replacing: Place | None = None,
    ) -> object:
        return {"id": self.chats.ask(id, question, setup, attachments, replacing)}

    def post_chat_answer(self, id: str, place: Place, text: str) -> None:
        self.chats.edit_answer(id, place, text)

    def post_chat_version(self, id: str, place: Place, version: int) -> None:
        self.chats.show_version(id, place, version)

    def post_chat_attachment(self, name: FileName, content: bytes) -> object:
        return self.chats.attachments.add(name, content)

    def get_chat_attachment(self, file: StoredName, name: FileName) -> object:
        return {"content": self.chats.attachments.read(Attachment(file, name))}

    def post_chat_consent(self, id: str, call: str, allow: bool) -> None:
        self.chats.decide(id, call, allow=allow)

    def post_chat_stop(self, id: str) -> None:
        self.chats.stop(id)

    def post_chat_delete(self, id: str) -> None:
        self.chats.delete(id)

    def post_unload(self) -> None:
        self.chats.unload_models()
