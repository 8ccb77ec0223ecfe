"""Measures what `serve` and `chat` cost beside a bare llama-server of the same build, in one run.

    python -m benchmarks.serving MODEL [--rounds N] [--tokens N]

It uses the install in TRAINREADY_HOME. In each round all three generate the same greedy answer, in a rotating
order. Each is timed from its first token to its last.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import psutil

from benchmarks.manager import report
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.llamacpp.build import LlamaCpp
from trainready.llamacpp.provide import require_llama
from trainready.llamacpp.server import LOOPBACK, client_for, free_port, new_key, url_of
from trainready.serve.models import find_model

PROMPT = "Write a long story about a lighthouse keeper."
TRAINREADY = [sys.executable, "-m", "trainready"]
TARGET_PERCENT = 3


@contextmanager
def bare(llama: LlamaCpp, file: Path) -> Iterator[httpx.Client]:
    """Runs llama-server with its own defaults, on the same device."""
    port, key = free_port(), new_key()
    devices = ",".join(device.id for device in llama.devices) or "none"
    command = [str(llama.program("llama-server")), "-m", str(file), "--device", devices, "--port", str(port)]
    env, quiet = llama.variables() | {"LLAMA_API_KEY": key}, subprocess.DEVNULL
    with subprocess.Popen(command, env=env, stdout=quiet, stderr=quiet) as server:
        try:
            client = client_for(url_of(LOOPBACK, port), key)
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.1)
            yield client
        finally:
            server.kill()


@contextmanager
def served(file: Path) -> Iterator[httpx.Client]:
    command = [*TRAINREADY, "serve", str(file), "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as serve:
        try:
            assert serve.stdout
            text = ""
            while not text.endswith("\n}\n") and (line := serve.stdout.readline()):
                text += line
            endpoint = json.loads(text)
            yield client_for(endpoint["url"], endpoint["api_key"])
        finally:
            serve.terminate()


def servers_rate(client: httpx.Client, tokens: int) -> float:
    """Returns tokens a second by the server's own clock. Nothing is streamed, so the client takes no core."""
    body = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0, "max_tokens": tokens}
    timings = client.post("/v1/chat/completions", json=body).raise_for_status().json()["timings"]
    return float((timings["predicted_n"] - 1) / timings["predicted_ms"] * 1000)


def chats_rate(file: Path, tokens: int, costs: list[float]) -> float:
    """Returns tokens a second as `chat` prints them, and adds its own CPU seconds a token to `costs`."""
    command = [*TRAINREADY, "chat", str(file), PROMPT, "--temperature", "0", "--max-tokens", str(tokens)]
    pipe = subprocess.PIPE
    with psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True) as chat:
        chat.stdout.read(1)
        started, used = time.perf_counter(), sum(chat.cpu_times()[:2])
        for line in chat.stderr:
            if found := re.search(r"answer: ([\d,]+) tokens", line):
                seconds, steps = time.perf_counter() - started, int(found[1].replace(",", "")) - 1
                costs.append((sum(chat.cpu_times()[:2]) - used) / steps)
                return steps / seconds
    sys.exit("`trainready chat` gave no answer")


def take_turns(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Returns each contender's rate in each round."""
    names = list(contenders)
    rates: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            rates[name].append(contenders[name]())
    return {name: each[1:] for name, each in rates.items()}  # the first round warms up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=256)
    arguments = parser.parse_args()
    home, tokens = Home.locate(), arguments.tokens
    costs: list[float] = []
    file, llama = find_model(arguments.model, home, Reporter()).file, require_llama(home, Reporter())
    with bare(llama, file) as theirs, served(file) as ours:
        contenders: dict[str, Callable[[], float]] = {
            "bare": partial(servers_rate, theirs, tokens),
            "serve": partial(servers_rate, ours, tokens),
            "chat": partial(chats_rate, file, tokens, costs),
        }
        rates = take_turns(contenders, arguments.rounds)
    print(f"bare llama-server: {statistics.median(rates['bare']):.1f} tokens a second")
    for name in ("serve", "chat"):
        shares = [100 * (1 - own / peer) for own, peer in zip(rates[name], rates["bare"], strict=True)]
        low, median, high = statistics.quantiles(shares, n=4)
        detail = f"{statistics.median(rates[name]):.1f} tokens a second; quartiles {low:.1f}% and {high:.1f}%"
        report(f"{name}'s share", detail, median, TARGET_PERCENT, "%")
    print(f"chat's own process: {statistics.mean(costs) * 1000:.2f} ms of CPU a token")


if __name__ == "__main__":
    main()
