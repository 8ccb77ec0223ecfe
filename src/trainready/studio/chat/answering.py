"""Generates one answer, in a thread that outlives the tab. A tool runs only with consent."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import httpx

from trainready.core.errors import Command, TrainreadyError
from trainready.core.reporter import Reporter, redact
from trainready.serve.models import find_base, find_model
from trainready.studio.allowed_folders import AllowedFolders
from trainready.studio.chat.attachments import Attachments
from trainready.studio.chat.conversations import Call, Chat, Conversations
from trainready.studio.chat.engines import DEFAULT_CONTEXT, Engines
from trainready.studio.chat.side import ChatSide
from trainready.studio.jobs import problem
from trainready.studio.tool import Tool
from trainready.studio.tools import Tools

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
        with self.updates:  # a closing server saves from another thread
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
        warnings = self.chat.turns[-1].warnings
        if redact(text) not in warnings:  # both sides of a comparison may give the same one
            warnings.append(redact(text))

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


@dataclass
class Answerer:
    """Has the models answer a conversation's last turn, and runs the tools that they call."""

    places: AllowedFolders
    engines: Engines
    tools: Tools
    attachments: Attachments

    def run(self, answer: Answering) -> None:
        turn = answer.chat.turns[-1]
        try:
            try:
                self._converse(answer)
            except Stopped:
                turn.stopped = True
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
        if setup.tools:
            answer.report_progress("Starting the tools")
        tools = self.tools.offered(setup.builtin_tools, servers=setup.tools, reporter=answer)

        with self.engines.using(models, setup.context or DEFAULT_CONTEXT, answer) as engines:
            sides = list(zip(turns[-1].answers, engines, strict=True))
            for side, engine in reversed(sides):  # the tuned model first
                chat_side = ChatSide(engine, setup, side, tools, self.attachments)
                chat_side.check_pictures(turns, answer)
                try:
                    for _ in range(MAX_STEPS):
                        answer.report_progress()
                        step = chat_side.step(turns, answer.report_progress)
                        if not step.calls:
                            break
                        for call in step.calls:
                            self._run_tool(answer, call, tools[call.name])
                    else:
                        answer.warn(f"an answer may make at most {MAX_STEPS} rounds of tool calls")
                except httpx.TransportError:
                    raise chat_side.server.failure() from None

    def _run_tool(self, answer: Answering, call: Call, tool: Tool) -> None:
        """Runs a call if the user allows it. Each stage is saved, since a tool's effects outlive a crash."""
        answer.save()
        if answer.consent_to(call):
            answer.save()
            outcome = self.tools.call(tool, call.arguments, lambda: answer.stopped)
            call.result, call.sources = outcome.text, outcome.sources
            call.status = "done" if outcome.succeeded else "failed"
        else:
            call.status, call.result = "refused", "The user did not allow this call."
        answer.save()
