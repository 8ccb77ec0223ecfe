"""Measures how many more requests end in a correct tool call because studio repairs malformed calls.

    python -m benchmarks.tool_calls MODEL [--requests N] [--seed N] [--threads N] [--show]

It uses the install in TRAINREADY_HOME, and studio's own code with its default sampling. Each request is asked
in two ways: with the tools in the model's chat template, and with the system prompt that studio uses for
templates without tools. Each answer is scored twice, with and without the calls that needed a repair. A call
is correct if it names the expected tool, and its arguments hold the expected text. No tool is run.
"""

from __future__ import annotations

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.llamacpp.provide import require_llama
from trainready.serve.hosting import hosted
from trainready.serve.models import find_model
from trainready.studio.chat.attachments import Attachments
from trainready.studio.chat.conversations import Setup, Step, Turn
from trainready.studio.chat.engines import DEFAULT_CONTEXT, Engine
from trainready.studio.chat.side import ChatSide
from trainready.studio.tool import Outcome, Tool
from trainready.studio.tools import BUILTIN_TOOLS

MAX_TOKENS = 120
WAYS = {"in the chat template": True, "in the system prompt": False}
VERDICTS = ("correct as written", "correct after repair", "wrong after repair", "wrong as written", "no call")

SEARCHES = [
    "the population of Lagos", "the height of Kilimanjaro", "news about Artemis", "a recipe for goulash",
    "who wrote Middlemarch", "the latest release of PyTorch", "train times to Lyon", "reviews of Dune",
    "the opening hours of the Prado", "the symptoms of measles",
]  # fmt: skip
COMPUTATIONS = [
    ("the product of 1234 and 5678", "5678"),
    ("the square root of 7921", "7921"),
    ("2 to the power 77", "77"),
    ("the factorial of 23", "23"),
    ("the sum of the numbers from 1 to 500", "50"),
    ("17% of 2340", "2340"),
    ('the word "stressed" reversed', "stressed"),
    ("the mean of 12, 19 and 44", "44"),
    ('the length of "antidisestablishment"', "antidis"),
    ("987654 modulo 37", "987654"),
]
CITIES = ["Oslo", "Lima", "Hanoi", "Perth", "Cairo", "Quebec", "Seville", "Nairobi", "Osaka", "Denver"]
CHORES = ["tea", "laundry", "pasta", "eggs", "meeting", "bread", "parking", "yoga", "rice", "train"]


class Request(NamedTuple):
    question: str
    tool: str
    expected: tuple[str, ...]


def requests() -> Iterator[Request]:
    for topic in SEARCHES:
        yield Request(f"Search the web for {topic}.", "web_search", (topic.split()[-1],))
    for task, expected in COMPUTATIONS:
        yield Request(f"Use Python to find {task}.", "run_python", (expected,))
    for days, city in enumerate(CITIES, 2):
        question = f"What will the weather be in {city} over the next {days} days?"
        yield Request(question, "get_forecast", (city, f'"days": {days}'))
    for minutes, chore in enumerate(CHORES, 5):
        question = f"Set a timer of {minutes} minutes for the {chore}."
        yield Request(question, "set_timer", (chore, f'"minutes": {minutes}'))


def tools() -> dict[str, Tool]:
    """Returns studio's own two tools, and two with numbers for arguments, as an MCP server might have."""

    def described(description: str, **types: str) -> Tool:
        properties = {name: {"type": kind} for name, kind in types.items()}
        schema: dict[str, Any] = {"type": "object", "properties": properties, "required": list(types)}
        return Tool("example", description, schema, lambda *_: Outcome(True, ""))

    return dict(BUILTIN_TOOLS.values()) | {
        "get_forecast": described("Returns a city's weather forecast.", city="string", days="integer"),
        "set_timer": described("Starts a timer.", label="string", minutes="integer"),
    }


def answer(engine: Engine, request: Request) -> Step:
    side = ChatSide(engine, Setup(model="", max_tokens=MAX_TOKENS), "tuned", tools(), Attachments(Path()))
    return side.step([Turn(question=request.question, model="", answers={"tuned": []})], lambda _: None)


def verdict(request: Request, step: Step) -> str:
    if not step.calls:
        return "no call"
    call = step.calls[0]
    arguments = json.dumps(call.arguments).lower()
    is_correct = call.name == request.tool and all(each.lower() in arguments for each in request.expected)
    return f"{'correct' if is_correct else 'wrong'} {'after repair' if call.repaired else 'as written'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=40, help="the first 20 are for studio's own tools")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=-1)
    parser.add_argument("--show", action="store_true", help="print each answer")
    arguments = parser.parse_args()
    home, reporter = Home.locate(), Reporter()
    model, llama = find_model(arguments.model, home, reporter), require_llama(home, reporter)
    options = ["--seed", str(arguments.seed), "--threads", str(arguments.threads)]

    rows = [["tools", *VERDICTS], ["---"] * (1 + len(VERDICTS))]
    with hosted(llama, model, home, reporter, context=DEFAULT_CONTEXT, arguments=options) as (
        server,
        endpoint,
    ):
        for way, is_native in WAYS.items():
            if is_native and not endpoint.tools:
                continue
            engine = server, msgspec.structs.replace(endpoint, tools=is_native)
            counts: Counter[str] = Counter()
            for request in islice(requests(), arguments.requests):
                step = answer(engine, request)
                counts[found := verdict(request, step)] += 1
                if arguments.show:
                    made = [(call.name, call.arguments) for call in step.calls]
                    print(f"{found}: {request.question} {step.text!r} {made}", flush=True)
            rows.append([way, *(str(counts[each]) for each in VERDICTS)])
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
