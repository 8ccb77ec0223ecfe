"""`bench`: a verification, then training timed on this machine, in one record that can be sent in."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from trainready.cli import verify
from trainready.cli.render import output
from trainready.core import documents
from trainready.core.errors import BadInput, InternalError, TrainreadyError
from trainready.core.home import Home
from trainready.core.text import memory_size
from trainready.env.store.evidence import Benchmark
from trainready.env.verify.smoke import Options


def bench(arguments: Namespace) -> int:
    home = Home.locate()
    file = arguments.output or Path(f"trainready-bench-{documents.now().replace(':', '')}.json")
    if file.exists() or not file.parent.is_dir():
        problem = "exists" if file.exists() else "is in no existing folder"
        raise BadInput(f"{file} {problem}", hint="name a new file with `--output`")
    evidence = verify.gather_evidence(arguments, home, Options(bench=True))
    if not (timed := evidence.benchmark):
        if any(check.name == "adapter_reload" and check.status == "passed" for check in evidence.checks):
            cause = f"the environment trains, but timing it failed: {evidence.cause}"
            if evidence.blame == "internal" and not arguments.python:
                raise InternalError(cause, details=f"The traceback is in {home.log}.")
            hint = "see that nothing else holds the device or its memory, and run `trainready bench` again"
            raise TrainreadyError(cause, hint=hint)
        raise verify.failure(evidence, arguments, home)
    evidence = replace(evidence, command="trainready bench")  # without the paths of this machine
    documents.write(file, evidence)
    if arguments.json:
        output.show_json(evidence)
    else:
        step = f"{timed.rows} rows of {timed.tokens:,} tokens a step"
        output.say(
            f"LoRA on the shape of {timed.shape}, {step}, on {evidence.device_name} in {evidence.dtype}\n"
        )
        output.table([("", "s a step", "tokens/s", "peak memory"), *_rows(timed)])
        ours = timed.contenders["trainready"]
        output.say("\n".join([f"\ntrainready used {ours.path}; {ours.plan}.", *ours.notices]))
    invitation = (
        "Attach it to an issue where you got trainready, and the support table can show this machine."
    )
    output.say(f"\nThe record is in {file}. {invitation}", sys.stderr)
    return 0


def _rows(timed: Benchmark) -> Iterator[tuple[str, ...]]:
    for name, each in timed.contenders.items():
        memory = memory_size(each.peak_memory_bytes) if each.peak_memory_bytes else ""
        yield name, f"{each.seconds:.3f}", f"{timed.rows * timed.tokens / each.seconds:,.0f}", memory
