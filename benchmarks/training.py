"""Times `trainready train` beside its peers, one process after another on one device.

    python -m benchmarks.training default qlora      # on a GPU, where the peers are installed
    python -m benchmarks.training cpu                # transformers + PEFT alone

docs/reference/benchmarks.md has the method and the results.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

GIB = 2**30
AT_PEERS_PEAK = {"max_memory": "peer"}  # limits VRAM to the peak that the table's first contender reached
SETUP_TIMEOUT = 600  # seconds to write a random model and its data
COLUMNS = (
    "contender",
    "s a step",
    "speed",
    "GiB allocated",
    "GiB reserved",
    "GiB planned",
    "s to the first step",
    "how",
)

Json = dict[str, Any]
Entry = tuple[str, Json]
"""A kind of contender that peers.py knows, and its options."""


@dataclass(frozen=True, kw_only=True)
class Table:
    """Contenders that train the same model on the same tokens. The others are compared with the first."""

    shape: str
    data: str = "text"
    rows: int = 8
    tokens: int = 2048  # in each row
    steps: int = 6
    settings: Json = field(default_factory=dict)
    contenders: dict[str, Entry]


def against_unsloth(micro_batch: int) -> dict[str, Entry]:
    return {
        "Unsloth": ("unsloth", {"micro_batch": micro_batch}),
        "ours, at its peak": ("ours", AT_PEERS_PEAK),
    }


def with_cap(gib: int, micro_batch: int = 2) -> dict[str, Entry]:
    """Returns Unsloth, and ours at Unsloth's peak, with default settings and within `gib` of VRAM."""
    capped = {"max_memory": gib * GIB}
    return against_unsloth(micro_batch) | {"ours": ("ours", {}), f"ours, in {gib} GiB": ("ours", capped)}


IN_TRL: dict[str, Entry] = {
    "ours": ("ours", {}),
    "SFTTrainer + accelerate": ("accelerate", {"micro_batch": 2}),
}
LARGE, SMALL = "Llama-3.1-8B", "Llama-3.2-1B"
TABLES = {
    "default": Table(
        shape=LARGE,
        contenders={
            "Unsloth": ("unsloth", {"micro_batch": 2}),
            "ours": ("ours", {}),  # starts with an empty Triton cache, as Unsloth does
            "ours, again": ("ours", {}),
            "ours, at its peak": ("ours", AT_PEERS_PEAK),
            "ours, in 6 GiB": ("ours", {"max_memory": 6 * GIB}),
            "ours, in FP8": ("ours", {"fp8": True}),
            "Unsloth, no checkpointing": ("unsloth", {"micro_batch": 2, "checkpointing": False}),
            "Liger-Kernel": ("liger", {"micro_batch": 2, "checkpointing": True}),
            "transformers + PEFT": ("peft", {"micro_batch": 2, "checkpointing": True}),
            "the limit": ("limit", {}),
        },
    ),
    "qlora": Table(
        shape=LARGE,
        settings={"method": "qlora"},
        contenders=against_unsloth(2) | {"ours, in 3 GiB": ("ours", {"max_memory": 3 * GIB})},
    ),
    "1b": Table(shape=SMALL, contenders=against_unsloth(2) | {"ours": ("ours", {})}),
    "32k": Table(shape=LARGE, rows=1, tokens=32768, steps=4, contenders=against_unsloth(1)),
    "mixed": Table(shape=LARGE, data="chat", rows=32, tokens=512, steps=5, contenders=against_unsloth(4)),
    "grpo": Table(
        shape=SMALL,
        data="prompts",
        tokens=128,
        steps=4,
        settings={"method": "grpo", "max_new_tokens": 128},
        contenders={"TRL": ("trl", {}), "ours, at its peak": ("ours", AT_PEERS_PEAK), "ours": ("ours", {})},
    ),
    "qwen3.5": Table(shape="Qwen3.5-9B", contenders=with_cap(6)),
    "qwen3.5-2b": Table(shape="Qwen3.5-2B", contenders=with_cap(3)),
    "trl": Table(shape=LARGE, contenders=IN_TRL),
    "trl-qwen3.5": Table(shape="Qwen3.5-9B", contenders=IN_TRL),
    "gemma4": Table(shape="Gemma-4-12B", contenders=with_cap(8)),
    "gemma4-16k": Table(
        shape="Gemma-4-12B",
        rows=1,
        tokens=16384,
        steps=4,
        settings={"method": "qlora"},
        contenders=with_cap(8, micro_batch=1),
    ),
    "gemma4-e2b": Table(shape="Gemma-4-E2B", contenders=with_cap(4)),
    "moe": Table(shape="Qwen3-30B-A3B-12-layers", contenders=against_unsloth(2) | {"ours": ("ours", {})}),
    "images": Table(
        shape="Qwen3.5-9B-vision",
        data="images",
        contenders={
            "Unsloth": ("unsloth-images", {"micro_batch": 2}),
            "ours, at its peak": ("ours", AT_PEERS_PEAK),
            "ours": ("ours", {}),
        },
    ),
    "cpu": Table(
        shape="SmolLM2-135M",
        data="chat",
        tokens=96,
        steps=8,
        contenders={
            "transformers + PEFT": ("peft", {"micro_batch": 8, "checkpointing": False}),
            "the same, 2 rows at a time": ("peft", {"micro_batch": 2, "checkpointing": False}),
            "the same, 1 row at a time": ("peft", {"micro_batch": 1, "checkpointing": False}),
            "ours": ("ours", {}),
        },
    ),
}


