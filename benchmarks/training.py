"""Times `trainready train` beside its peers, one process after another on one device.

    python -m benchmarks.training default qlora      # on a GPU, where the peers are installed
    python -m benchmarks.training cpu                # transformers + PEFT alone

docs/reference/benchmarks.md has the method and the figures.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

GIB = 2**30
AT_PEERS_PEAK = {"max_memory": "peer"}


@dataclass(frozen=True)
class Table:
    """Contenders on the same model and tokens. The first is the peer that the others are measured by."""

    shape: str
    data: str
    rows: int
    tokens: int
    contenders: dict[str, tuple[str, dict[str, Any]]]
    steps: int = 6
    settings: dict[str, Any] = field(default_factory=dict)


def against_unsloth(micro_batch: int) -> dict[str, tuple[str, dict[str, Any]]]:
    return {
        "Unsloth": ("unsloth", {"micro_batch": micro_batch}),
        "ours, at its peak": ("ours", AT_PEERS_PEAK),
    }


LARGE, SMALL = "Llama-3.1-8B", "Llama-3.2-1B"
TABLES = {
    "default": Table(LARGE, "text", 8, 2048, {
        "Unsloth": ("unsloth", {"micro_batch": 2}),
        "ours": ("ours", {}),  # like its peer, the first of its side to fill Triton's cache
        "ours, again": ("ours", {}),
        "ours, at its peak": ("ours", AT_PEERS_PEAK),
        "ours, in 6 GiB": ("ours", {"max_memory": 6 * GIB}),
        "ours, in FP8": ("ours", {"fp8": True}),
        "Unsloth, no checkpointing": ("unsloth", {"micro_batch": 2, "checkpointing": False}),
        "Liger-Kernel": ("liger", {"micro_batch": 2, "checkpointing": True}),
        "transformers + PEFT": ("peft", {"micro_batch": 2, "checkpointing": True}),
        "the limit": ("limit", {}),
    }),
    "qlora": Table(LARGE, "text", 8, 2048, against_unsloth(2) | {
        "ours, in 3 GiB": ("ours", {"max_memory": 3 * GIB}),
    }, settings={"method": "qlora"}),
    "1b": Table(SMALL, "text", 8, 2048, against_unsloth(2) | {"ours": ("ours", {})}),
    "32k": Table(LARGE, "text", 1, 32768, against_unsloth(1), steps=4),
    "mixed": Table(LARGE, "chat", 32, 512, against_unsloth(4), steps=5),
    "grpo": Table(SMALL, "prompts", 8, 128, {
        "TRL": ("trl", {}), "ours, at its peak": ("ours", AT_PEERS_PEAK), "ours": ("ours", {}),
    }, steps=4, settings={"method": "grpo", "max_new_tokens": 128}),
    "cpu": Table("SmolLM2-135M", "chat", 8, 96, {
        "transformers + PEFT": ("peft", {"micro_batch": 8, "checkpointing": False}),
        "the same, 2 rows at a time": ("peft", {"micro_batch": 2, "checkpointing": False}),
        "the same, 1 row at a time": ("peft", {"micro_batch": 1, "checkpointing": False}),
        "ours": ("ours", {}),
    }, steps=8),
}  # fmt: skip


class Contender:
    """Its process imports its libraries, and then waits for its order."""

    def __init__(self, kind: str, backend: str) -> None:
        command = [
            sys.executable,
            str(Path(__file__).with_name("peers.py")),
            kind,
            backend,
            repr(time.time()),
        ]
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

    def run(self, order: dict[str, Any], patience: float) -> dict[str, Any]:
        with self.log, self.folder:
            try:
                result: dict[str, Any] = json.loads(self.child.communicate(json.dumps(order), patience)[0])
            except subprocess.TimeoutExpired:
                return self.dismiss(f"{self.log_tail()}\nno result after {patience:g} s; raise `--patience`")
            except ValueError:
                return self.dismiss(self.log_tail())
        return result

    def log_tail(self) -> str:
        self.log.seek(0)
        return self.log.read()[-2500:]

    def dismiss(self, why: str) -> dict[str, Any]:
        self.child.kill()
        return {"failed": why}


def last_line(log: str) -> str:
    return log.strip().rpartition("\n")[2][:200]


def line(name: str, result: dict[str, Any], peer: dict[str, Any]) -> str:
    if "failed" in result:
        return f"| {name} | failed: {last_line(result['failed'])} |"
    memory = [
        f"{result[key] / GIB:.1f}" if key in result else ""
        for key in ("peak_memory_bytes", "peak_reserved_bytes")
    ]
    ratio = f"{peer['seconds'] / result['seconds']:.2f}x" if "seconds" in peer else ""
    start = f"{result['start_seconds']:.0f}" if "start_seconds" in result else ""
    cells = [name, f"{result['seconds']:.3f}", ratio, *memory, start, result.get("plan", "")]
    return f"| {' | '.join(cells)} |"


def main() -> int:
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
    parser.add_argument("--ahead", type=int, default=0, help="so many contenders import while one runs")
    parser.add_argument("--patience", type=float, default=600, help="seconds for each contender")
    options = parser.parse_args()

    if options.ahead < 0:
        parser.error("--ahead cannot be negative")
    if not 0 < options.patience < 10**6:
        parser.error("--patience must be a positive number of seconds, under a million")
    names = {name: None for key in options.tables for name in TABLES[key].contenders}
    if unknown := set(options.only or ()) - set(names):
        parser.error(f"there is no `{min(unknown)}` among: {'; '.join(names)}")

    turns = [
        (key, name, kind, own)
        for key in options.tables
        for name, (kind, own) in TABLES[key].contenders.items()
        if name in (options.only or [name])
    ]
    backends = {key: "cpu" if key == "cpu" else options.backend for key in options.tables}
    waiting: list[Contender] = []
    peers: dict[str, dict[str, Any]] = {}
    failures = 0
    print(
        "| contender | s a step | speed | GiB allocated | GiB reserved | s to the first step | how |\n"
        + "|---" * 7
        + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for place, (key, name, _, own) in enumerate(turns):
            waiting += [
                Contender(each[2], backends[each[0]])
                for each in turns[len(waiting) : place + 1 + options.ahead]
            ]
            table, folder = TABLES[key], (options.folder or Path(scratch)).resolve()
            order: dict[str, Any] = {
                **vars(table),
                "contenders": None,
                "model": str(folder / table.shape),
                "file": str(folder / f"{key}.jsonl"),
            }
            if not Path(order["file"]).exists() and "failed" in (
                made := Contender("make", backends[key]).run(order, 600)
            ):
                other = "; without a GPU, ask for the table `cpu`" * (key != "cpu")
                sys.exit(f"no model could be made for {backends[key]}: {last_line(made['failed'])}{other}")
            cap = {"max_memory": peers.get(key, {}).get("peak_memory_bytes")} if own == AT_PEERS_PEAK else {}
            if None in cap.values():
                result = waiting[place].dismiss("its peer gave no peak to keep within")
            else:
                result = waiting[place].run(order | {"options": own | cap}, options.patience)
            if name == next(iter(table.contenders)):
                peers[key] = result
            failures += "failed" in result
            print(line(f"{key}: {name}", result, peers.get(key, {})), flush=True)
            if options.json:
                print(json.dumps({"table": key, "contender": name, **result}), file=options.json, flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
