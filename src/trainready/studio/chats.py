"""Generates chat answers in a background thread, which outlives the tab. A tool runs only with consent."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx
import msgspec

from trainready.core.errors import BadInput, Command, TrainreadyError
from trainready.core.reporter import Reporter, redact
from trainready.serve.models import find_base, find_model
from trainready.studio import markdown
from trainready.studio.allowed_folders import AllowedFolders
from trainready.studio.chat_side import ChatSide
from trainready.studio.conversations import Call, Chat, Conversations, Setup, Turn
from trainready.studio.engines import Engines
from trainready.studio.jobs import problem
from trainready.studio.tools import Tool, Tools

WAIT_SECONDS = 20  # proxies drop a request that is silent for long
MAX_STEPS = 20
SAVE_SECONDS = 2  # a killed server loses no more of an answer than this


class Stopped(Exception):
    """The user has stopped the answer."""


class Answering(Reporter):
    """The answer in progress. The page waits on `updates` for its `version` to change."""

    def __init__(self, chat: Chat, places: AllowedFolders, saved: Conversations) -> None:
        super().__init__(places.home.log)
        self.chat, self.updates = chat, threading.Condition()
        self.version, self.stage = 1, "Starting"
        self.stopped = self.is_done = False
        self._saved, self._saved_at = saved, time.monotonic()

    def save(self) -> None:
        self._saved.write(self.chat)
        self._saved_at = time.monotonic()

    def changed(self, stage: str | None = None) -> None:
        """Wakes the requests that wait for a new version."""
        with self.updates:
            self.version += 1
            if stage is not None:
                self.stage = stage
            self.updates.notify_all()

    def report_progress(self, stage: str = "") -> None:
        """Notifies the page, saves now and then, and raises Stopped if the user has stopped the answer."""
        self.changed(stage)
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save()
        if self.stopped:
            raise Stopped

    def say(self, text: str) -> None:
        super().say(text)
        self.report_progress(text)

    def warn(self, text: str) -> None:
        super().warn(text)
        self.chat.turns[-1].warnings.append(redact(text))

    @contextmanager
    def working(self, text: str) -> Iterator[Callable[[str], None]]:
        self.say(text)
        yield lambda detail: self.report_progress(f"{text}: {detail}")

    def consent_to(self, call: Call) -> bool:
        """Waits until the user allows or refuses the call, and returns whether it may run."""
        with self.updates:
            self.changed("")
            self.updates.wait_for(lambda: call.status != "asking" or self.stopped)
            return call.status == "allowed" and not self.stopped

    def calls(self) -> list[Call]:
        return self.chat.turns[-1].calls()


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
            threading.Thread(target=self._answer, args=[self._current], daemon=True).start()
        return chat.id

    def _answer(self, answer: Answering) -> None:
        turn = answer.chat.turns[-1]
        try:
            try:
                self._converse(answer)
            except Stopped:
                pass
            except TrainreadyError as error:
                turn.error = problem(error)
            except Exception as error:
                turn.error = problem(TrainreadyError(str(error) or repr(error), hint=Command("doctor")))
            for call in answer.calls():
                if call.status in ("asking", "allowed"):
                    call.status, call.result = "refused", "The user stopped the answer."
            answer.save()
        finally:
            answer.is_done = True
            answer.changed("")

    def _converse(self, answer: Answering) -> None:
        setup, turns = answer.chat.setup, answer.chat.turns
        source, home = str(self.places.inside(setup.model)), self.places.home
        models = [
            (find_base if side == "base" else find_model)(source, home, answer) for side in turns[-1].answers
        ]
        tools: dict[str, Tool] = {}
        if setup.tools:
            answer.report_progress("Starting the tools")
            tools = self.tools.offered()
            for server, cause in self.tools.failures.items():
                answer.warn(f"the tools of `{server}` may be missing: {cause}")

        with self.engines.using(models, answer) as engines:
            sides = list(zip(turns[-1].answers, engines, strict=True))
            for side, engine in reversed(sides):  # the tuned model first
                chat_side = ChatSide(engine, setup, side, tools)
                try:
                    for _ in range(MAX_STEPS):
                        answer.report_progress()
                        step = chat_side.step(turns, answer.report_progress)
                        if not step.calls:
                            break
                        for call in step.calls:
                            self._run_tool(answer, call, tools[call.name])
                except httpx.TransportError:
                    raise chat_side.server.failure() from None

    def _run_tool(self, answer: Answering, call: Call, tool: Tool) -> None:
        """Runs a call if the user allows it. Each stage is saved, since a tool's effects outlive a crash."""
        answer.save()
        if answer.consent_to(call):
            answer.save()
            succeeded, call.result = self.tools.call(tool, call.arguments, lambda: answer.stopped)
            call.status = "done" if succeeded else "failed"
        else:
            call.status, call.result = "refused", "The user did not allow this call."
        answer.save()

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
