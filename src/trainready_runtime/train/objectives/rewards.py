"""Reward functions: a few built in, and the user's own, which are called as TRL calls them."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import inspect
import json
import math
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.data.reasoning import Reply, split_reply

_SHAPE = "write it as `def reward(prompts, completions, **columns)`, returning one number for each completion"
_SAMPLE = "This is a sample answer."


class _Misshapen(Failure):
    """No text excuses it."""


def _last_number(text: str) -> float | None:
    numbers = re.findall(r"(?<![\d.])-?\d+(?:,\d{3})*(?:\.\d+)?", text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")


_OF_ANSWER: dict[str, Callable[[str, str], bool]] = {
    "exact": lambda text, answer: _plain(text) == _plain(answer),
    "contains": lambda text, answer: bool(
        re.search(rf"(?<!\w){re.escape(_plain(answer))}(?!\w)", _plain(text))
    ),
    "number": lambda text, answer: (
        _last_number(answer) is not None and _last_number(text) == _last_number(answer)
    ),
}
_OF_REPLY: dict[str, Callable[[Reply], float]] = {
    "json": lambda reply: _is_json(reply.answer),
    "think": lambda reply: bool(reply.reasoning and reply.answer),
    "short": lambda reply: 50 / (50 + len(reply.answer)) if reply.answer.strip() else 0,
}


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any] | None = None  # None for a built-in one

    def scores(
        self, rows: Sequence[dict[str, Any]], texts: Sequence[str], replies: Sequence[Reply] | None = None
    ) -> list[float]:
        """The user's function gets the whole texts. A built-in one judges the answers without reasoning."""
        if self.function:
            return self._call(self.function, rows, texts)
        replies = replies or [split_reply(text) for text in texts]
        if self.name in _OF_REPLY:
            return [float(_OF_REPLY[self.name](reply)) for reply in replies]
        return [
            float(_OF_ANSWER[self.name](reply.answer, split_reply(self._answer(row)).answer))
            for row, reply in zip(rows, replies, strict=True)
        ]

    def check_columns(self, row: dict[str, Any]) -> None:
        """Before the model is loaded."""
        if self.function:
            self._arguments(self.function, [row], [""])
        elif self.name in _OF_ANSWER:
            self._answer(row)

    def try_out(self, row: dict[str, Any], group: int) -> str:
        """A warning, if any: a sound reward may stumble over a text that no model wrote."""
        try:
            self.scores([row] * group, [_SAMPLE] * group)
        except _Misshapen:
            raise
        except Failure as failure:
            return (
                f"on the sample answer `{_SAMPLE}`, {failure.cause}; on a drawn one, that would stop the run"
            )
        return ""

    def _answer(self, row: dict[str, Any]) -> str:
        if letter := row.get("answer_letter"):
            return str(letter)
        for name, value in row.items():
            if name.strip().lower() == "answer" and value is not None:
                return str(value)
        cause = f"the reward `{self.name}` needs an `answer` column, and a row has only: {', '.join(row)}"
        raise Failure(
            cause, blame="input", hint="add it, or name it with `--columns prompt=NAME,completion=NAME`"
        )

    def _arguments(
        self, function: Callable[..., Any], rows: Sequence[dict[str, Any]], texts: Sequence[str]
    ) -> dict[str, Any]:
        given = {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}
        given["prompts"] = given.pop("prompt")
        given["completions"] = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(given["prompts"], texts, strict=True)
        ]
        signature = inspect.signature(function)
        if not any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
            taken = {name: value for name, value in given.items() if name in signature.parameters}
        else:
            taken = given
        try:
            signature.bind(**taken)
        except TypeError as error:
            cause = (
                f"the reward `{self.name}` cannot be called: {error}. It can have: {', '.join(sorted(given))}"
            )
            raise Failure(cause, blame="input", hint=_SHAPE) from None
        return taken

    def _call(
        self, function: Callable[..., Any], rows: Sequence[dict[str, Any]], texts: Sequence[str]
    ) -> list[float]:
        arguments = self._arguments(function, rows, texts)
        with _blaming(
            inspect.getsourcefile(inspect.unwrap(function)) or "", f"the reward `{self.name}` failed"
        ):
            returned = function(**arguments)
        try:
            scores = [float(score if score is not None else 0) for score in returned]
        except (TypeError, ValueError):
            scores = []
        if len(scores) != len(texts) or not all(map(math.isfinite, scores)):
            cause = f"the reward `{self.name}` returned {returned!r:.80} for {len(texts)} completions"
            raise (Failure if len(scores) == len(texts) else _Misshapen)(cause, blame="input", hint=_SHAPE)
        return scores


def load_rewards(names: Sequence[str]) -> list[Reward]:
    rewards = []
    for name in names:
        if found := re.fullmatch(r"(.+\.py)(?::(\w+))?", name, re.IGNORECASE | re.DOTALL):
            rewards += _from_file(Path(found[1]), found[2])
        elif name.lower() in _OF_ANSWER | _OF_REPLY:
            rewards.append(Reward(name.lower()))
        else:
            hint = (
                f"`--reward` takes FILE.py, FILE.py:FUNCTION, or one of: {', '.join(_OF_ANSWER | _OF_REPLY)}"
            )
            raise Failure(f"there is no built-in reward `{name}`", blame="input", hint=hint)
    known = [reward.name for reward in rewards]
    if twice := [name for name in known if known.count(name) > 1]:
        raise Failure(
            f"two rewards are named `{twice[0]}`", blame="input", hint="rename one, or leave it out"
        )
    return rewards


def _from_file(path: Path, wanted: str | None) -> list[Reward]:
    """Without a name, the file's own public functions that take `completions`."""
    spec = importlib.util.spec_from_loader(
        name := f"rewards_{path.stem}", importlib.machinery.SourceFileLoader(name, str(path))
    )
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # it may import the files beside it
    with _blaming(str(path), f"{path.name} cannot be run"):
        spec.loader.exec_module(module)
    rewards = [
        Reward(each, function)
        for each, function in inspect.getmembers(module, inspect.isfunction)
        if each == wanted
        or (
            not wanted
            and each[0] != "_"
            and function.__module__ == name
            and "completions" in inspect.signature(function).parameters
        )
    ]
    if not rewards:
        lack = f"no function `{wanted}`" if wanted else "no function that takes `completions`"
        raise Failure(f"{path.name} has {lack}", blame="input", hint=_SHAPE)
    return rewards


@contextmanager
def _blaming(file: str, what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
        ]
        where = f" at {Path(file).name}, line {lines[-1]}" if lines else ""
        hint = "mend it"
        if isinstance(error, ModuleNotFoundError):
            hint = f"`trainready add {error.name}` installs a package"
        elif isinstance(error, TypeError | AttributeError) and "list" in str(error):
            hint = (
                "where the prompts are messages, a completion is too: its text is `completion[0]['content']`"
            )
        raise Failure(f"{what}{where}: {describe(error)}", blame="input", hint=hint) from error