@dataclass(frozen=True)
class Turn:
    """One contender of one table."""

    table: str
    name: str
    kind: str
    options: Json
    backend: str


class Contender:
    """A process of peers.py. It imports its libraries at once, and then waits for its request."""

    def __init__(self, kind: str, backend: str) -> None:
        script = Path(__file__).with_name("peers.py")
        command = [sys.executable, str(script), kind, backend, repr(time.time())]
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.folder = tempfile.TemporaryDirectory()  # Unsloth writes its compiled code where it runs
        self.child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            cwd=self.folder.name,
        )

    def run(self, request: Json, timeout: float) -> Json:
        """Returns the contender's metrics, or under "failed" the end of its log."""
        with self.log, self.folder:
            try:
                output, _ = self.child.communicate(json.dumps(request), timeout)
                result: Json = json.loads(output)
            except subprocess.TimeoutExpired:
                return self.fail(f"{self.log_tail()}\nno result after {timeout:g} s; raise `--timeout`")
            except ValueError:
                return self.fail(self.log_tail())
        return result

    def log_tail(self) -> str:
        self.log.seek(0)
        return self.log.read()[-2500:]

    def fail(self, reason: str) -> Json:
        self.child.kill()
        return {"failed": reason}


def last_line(log: str) -> str:
    return log.strip().rpartition("\n")[2][:200]


def table_row(name: str, result: Json, peer: Json) -> str:
    """Returns the result as a row of a Markdown table."""
    if "failed" in result:
        return f"| {name} | failed: {last_line(result['failed'])} |"
    memory = [
        f"{result[key] / GIB:.1f}" if key in result else ""
        for key in ("peak_memory_bytes", "peak_reserved_bytes", "expected_memory_bytes")
    ]
    ratio = f"{peer['seconds'] / result['seconds']:.2f}x" if "seconds" in peer else ""
    start = f"{result['start_seconds']:.0f}" if "start_seconds" in result else ""
    cells = [name, f"{result['seconds']:.3f}", ratio, *memory, start, result.get("plan", "")]
    return f"| {' | '.join(cells)} |"


def prepare_request(turn: Turn, folder: Path) -> Json:
    """Returns what peers.py needs to know of the table, after writing its model and data if they are new."""
    table, data_file = TABLES[turn.table], folder / f"{turn.table}.jsonl"
    request = vars(table) | {"contenders": None, "model": str(folder / table.shape), "file": str(data_file)}
    if not data_file.exists():
        made = Contender("make", turn.backend).run(request, SETUP_TIMEOUT)
        if "failed" in made:
            hint = "" if turn.backend == "cpu" else "; without a GPU, ask for the table `cpu`"
            sys.exit(f"no model could be made for {turn.backend}: {last_line(made['failed'])}{hint}")
    return request


def take_turn(turn: Turn, contender: Contender, request: Json, peer: Json, timeout: float) -> Json:
    options = turn.options
    if options == AT_PEERS_PEAK:
        if peer.get("peak_memory_bytes") is None:
            return contender.fail("its peer gave no peak to keep within")
        options = {"max_memory": peer["peak_memory_bytes"]}
    return contender.run(request | {"options": options}, timeout)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--backend", default="cuda", choices=("cuda", "rocm"), help="for all tables but cpu")
    parser.add_argument("--only", action="append", help="a contender's name; may be repeated")
    parser.add_argument("--folder", type=Path, help="keeps the random models between runs")
    parser.add_argument(
        "--json", type=argparse.FileType("a"), help="adds a line for each contender to this file"
    )
    parser.add_argument("--ahead", type=int, default=0, help="how many contenders import while one runs")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each contender")
    arguments = parser.parse_args()

    if arguments.ahead < 0:
        parser.error("--ahead cannot be negative")
    if not 0 < arguments.timeout < 10**6:
        parser.error("--timeout must be a positive number of seconds, under a million")
    names = dict.fromkeys(name for table in arguments.tables for name in TABLES[table].contenders)
    unknown = set(arguments.only or ()) - set(names)
    if unknown:
        parser.error(f"there is no `{min(unknown)}` among: {'; '.join(names)}")
    return arguments


def chosen_turns(arguments: argparse.Namespace) -> Iterator[Turn]:
    for table in arguments.tables:
        backend = "cpu" if table == "cpu" else arguments.backend
        for name, (kind, options) in TABLES[table].contenders.items():
            if not arguments.only or name in arguments.only:
                yield Turn(table, name, kind, options, backend)


def main() -> int:
    arguments = parse_arguments()
    turns = list(chosen_turns(arguments))
    started: list[Contender] = []
    peers: dict[str, Json] = {}  # the result of each table's first contender
    failed = False
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).resolve()
        for index, turn in enumerate(turns):
            for upcoming in turns[len(started) : index + 1 + arguments.ahead]:
                started.append(Contender(upcoming.kind, upcoming.backend))
            request = prepare_request(turn, folder)
            result = take_turn(turn, started[index], request, peers.get(turn.table, {}), arguments.timeout)
            if turn.name == next(iter(TABLES[turn.table].contenders)):
                peers[turn.table] = result
            failed |= "failed" in result
            print(table_row(f"{turn.table}: {turn.name}", result, peers.get(turn.table, {})), flush=True)
            if arguments.json:
                line = {"table": turn.table, "contender": turn.name, **result}
                print(json.dumps(line), file=arguments.json, flush=True)
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
