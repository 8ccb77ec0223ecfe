"""The answer that is being written. It goes on without the tab, and runs no tool without consent."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx
import msgspec

from trainready.core.errors import BadInput, TrainreadyError
from trainready.core.reporter import Reporter, redact
from trainready.serve.models import find_base, find_model
from trainready.studio import markdown
from trainready.studio.allowed_folders import Places
from trainready.studio.conversations import Call, Chat, Conversations, Setup, Turn
from trainready.studio.engines import Engines
from trainready.studio.jobs import problem
from trainready.studio.talk import Talk
from trainready.studio.tools import Tool, Tools

WAIT_SECONDS = 20  # proxies drop a request that is silent for long
MOST_STEPS = 20


class Stopped(Exception):
    pass


class Answering(Reporter):
    def __init__(self, chat: Chat, places: Places) -> None:
        super().__init__(places.home.log)
        self.chat, self.news = chat, threading.Condition()
        self.version, self.stage = 1, "Starting"
        self.stopped = self.over = False

    def changed(self, stage: str | None = None) -> None:
        with self.news:
            self.version, self.stage = self.version + 1, self.stage if stage is None else stage
            self.news.notify_all()

    def go_on(self, stage: str = "") -> None:
        self.changed(stage)
        if self.stopped:
            raise Stopped

    def say(self, text: str) -> None:
        super().say(text)
        self.go_on(text)

    def warn(self, text: str) -> None:
        super().warn(text)
        self.chat.turns[-1].warnings.append(redact(text))

    @contextmanager
    def working(self, text: str) -> Iterator[Callable[[str], None]]:
        self.say(text)
        yield lambda detail: self.go_on(f"{text}: {detail}")

    def consent_to(self, call: Call) -> bool:
        with self.news:
            self.changed("")
            self.news.wait_for(lambda: call.status != "asking" or self.stopped)
            return call.status == "allowed" and not self.stopped

    def calls(self) -> list[Call]:
        return [
            call for steps in self.chat.turns[-1].answers.values() for step in steps for call in step.calls
        ]


class Chats:
    def __init__(self, places: Places, tools: Tools) -> None:
        self.places, self.tools = places, tools
        self.saved, self.engines = Conversations(places.own / "conversations"), Engines(places.home)
        self._lock = threading.Lock()
        self._now: Answering | None = None

    def _answering(self, name: str) -> Answering | None:
        now = self._now
        return now if now and now.chat.id == name and not now.over else None

    def ask(self, name: str | None, question: str, setup: Setup) -> str:
        if not question.strip():
            raise BadInput("there is no message to answer", hint="type one")
        if not (model := self.places.whole(setup.model)).exists() or not setup.model:
            raise BadInput(f"there is no model at {model}", hint="choose another")
        with self._lock:
            if self._now and not self._now.over:
                title = self._now.chat.turns[0].question[:40]
                raise BadInput(
                    f"an answer in “{title}” is not finished", hint="wait for it, or stop it there"
                )
            chat = self.saved.read(name) if name else Chat(id=secrets.token_hex(8), updated="", setup=setup)
            sides = ("base", "tuned") if setup.compare else ("tuned",)
            chat.setup = setup
            chat.turns.append(Turn(question=question, model=model.name, answers={side: [] for side in sides}))
            self.saved.write(chat)
            self._now = Answering(chat, self.places)
            threading.Thread(target=self._answer, args=[self._now], daemon=True).start()
        return chat.id

    def _answer(self, now: Answering) -> None:
        turn = now.chat.turns[-1]
        try:
            try:
                self._converse(now)
            except Stopped:
                pass
            except TrainreadyError as error:
                turn.error = problem(error)
            except Exception as error:
                turn.error = problem(TrainreadyError(str(error) or repr(error), hint="trainready doctor"))
            for call in now.calls():
                if call.status in ("asking", "allowed"):
                    call.status, call.result = "refused", "The user stopped the answer."
            self.saved.write(now.chat)
        finally:
            now.over = True
            now.changed("")

    def _converse(self, now: Answering) -> None:
        setup, turns = now.chat.setup, now.chat.turns
        source, home = str(self.places.inside(setup.model)), self.places.home
        models = [
            (find_base if side == "base" else find_model)(source, home, now) for side in turns[-1].answers
        ]
        if setup.tools:
            now.go_on("Starting the tools")
        tools = self.tools.offered() if setup.tools else {}
        for server, cause in self.tools.failures.items() if setup.tools else ():
            now.warn(f"the tools of `{server}` may be missing: {cause}")
        with self.engines.using(models, now) as engines:
            for side, engine in [*zip(turns[-1].answers, engines, strict=True)][::-1]:  # the tuned one first
                talk = Talk(engine, setup, side, tools)
                try:
                    for _ in range(MOST_STEPS):
                        now.go_on()
                        if not (wanted := talk.step(turns, now.go_on).calls):
                            break
                        for call in wanted:
                            self._carry_out(now, call, tools[call.name])
                except httpx.TransportError:
                    raise talk.server.failure() from None

    def _carry_out(self, now: Answering, call: Call, tool: Tool) -> None:
        if now.consent_to(call):
            succeeded, call.result = self.tools.call(tool, call.arguments, lambda: now.stopped)
            call.status = "done" if succeeded else "failed"
        else:
            call.status, call.result = "refused", "The user did not allow this call."

    def decide(self, name: str, call_id: str, *, allow: bool) -> None:
        """Once, for the arguments that were shown."""
        if now := self._answering(name):
            with now.news:
                for call in now.calls():
                    if call.id == call_id and call.status == "asking":
                        call.status = "allowed" if allow else "refused"
                        return now.changed()
        raise BadInput("that call no longer waits for an answer", hint="ask the model again")

    def stop(self, name: str) -> None:
        if now := self._answering(name):
            now.stopped = True
            now.changed("Stopping")

    def delete(self, name: str) -> None:
        if self._answering(name):
            raise BadInput("that conversation is being answered", hint="stop the answer first")
        self.saved.delete(name)

    def view(self, name: str, seen: int = 0, first_turn: int = 0) -> dict[str, Any]:
        """Waits until there is something newer than version `seen`."""
        if now := self._answering(name):
            with now.news:
                now.news.wait_for(lambda: now.version != seen or now.over, WAIT_SECONDS)
        version = now.version if now and not now.over else 0  # before the text, so that no news is missed
        chat = now.chat if now else self.saved.read(name)
        turns = msgspec.to_builtins(chat.turns[first_turn:])
        for step in (step for turn in turns for steps in turn["answers"].values() for step in steps):
            step["tree"] = markdown.tree(step["text"])
        return {"setup": chat.setup, "turns": turns, "version": version, "stage": now.stage if now else ""}

    def stop_all(self) -> None:
        if now := self._now:
            self.stop(now.chat.id)

    def close(self) -> None:
        """What has been said so far is kept."""
        self.stop_all()
        if now := self._now:
            with now.news:
                now.news.wait_for(lambda: now.over, 3)
        self.engines.unload()
        self.tools.close()
