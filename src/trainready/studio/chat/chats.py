"""What the page can do with conversations: ask, edit, stop, read and delete."""

from __future__ import annotations

import os
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from trainready.core.errors import BadInput
from trainready.studio.allowed_folders import AllowedFolders
from trainready.studio.chat import versions
from trainready.studio.chat.answering import Answerer, Answering
from trainready.studio.chat.attachments import Attachment, Attachments
from trainready.studio.chat.conversations import Chat, Conversations, Setup, Turn
from trainready.studio.chat.engines import Engines
from trainready.studio.chat.index import ChatIndex, title_of
from trainready.studio.chat.window import Window, part_of
from trainready.studio.tools import Tools

WAIT_SECONDS = 20  # proxies drop a request that is silent for long


class Place(msgspec.Struct, frozen=True):
    """A turn, in the revision of its conversation that the page has shown."""

    turn: int
    revision: int


class Chats:
    """Studio's conversations, of which one at a time is being answered."""

    def __init__(self, places: AllowedFolders, tools: Tools) -> None:
        self.places, self.tools = places, tools
        self.saved, self.engines = Conversations(places.own / "conversations"), Engines(places.home)
        self.index, self.attachments = ChatIndex(self.saved), Attachments(places.own / "attachments")
        self._lock = threading.RLock()
        self._current: Answering | None = None

    def _answering(self, name: str) -> Answering | None:
        answer = self._current
        return answer if answer and answer.chat.id == name and not answer.is_done else None

    def _require_idle(self) -> None:
        if self._current and not self._current.is_done:
            title = title_of(self._current.chat)[:40]
            raise BadInput(f"an answer in “{title}” is not finished", hint="wait for it, or stop it there")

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

    def _read_to_change(self, name: str, place: Place | None) -> Chat:
        """Returns a conversation's next revision, for the caller to change. The caller holds the lock."""
        if self._answering(name):
            raise BadInput("that conversation is being answered", hint="wait for the answer, or stop it")
        chat = self._read(name)
        if place and place.revision != chat.revision:
            raise BadInput("this conversation has changed in another tab", hint="check it, then try again")
        chat.revision += 1
        return chat

    def _new_turn(self, question: str, attachments: Sequence[Attachment], setup: Setup) -> Turn:
        if not question.strip() and not attachments:
            raise BadInput("there is no message to answer", hint="type one")
        if not setup.model:
            raise BadInput("no model is chosen", hint="choose one above the conversation")
        model = self.places.tree_inside(setup.model)
        if not model.exists():
            raise BadInput(f"there is no model at {model}", hint="choose another")
        for attachment in attachments:
            self.attachments.read(attachment)
        sides = ("base", "tuned") if setup.compare else ("tuned",)
        return Turn(
            question=question,
            attachments=list(attachments),
            system=setup.system,
            model=model.name,
            answers={side: [] for side in sides},
        )

    def ask(
        self,
        name: str | None,
        question: str,
        setup: Setup,
        attachments: Sequence[Attachment] = (),
        replacing: Place | None = None,
    ) -> str:
        """Starts to answer in the conversation `name`, or in a new one. Returns the conversation's id.

        With `replacing`, the question starts a new version of the conversation at that turn.
        """
        turn = self._new_turn(question, attachments, setup)
        with self._lock:
            self._require_idle()
            if name:
                chat = self._read_to_change(name, replacing)
            else:
                chat = Chat(id=secrets.token_hex(8), updated="", setup=setup)
            chat.setup = setup
            if replacing:
                chat.turns = versions.with_new_version(chat.turns, replacing.turn, turn)
            else:
                chat.turns.append(turn)
            self.saved.require_room(chat)
            self.saved.write(chat)
            self._current = Answering(chat, self.places, self.saved)
            answerer = Answerer(self.places, self.engines, self.tools, self.attachments)
            threading.Thread(target=answerer.run, args=[self._current], daemon=True).start()
        return chat.id

    def edit_answer(self, name: str, place: Place, text: str) -> None:
        with self._lock:
            chat = self._read_to_change(name, place)
            chat.turns = versions.with_edited_answer(chat.turns, place.turn, text)
            self.saved.require_room(chat)
            self.saved.write(chat)

    def show_version(self, name: str, place: Place, version: int) -> None:
        with self._lock:
            chat = self._read_to_change(name, place)
            chat.turns = versions.with_version_shown(chat.turns, place.turn, version)
            self.saved.write(chat, is_activity=False)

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

    def unload_models(self) -> None:
        self._require_idle()
        self.engines.unload()

    def delete(self, name: str) -> None:
        """Deletes a conversation, and the attachments that no other one has."""
        with self._lock:
            if self._answering(name):
                raise BadInput("that conversation is being answered", hint="stop the answer first")
            files = {summary.id: summary.attachments for summary in self.index.summaries()}
            self.saved.delete(name)
            released = files.pop(name, None) or frozenset()
            if None not in files.values():  # an unreadable conversation may need any of them
                self.attachments.discard(released, {file for each in files.values() for file in each or ()})

    def _place_in(self, model: str, path: Path) -> Path | None:
        """Returns where a chat's model lies relative to `path`, or None if it is not at or under it."""
        real, parent = (Path(os.path.realpath(self.places.folders[0] / each)) for each in (model, path))
        return real.relative_to(parent) if model and real.is_relative_to(parent) else None

    def of_models(self, paths: Iterable[Path]) -> list[str]:
        """Returns the ids of the conversations whose model is at or under one of `paths`."""
        summaries = self.index.summaries()
        models = {summary.model for summary in summaries}
        affected = {model for path in paths for model in models if self._place_in(model, path)}
        return [summary.id for summary in summaries if summary.model in affected]

    @contextmanager
    def following(self, moves: Mapping[Path, Path | None]) -> Iterator[None]:
        """Wraps the renaming of runs and exports, and then points their conversations to the new paths.

        A move to None is a deletion. The conversation is kept, without a model.
        """
        with self._lock:
            if any(map(self._answering, self.of_models(moves))):
                raise BadInput("a chat is using that model", hint="stop its answer in Chat, or wait for it")
            self.engines.unload()  # Windows cannot move a file that is open
            yield
            for old, new in moves.items():
                for name in self.of_models([old]):
                    chat = self.saved.read(name)
                    if within := self._place_in(chat.setup.model, old):
                        chat.move_model(new / within if new else None)
                        self.saved.write(chat, is_activity=False)

    def view(self, name: str, seen: int = 0, window: Window | None = None) -> dict[str, Any]:
        """Returns a part of the conversation for the page, after waiting for a version newer than `seen`."""
        if answer := self._answering(name):
            with answer.updates:
                answer.updates.wait_for(lambda: answer.version != seen or answer.is_done, WAIT_SECONDS)
        # Read before the chat, so that no update is missed.
        version = answer.version if answer and not answer.is_done else 0
        chat = answer.chat if answer else self._read(name)
        return part_of(chat, window or Window()) | {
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
                if not answer.updates.wait_for(lambda: answer.is_done, 3):  # the model is still reading
                    answer.chat.turns[-1].stopped = True
                    answer.save()
        self.engines.unload()
        self.tools.close()
