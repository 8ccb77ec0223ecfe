"""One side of a conversation as llama-server's messages, with tools, and the model's next step."""

from __future__ import annotations

import json
import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainready.serve.conversation import Conversation, Reply, sampling
from trainready.studio import calls
from trainready.studio.conversations import Call, Setup, Step, Turn
from trainready.studio.engines import Engine
from trainready.studio.tools import Tool

HOW_TO_CALL = (
    "You can use these tools:\n{tools}\n"
    'To use one, answer only with <tool_call>{{"name": "NAME", "arguments": {{...}}}}</tool_call>'
)


def _as_text(name: str, arguments: str) -> str:
    return f'<tool_call>{{"name": {json.dumps(name)}, "arguments": {arguments}}}</tool_call>'


def messages_of(turns: Sequence[Turn], side: str, system: str, *, native: bool) -> list[dict[str, Any]]:
    """Unless `native`, the chat template has no place for tools, so calls and results go as plain text."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        steps = [step for step in turn.answers.get(side, ()) if step.text or step.calls]
        if turn is not turns[-1] and (not steps or steps[-1].calls):
            continue  # many templates insist that the two take turns, and end on an answer
        messages.append({"role": "user", "content": turn.question})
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


class Talk(Conversation):
    def __init__(self, engine: Engine, setup: Setup, side: str, tools: Mapping[str, Tool]) -> None:
        server, endpoint = engine
        limits = sampling(setup.temperature, setup.max_tokens, compare=setup.compare)
        super().__init__(server, endpoint.context, setup.system, *limits)
        self.side, self.tools, self.native = side, tools, endpoint.tools
        self.written: dict[int, dict[str, str]] = defaultdict(lambda: {"name": "", "arguments": ""})

    def _request(self, turns: Sequence[Turn]) -> dict[str, Any]:
        offers = [
            {"name": name, "description": tool.description, "parameters": tool.schema}
            for name, tool in self.tools.items()
        ]
        system, request = self.system or "", dict[str, Any]()
        if offers and self.native:
            request["tools"] = [{"type": "function", "function": offer} for offer in offers]
        elif offers:
            system = f"{system}\n\n{HOW_TO_CALL.format(tools=chr(10).join(map(json.dumps, offers)))}".strip()
        return request | {"messages": messages_of(turns, self.side, system, native=self.native)}

    def step(self, turns: Sequence[Turn], changed: Callable[[], None]) -> Step:
        """Added to the last turn as it streams. Whatever `changed` raises stops the model."""
        turn = turns[-1]
        while turn.forgotten < len(turns) - 1 and self._is_too_long(self._request(turns[turn.forgotten :])):
            turn.forgotten += 1
        request = self._request(turns[turn.forgotten :]) | {"return_progress": True}
        turn.answers[self.side].append(step := Step())
        self.written.clear()
        self._stream(request, step, lambda *_: None, changed)
        self._find_calls(step)
        return step

    def _take(self, event: dict[str, Any], reply: Reply, listener: Callable[[str, bool], None]) -> None:
        super()._take(event, reply, listener)
        for choice in event["choices"]:
            for piece in choice["delta"].get("tool_calls") or ():
                for key in ("name", "arguments"):
                    self.written[piece["index"]][key] += piece["function"].get(key) or ""

    def _find_calls(self, step: Step) -> None:
        # Nothing is made of an answer that was cut short.
        is_whole = step.finish not in ("length", "context")
        schemas = {name: tool.schema for name, tool in self.tools.items() if is_whole}
        text, found = calls.in_text(step.text, schemas) if schemas else (step.text, [])
        for each in self.written.values():
            if call := calls.meant(each["name"], each["arguments"], schemas):
                found.append(call)
            else:
                text += _as_text(each["name"], each["arguments"])
        step.text = text
        for name, arguments, repaired in found:
            server, short = self.tools[name].server, secrets.token_hex(5)[:9]  # Mistral's ids have nine
            step.calls.append(
                Call(id=short, server=server, name=name, arguments=arguments, repaired=repaired)
            )
