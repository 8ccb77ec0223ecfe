"""The `bench` command."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from trainready.cli import options
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.subcommand import subcommand
from trainready.core import documents
from trainready.core.errors import BadInput, Command, InternalError, TrainreadyError
from trainready.core.home import Home
from trainready.core.text import memory_size
from trainready.env.api.verify import VerifyRequest, explain_failure, verify
from trainready.env.store.evidence import Benchmark, Evidence
from trainready.env.verify.smoke import VerifyOptions
from trainready_runtime.core.protocol import BenchFamily

INVITATION = "Attach it to an issue where you got trainready, and the support table can show this machine."


@subcommand()
def command(
    *,
    family: Annotated[
        BenchFamily,
        typer.Option(case_sensitive=False, help="The kind of model to time. moe is a mixture of experts."),
    ] = "llama",
    file: Annotated[
        Path | None,
        options.path_option(
            "-o", "--output", metavar="FILE", help="The record's file. Default: a name with the time."
        ),
    ] = None,
    python: options.ExternalPython = None,
    backend: options.ExpectedBackend = None,
    as_json: options.Json = False,
) -> None:
    file = file or Path(f"trainready-bench-{documents.now().replace(':', '')}.json")
    if file.exists() or not file.parent.is_dir():
        problem = "exists" if file.exists() else "is in a folder that does not exist"
        raise BadInput(f"{file} {problem}", hint="name a new file with `--output`")
    home, request = Home.locate(), VerifyRequest(VerifyOptions(bench=family), python, backend)
    evidence = verify(home, request, ConsoleReporter(None if python else home.log))
    benchmark = evidence.benchmark
    if not benchmark:
        raise _failure(home, request, evidence)
    arguments = "" if family == "llama" else f" --family {family}"
    evidence = replace(evidence, command=f"trainready bench{arguments}")  # without this machine's paths
    documents.write(file, evidence)
    if as_json:
        output.show_json(evidence)
    else:
        _show(benchmark, evidence)
    output.say(f"\nThe record is in {file}. {INVITATION}", sys.stderr)


def _failure(home: Home, request: VerifyRequest, evidence: Evidence) -> TrainreadyError:
    trains = any(check.name == "adapter_reload" and check.status == "passed" for check in evidence.checks)
    if not trains:
        return explain_failure(home, request, evidence)
    cause = f"the environment trains, but timing it failed: {evidence.cause}"
    if evidence.blame == "internal" and not request.python:
        return InternalError(cause, details=f"The traceback is in {home.log}.")
    hint = ("check that nothing else is using the device or its memory, and run ", Command("bench"), " again")
    return TrainreadyError(cause, hint=evidence.hint or hint)


def _show(benchmark: Benchmark, evidence: Evidence) -> None:
    batch = f"{benchmark.rows} rows of {benchmark.tokens:,} tokens per step"
    output.say(
        f"LoRA on the shape of {benchmark.shape}, {batch}, on {evidence.device_name} in {evidence.dtype}\n"
    )
    rows = [("", "s/step", "tokens/s", "peak memory")]
    for name, result in benchmark.contenders.items():
        speed = benchmark.rows * benchmark.tokens / result.seconds
        memory = memory_size(result.peak_memory_bytes) if result.peak_memory_bytes else ""
        rows.append((name, f"{result.seconds:.3f}", f"{speed:,.0f}", memory))
    output.table(rows)
    ours = benchmark.contenders["trainready"]
    output.say("\n".join([f"\ntrainready used {ours.path}; {ours.plan}.", *ours.notices]))
