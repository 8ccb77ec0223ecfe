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
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.core.run_files import PYTHON_REWARD
from trainready_runtime.data.reasoning import Reply, split_reply

_SIGNATURE_HINT = (
    "write it as `def reward(prompts, completions, **columns)`, returning one number for each completion"
)
_SAMPLE = "This is a sample answer."


class _WrongShape(Failure):
    """A reward did not return one number for each completion, which is wrong whatever the text."""


def _last_number(text: str) -> float | None:
    numbers = re.findall(r"(?<![\d.])-?\d+(?:,\d{3})*(?:\.\d+)?", text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def _normalized(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")


_WITH_ANSWER: dict[str, Callable[[str, str], bool]] = {
    "exact": lambda text, answer: _normalized(text) == _normalized(answer),
    "contains": lambda text, answer: bool(
        re.search(rf"(?<!\w){re.escape(_normalized(answer))}(?!\w)", _normalized(text))
    ),
    "number": lambda text, answer: (
        _last_number(answer) is not None and _last_number(text) == _last_number(answer)
    ),
}
_WITHOUT_ANSWER: dict[str, Callable[[Reply], float]] = {
    "json": lambda reply: _is_json(reply.answer),
    "think": lambda reply: bool(reply.reasoning and reply.answer),
    "short": lambda reply: 50 / (50 + len(reply.answer)) if reply.answer.strip() else 0,
}
BUILT_IN = {
    "exact": "The completion equals the row's answer.",
    "contains": "The completion contains the row's answer, as whole words.",
    "number": "The completion's last number equals that of the row's answer.",
    "json": "The completion is a JSON object or array.",
    "think": "The completion has reasoning, and then an answer.",
    "short": "A shorter completion scores higher.",
}


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any] | None = None  # None for a built-in one

    def scores(
        self, rows: Sequence[dict[str, Any]], texts: Sequence[str], replies: Sequence[Reply] | None = None
    ) -> list[float]:
        """Scores the completions.

        A user's function gets the full texts; built-in ones ignore the reasoning.
        """
        if self.function:
            return self._call(self.function, rows, texts)
        replies = replies or [split_reply(text) for text in texts]
        if self.name in _WITHOUT_ANSWER:
            return [float(_WITHOUT_ANSWER[self.name](reply)) for reply in replies]
        return [
            float(_WITH_ANSWER[self.name](reply.answer, split_reply(self._answer(row)).answer))
            for row, reply in zip(rows, replies, strict=True)
        ]

    def check_columns(self, row: dict[str, Any]) -> None:
        """Raises if the reward needs a column that the data lacks."""
        if self.function:
            self._arguments(self.function, [row], [""])
        elif self.name in _WITH_ANSWER:
            self._answer(row)

    def try_on_sample(self, row: dict[str, Any], group_size: int) -> str:
        """Calls the reward on a made-up completion, and returns a warning or "".

        Most failures only warn, since a correct reward may fail on text that no model would write.
        """
        try:
            self.scores([row] * group_size, [_SAMPLE] * group_size)
        except _WrongShape:
            raise
        except Failure as failure:
            return (
                f"on the sample answer `{_SAMPLE}`, {failure.cause}; "
                "on a generated one, that would stop the run"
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
        """Returns the keyword arguments that `function` accepts, of those that TRL would pass."""
        available = {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}
        available["prompts"] = available.pop("prompt")
        available["completions"] = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(available["prompts"], texts, strict=True)
        ]
        signature = inspect.signature(function)
        if not any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
            arguments = {name: value for name, value in available.items() if name in signature.parameters}
        else:
            arguments = available
        try:
            signature.bind(**arguments)
        except TypeError as error:
            names = ", ".join(sorted(available))
            cause = f"the reward `{self.name}` cannot be called: {error}. It can have: {names}"
            raise Failure(cause, blame="input", hint=_SIGNATURE_HINT) from None
        return arguments

    def _call(
        self, function: Callable[..., Any], rows: Sequence[dict[str, Any]], texts: Sequence[str]
    ) -> list[float]:
        arguments = self._arguments(function, rows, texts)
        code = getattr(inspect.unwrap(function), "__code__", None)  # a callable object has none
        with _user_code_errors(code.co_filename if code else "", f"the reward `{self.name}` failed"):
            returned = function(**arguments)
        try:
            scores = [float(score if score is not None else 0) for score in returned]
        except (TypeError, ValueError):
            scores = []
        if len(scores) != len(texts) or not all(map(math.isfinite, scores)):
            cause = f"the reward `{self.name}` returned {returned!r:.80} for {len(texts)} completions"
            error_type = Failure if len(scores) == len(texts) else _WrongShape
            raise error_type(cause, blame="input", hint=_SIGNATURE_HINT)
        return scores


def load_rewards(
    names: Sequence[str], functions: Mapping[str, Callable[..., Any]] | None = None
) -> list[Reward]:
    """Loads the rewards. `functions` has those that were passed from Python, by their entry in `names`."""
    rewards = []
    for name in names:
        if functions and name in functions:
            rewards.append(Reward(name.removeprefix(PYTHON_REWARD), functions[name]))
        elif name.startswith(PYTHON_REWARD):
            cause = (
                f"the reward `{name.removeprefix(PYTHON_REWARD)}` was a Python function, which is not stored"
            )
            hint = "pass it to `trainready.finetune` again, or put it in a file and add `--reward FILE.py`"
            raise Failure(cause, blame="input", hint=hint)
        elif found := re.fullmatch(r"(.+\.py)(?::(\w+))?", name, re.IGNORECASE | re.DOTALL):
            rewards += _from_file(Path(found[1]), found[2])
        elif name.lower() in BUILT_IN:
            rewards.append(Reward(name.lower()))
        else:
            built_in = ", ".join(BUILT_IN)
            hint = f"`--reward` takes FILE.py, FILE.py:FUNCTION, or one of: {built_in}"
            raise Failure(f"there is no built-in reward `{name}`", blame="input", hint=hint)
    known = [reward.name for reward in rewards]
    if twice := [name for name in known if known.count(name) > 1]:
        raise Failure(
            f"two rewards are named `{twice[0]}`", blame="input", hint="rename one, or leave it out"
        )
    return rewards


def _from_file(path: Path, wanted: str | None) -> list[Reward]:
    """Loads the function `wanted`, or else all the file's public functions that take `completions`."""
    name = f"rewards_{path.stem}"
    spec = importlib.util.spec_from_loader(name, importlib.machinery.SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # it may import the files beside it
    with _user_code_errors(str(path), f"{path.name} cannot be run"):
        spec.loader.exec_module(module)

    def is_reward(function_name: str, function: Callable[..., Any]) -> bool:
        if wanted:
            return function_name == wanted
        is_public = not function_name.startswith("_") and function.__module__ == name
        return is_public and "completions" in inspect.signature(function).parameters

    functions = inspect.getmembers(module, inspect.isfunction)
    rewards = [Reward(each, function) for each, function in functions if is_reward(each, function)]
    if not rewards:
        lack = f"no function `{wanted}`" if wanted else "no function that takes `completions`"
        raise Failure(f"{path.name} has {lack}", blame="input", hint=_SIGNATURE_HINT)
    return rewards


@contextmanager
def _user_code_errors(file: str, what: str) -> Iterator[None]:
    """Turns an error in the user's `file` into a `Failure` that names the line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
        ]
        where = f" at {Path(file).name}, line {lines[-1]}" if lines else ""
        hint = "fix the reward function"
        if isinstance(error, ModuleNotFoundError):
            hint = f"`trainready add {error.name}` installs a package"
        elif isinstance(error, TypeError | AttributeError) and "list" in str(error):
            hint = (
                "where the prompts are messages, a completion is too: its text is `completion[0]['content']`"
            )
        raise Failure(f"{what}{where}: {describe(error)}", blame="input", hint=hint) from error
