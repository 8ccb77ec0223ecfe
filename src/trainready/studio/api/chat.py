"""The endpoints of the Chat view."""

from __future__ import annotations

from pathlib import Path

from trainready.core.errors import BadInput
from trainready.studio.api.services import Services
from trainready.studio.conversations import Setup
from trainready.studio.jobs import problem
from trainready.studio.tools import read_servers


class ChatApi:
    def __init__(self, services: Services) -> None:
        self.places = services.places
        self.catalog = services.catalog
        self.history = services.history
        self.chats = services.chats

    def get_chat_choices(self) -> object:
        files = self.catalog.found(anew=True).ggufs
        runs = [run for run in self.history.listing()["runs"] if run["status"] == "finished"]
        try:
            servers, fault = list(read_servers(self.chats.tools.file)), None
        except BadInput as error:
            servers, fault = [], problem(error)
        return {
            "runs": [{"path": run["path"], "name": self.places.short(Path(run["path"]))} for run in runs],
            "files": [{"path": str(file), "name": self.places.short(file)} for file in files],
            "tools": {"file": str(self.chats.tools.file), "servers": servers, "problem": fault},
        }

    def get_chats(self) -> object:
        return {"chats": self.chats.saved.summaries(), "loaded": self.chats.engines.names}

    def get_chat(self, id: str, seen: int = 0, first: int = 0) -> object:
        return self.chats.view(id, seen, first)

    def post_chat(self, question: str, setup: Setup, id: str | None = None) -> object:
        return {"id": self.chats.ask(id, question, setup)}

    def post_chat_consent(self, id: str, call: str, allow: bool) -> None:
        self.chats.decide(id, call, allow=allow)

    def post_chat_stop(self, id: str) -> None:
        self.chats.stop(id)

    def post_chat_delete(self, id: str) -> None:
        self.chats.delete(id)

    def post_unload(self) -> None:
        self.chats.engines.unload()
