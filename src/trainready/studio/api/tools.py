"""The endpoints for the tools that a chat's model may call."""

from __future__ import annotations

from trainready.studio.api.services import Services


class ToolsApi:
    def __init__(self, services: Services) -> None:
        self.chats = services.chats

    def get_tools(self) -> object:
        return self.chats.tools.overview()
