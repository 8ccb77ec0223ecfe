"""Turns one side of a conversation (base or tuned) into llama-server's messages, and gets the next step."""

from __future__ import annotations

import json
import secrets
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainready.core.errors import BadInput
from trainready.core.reporter import Reporter
from trainready.serve.conversation import Content, Conversation, Rejected, Reply, sampling
from trainready.studio import calls
from trainready.studio.chat.attachments import Attachments
from trainready.studio.chat.conversations import Call, Setup, Step, Turn
from trainready.studio.chat.engines import Engine
from trainready.studio.tool import Tool

FIRST_REACH = 32  # turns
SLOW_PROMPT_MILLISECONDS = 500  # a quicker one's progress would only flicker
# Closes a turn that has no final answer, since many templates require user and assistant to alternate.
NO_ANSWER = "[No answer was given.]"
HOW_TO_CALL = (
    "You can use these tools:\n{tools}\n"
    'To use one, answer only with <tool_call>{{"name": "NAME", "arguments": {{...}}}}</tool_call>'
)


def _as_text(name: str, arguments: str) -> str:
    return f'<tool_call>{{"name": {json.dumps(name)}, "arguments": {arguments}}}</tool_call>'


def messages_of(
    turns: Sequence[Turn], side: str, system: str, content_of: Callable[[Turn], Content], *, native: bool
) -> list[dict[str, Any]]:
    """Returns the chat messages. Without `native` tool support, calls and results are sent as plain text.

    Both sides get the tuned model's earlier answers, so that a comparison differs only in the weights.
    """
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        is_earlier = turn is not turns[-1]
        steps = [step for step in turn.answers["tuned" if is_earlier else side] if step.text or step.calls]
        if is_earlier and (not steps or steps[-1].calls):
            if turn.error:
                continue  # what made it fail, such as its length, would make every later turn fail too
            steps.append(Step(text=NO_ANSWER))
        messages.append({"role": "user", "content": content_of(turn)})
        for step in steps:
            made = [(call, json.dumps(call.arguments, ensure_ascii=False)) for call in step.calls]
            if made and native:
                wanted = [
                    {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": text}}
                    for call, text in made
                ]
                messages.append({"role": "assistant", "content": step.text, "tool_calls": wanted})
                messages += [{"role": "tool", "tool_call_id": c.id, "content": c.result} for c in step.calls]
                continue
            said = step.text + "".join(_as_text(call.name, text) for call, text in made)
            messages.append({"role": "assistant", "content": said})
            if made:
                results = (f"<tool_response>\n{call.result}\n</tool_response>" for call in step.calls)
                messages.append({"role": "user", "content": "\n".join(results)})
    return messages


def first_that_fits(lowest: int, last: int, fits: Callable[[int], bool]) -> int:
    """Returns the first turn from which the conversation fits, or else `last`.

    It searches back from the end, since tokenising the whole of a long conversation takes seconds.
    """
    reach = FIRST_REACH
    while fits(start := max(last - reach, lowest)):
        if start == lowest:
            return lowest
        reach *= 2
    return bisect_left(range(last), True, min(start + 1, last), key=fits)


class ChatSide(Conversation):
    def __init__(
        self, engine: Engine, setup: Setup, side: str, tools: Mapping[str, Tool], attachments: Attachments
    ) -> None:
        server, endpoint = engine
        limits = sampling(setup.temperature, setup.max_tokens, compare=setup.compare)
        super().__init__(server, endpoint.context, setup.system, *limits)
        self.side, self.tools, self.native = side, tools, endpoint.tools
        self.attachments, self.sees_pictures = attachments, endpoint.images
        self.stage = ""
        self.streamed_calls: dict[int, dict[str, str]] = defaultdict(lambda: {"name": "", "arguments": ""})

    def check_pictures(self, turns: Sequence[Turn], reporter: Reporter) -> None:
        """Refuses a picture that the model cannot see. One in an earlier turn is only left out."""
        if self.sees_pictures:
            return
        if any(each.is_picture for each in turns[-1].attachments):
            hint = "choose a vision model and press Regenerate, or press Edit and remove the picture"
            details = "A vision model's GGUF file needs its projector (mmproj) file beside it."
            raise BadInput(f"`{turns[-1].model}` cannot see pictures", details=details, hint=hint)
        if any(each.is_picture for turn in turns for each in turn.attachments):
            reporter.warn("this model cannot see pictures, so the earlier ones were left out")

    def _content(self, turn: Turn) -> Content:
        return self.attachments.content(turn.question, turn.attachments, with_pictures=self.sees_pictures)

    def _request(self, turns: Sequence[Turn]) -> dict[str, Any]:
        definitions = [
            {"name": name, "description": tool.description, "parameters": tool.schema}
            for name, tool in self.tools.items()
        ]
        system, request = self.system or "", dict[str, Any]()
        if definitions and self.native:
            request["tools"] = [{"type": "function", "function": definition} for definition in definitions]
        elif definitions:
            instructions = HOW_TO_CALL.format(tools="\n".join(map(json.dumps, definitions)))
            system = f"{system}\n\n{instructions}".strip()
        messages = messages_of(turns, self.side, system, self._content, native=self.native)
        return request | {"messages": messages}

    def step(self, turns: Sequence[Turn], changed: Callable[[str], None]) -> Step:
        """Streams the model's next step into the last turn.

        `changed` is told what the user is waiting for, if anything. An exception from it stops the model.
        """
        turn = turns[-1]
        if turn.forgotten < len(turns) - 1:
            turn.forgotten = first_that_fits(
                turn.forgotten,
                len(turns) - 1,
                lambda first: not self._is_too_long(self._request(turns[first:])),
            )
        request = self._request(turns[turn.forgotten :]) | {"return_progress": True}
        step = Step()
        turn.answers[self.side].append(step)
        self.streamed_calls.clear()
        self.stage = "Reading the pictures" if any(each.is_picture for each in turn.attachments) else ""
        changed(self.stage)
        self._stream(request, step, lambda *_: None, lambda: changed(self.stage))
        self._find_calls(step)
        return step

    def _take(self, event: dict[str, Any], reply: Reply, listener: Callable[[str, bool], None]) -> None:
        super()._take(event, reply, listener)
        progress = event.get("prompt_progress")
        if not progress:
            self.stage = ""
        elif progress["time_ms"] > SLOW_PROMPT_MILLISECONDS:
            self.stage = f"Reading the conversation: {progress['processed'] / progress['total']:.0%}"
        for choice in event["choices"]:
            for piece in choice["delta"].get("tool_calls") or ():
                for key in ("name", "arguments"):
                    self.streamed_calls[piece["index"]][key] += piece["function"].get(key) or ""

    def _ok(self, document: dict[str, Any]) -> dict[str, Any]:
        """Like the terminal's, but with hints that name the page's controls rather than flags."""
        try:
            return super()._ok(document)
        except Rejected as error:
            if document["error"].get("type") == "exceed_context_size_error":
                error.hint = "shorten it with Edit, or raise Context length under Options and regenerate"
            elif self.system:
                error.hint = "remove the system prompt, if the model takes none, and press Regenerate"
            else:
                error.hint = "press Regenerate"
            raise

    def _find_calls(self, step: Step) -> None:
        # A truncated answer yields no tool calls.
        is_whole = step.finish not in ("length", "context")
        schemas = {name: tool.schema for name, tool in self.tools.items() if is_whole}
        text, found = calls.in_text(step.text, schemas) if schemas else (step.text, [])
        for each in self.streamed_calls.values():
            if call := calls.match_tool(each["name"], each["arguments"], schemas):
                found.append(call)
            else:
                text += _as_text(each["name"], each["arguments"])
        if found:
            step.raw = step.text + "".join(_as_text(**each) for each in self.streamed_calls.values())
        step.text = text
        for name, arguments, repaired in found:
            server, short = self.tools[name].server, secrets.token_hex(5)[:9]  # Mistral's ids have nine
            step.calls.append(
                Call(id=short, server=server, name=name, arguments=arguments, repaired=repaired)
            )
