"""What the page can do with conversations: ask, stop, read and delete."""

from __future__ import annotations

import os
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from trainready.core.errors import BadInput
from trainready.studio import markdown
from trainready.studio.allowed_folders import AllowedFolders
from trainready.studio.answering import Answerer, Answering
from trainready.studio.conversations import Chat, Conversations, Setup, Turn
from trainready.studio.engines import Engines
from trainready.studio.tools import Tools

WAIT_SECONDS = 20  # proxies drop a request that is silent for long


class Chats:
    """Studio's conversations, of which one at a time is being answered."""

    def __init__(self, places: AllowedFolders, tools: Tools) -> None:
        self.places, self.tools = places, tools
        self.saved, self.engines = Conversations(places.own / "conversations"), Engines(places.home)
        self._lock = threading.Lock()
        self._current: Answering | None = None

    def _answering(self, name: str) -> Answering | None:
        answer = self._current
        return answer if answer and answer.chat.id == name and not answer.is_done else None

    def _read(self, name: str) -> Chat:
        """Returns a saved conversation, and closes any tool calls that a killed server left open."""
        chat = self.saved.read(name)
        for turn in chat.turns:
            for call in turn.calls():
                if call.status == "asking":
                    call.status, call.result = "refused", "Studio ended before this call was allowed."
                elif call.status == "allowed":
                    call.status, call.result = "failed", "Studio ended during this call. It may have run."
        return chat

    def ask(self, name: str | None, question: str, setup: Setup) -> str:
        """Starts to answer in the conversation `name`, or in a new one. Returns the conversation's id."""
        if not question.strip():
            raise BadInput("there is no message to answer", hint="type one")
        model = self.places.tree_inside(setup.model)
        if not model.exists() or not setup.model:
            raise BadInput(f"there is no model at {model}", hint="choose another")
        with self._lock:
            if self._current and not self._current.is_done:
                title = self._current.chat.turns[0].question[:40]
                raise BadInput(
                    f"an answer in “{title}” is not finished", hint="wait for it, or stop it there"
                )
            chat = self._read(name) if name else Chat(id=secrets.token_hex(8), updated="", setup=setup)
            sides = ("base", "tuned") if setup.compare else ("tuned",)
            chat.setup = setup
            chat.turns.append(Turn(question=question, model=model.name, answers={side: [] for side in sides}))
            self.saved.write(chat)
            self._current = Answering(chat, self.places, self.saved)
            answerer = Answerer(self.places, self.engines, self.tools)
            threading.Thread(target=answerer.run, args=[self._current], daemon=True).start()
        return chat.id

    def decide(self, name: str, call_id: str, *, allow: bool) -> None:
        """Allows or refuses one pending tool call, with the arguments that were shown."""
        if answer := self._answering(name):
            with answer.updates:
                for call in answer.calls():
                    if call.id == call_id and call.status == "asking":
                        call.status = "allowed" if allow else "refused"
                        return answer.changed()
        raise BadInput("that call no longer waits for an answer", hint="ask the model again")

    def stop(self, name: str) -> None:
        if answer := self._answering(name):
            answer.stopped = True
            answer.changed("Stopping")

    def delete(self, name: str) -> None:
        if self._answering(name):
            raise BadInput("that conversation is being answered", hint="stop the answer first")
        self.saved.delete(name)

    def _place_in(self, model: str, path: Path) -> Path | None:
        """Returns where a chat's model lies relative to `path`, or None if it is not at or under it."""
        real, parent = (Path(os.path.realpath(self.places.folders[0] / each)) for each in (model, path))
        return real.relative_to(parent) if model and real.is_relative_to(parent) else None

    def of_models(self, paths: Iterable[Path]) -> list[str]:
        """Returns the ids of the conversations whose model is at or under one of `paths`."""
        summaries = self.saved.summaries()
        models = {summary.model for summary in summaries}
        affected = {model for path in paths for model in models if self._place_in(model, path)}
        return [summary.id for summary in summaries if summary.model in affected]

    @contextmanager
    def following(self, moves: Mapping[Path, Path | None]) -> Iterator[None]:
        """Wraps the renaming of runs and exports, and then points their conversations to the new paths.

        A move to None is a deletion. The conversation is kept, without a model.
        """
        with self._lock:
            names = {old: self.of_models([old]) for old in moves}
            if any(self._answering(name) for group in names.values() for name in group):
                raise BadInput("a chat is using that model", hint="stop its answer in Chat, or wait for it")
            self.engines.unload()  # Windows cannot move a file that is open
            yield
            for old, new in moves.items():
                for name in names[old]:
                    chat = self.saved.read(name)
                    if within := self._place_in(chat.setup.model, old):
                        chat.move_model(new / within if new else None)
                        self.saved.write(chat, is_activity=False)

    def view(self, name: str, seen: int = 0, first_turn: int = 0) -> dict[str, Any]:
        """Returns the conversation for the page, after waiting for a version newer than `seen`."""
        if answer := self._answering(name):
            with answer.updates:
                answer.updates.wait_for(lambda: answer.version != seen or answer.is_done, WAIT_SECONDS)
        # Read before the chat, so that no update is missed.
        version = answer.version if answer and not answer.is_done else 0
        chat = answer.chat if answer else self._read(name)
        turns = msgspec.to_builtins(chat.turns[first_turn:])
        for turn in turns:
            for steps in turn["answers"].values():
                for step in steps:
                    step["tree"] = markdown.tree(step["text"])
        return {
            "setup": chat.setup,
            "turns": turns,
            "version": version,
            "stage": answer.stage if answer else "",
        }

    def stop_all(self) -> None:
        if answer := self._current:
            self.stop(answer.chat.id)

    def close(self) -> None:
        """Stops the answer, saving what there is of it, and shuts down the models and tools."""
        self.stop_all()
        if answer := self._current:
            with answer.updates:
                answer.updates.wait_for(lambda: answer.is_done, 3)
        self.engines.unload()
        self.tools.close()
