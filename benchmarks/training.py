"""Times `trainready train` beside its peers, on one device.

    python -m benchmarks.training default qlora      # on a GPU, where the peers are installed
    python -m benchmarks.training cpu                # transformers + PEFT alone

docs/reference/benchmarks.md has the method and the results.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.scheduler import Scheduler, Turn
from benchmarks.tables import GIB, TABLES, Json

MEMORY_COLUMNS = {
    "GiB allocated": "peak_memory_bytes",
    "GiB reserved": "peak_reserved_bytes",
    "GiB planned": "expected_memory_bytes",
    "GiB of host memory": "peak_host_bytes",
}
COLUMNS = ("contender", "s a step", "speed", *MEMORY_COLUMNS, "s to the first step", "how")


def last_line(log: str) -> str:
    return log.strip().rpartition("\n")[2][-300:]


def table_row(name: str, result: Json, peer: Json) -> str:
    """Returns the result as a row of a Markdown table."""
    if "failed" in result:
        return f"| {name} | failed: {last_line(result['failed'])} |"
    memory = [f"{result[key] / GIB:.1f}" if key in result else "" for key in MEMORY_COLUMNS.values()]
    ratio = f"{peer['seconds'] / result['seconds']:.2f}x" if "seconds" in peer else ""
    start = f"{result['start_seconds']:.0f}"
    how = result.get("plan", "")
    if "reading_seconds" in result:
        gib, seconds = result["drive_bytes"] / GIB, result["reading_seconds"]
        how += f"; only reading its {gib:.0f} GiB takes {seconds:.1f} s"
    cells = [name, f"{result['seconds']:.3f}", ratio, *memory, start, how]
    return f"| {' | '.join(cells)} |"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--backend", default="cuda", choices=("cuda", "rocm"), help="for all tables but cpu")
    parser.add_argument("--only", action="append", help="a contender's name; may be repeated")
    parser.add_argument(
        "--folder",
        type=Path,
        action="append",
        help="on a disk for the random models; may be repeated; by default a temporary one",
    )
    parser.add_argument(
        "--host-gib",
        type=int,
        metavar="N",
        help="trainready's --max-host-memory; without it, plans depend on the RAM that the peers leave",
    )
    parser.add_argument(
        "--json", type=argparse.FileType("a"), help="adds a line for each contender to this file"
    )
    parser.add_argument(
        "--background",
        type=int,
        default=0,
        metavar="N",
        help="how many peers may warm up at once, beside ours",
    )
    parser.add_argument("--peer-python", default=sys.executable, help="of the peers' own environment")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each contender")
    arguments = parser.parse_args()

    if arguments.background < 0:
        parser.error("--background cannot be negative")
    if arguments.host_gib is not None and arguments.host_gib <= 0:
        parser.error("--host-gib must be positive")
    if not all(folder.is_dir() for folder in arguments.folder or ()):
        parser.error("--folder must name a folder that exists")
    if not 0 < arguments.timeout < 10**6:
        parser.error("--timeout must be a positive number of seconds, under a million")
    names = dict.fromkeys(name for table in arguments.tables for name in TABLES[table].contenders)
    unknown = set(arguments.only or ()) - set(names)
    if unknown:
        parser.error(f"there is no `{min(unknown)}` among: {'; '.join(names)}")
    return arguments


def chosen_turns(arguments: argparse.Namespace) -> Iterator[Turn]:
    for table in dict.fromkeys(arguments.tables):
        for name in TABLES[table].contenders:
            if not arguments.only or name in arguments.only:
                yield Turn(table, name, "cpu" if table == "cpu" else arguments.backend)


def main() -> int:
    arguments = parse_arguments()
    turns = list(chosen_turns(arguments))
    own_options = {"max_host_memory": arguments.host_gib * GIB} if arguments.host_gib else {}
    with ExitStack() as stack:
        temporary = [tempfile.TemporaryDirectory(dir=each) for each in arguments.folder or [None]]
        folders = [Path(stack.enter_context(each)).resolve() for each in temporary]
        scheduler = Scheduler(
            turns, folders, arguments.background, arguments.timeout, arguments.peer_python, own_options
        )
        results = scheduler.results
        for turn in scheduler.run():
            print(table_row(f"{turn.table}: {turn.name}", results[turn], {}), file=sys.stderr, flush=True)
            if arguments.json:
                line = {"table": turn.table, "contender": turn.name, **results[turn]}
                print(json.dumps(line), file=arguments.json, flush=True)
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for turn in turns:
        print(table_row(f"{turn.table}: {turn.name}", results[turn], results.get(turn.peer, {})))
    return int(any("failed" in result for result in results.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
