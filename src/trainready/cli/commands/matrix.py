"""The `matrix` command."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from trainready.cli import options
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.subcommand import subcommand
from trainready.core.errors import TrainreadyError
from trainready.core.home import Home
from trainready.env.api.choices import profile_names
from trainready.env.runtime_wheel import kernels_hash
from trainready.hardware.manifests import load_manifests
from trainready.matrix import evidence_files, render
from trainready.matrix import rows as matrix_rows
from trainready.resolve.profile_placement import require_known

Format = Literal["table", "json", "markdown", "junit", "github"]


@subcommand(exclusive=[("--json", "--format")])
def command(
    *,
    offline: Annotated[
        bool, typer.Option("--offline", help="Do not resolve the rows against the package indexes.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Fail if a row is below its level in the baseline.")
    ] = False,
    profiles: Annotated[
        list[str] | None,
        typer.Option(
            "--profile", metavar="NAME", help="Show only this profile's rows, such as base or vllm."
        ),
    ] = None,
    evidence: Annotated[
        Path | None, options.path_option("--evidence", metavar="DIR", help="The folder of evidence records.")
    ] = None,
    as_json: options.Json = False,
    output_format: Annotated[Format, typer.Option("--format", help="The output format.")] = "table",
) -> int:
    records = evidence_files.read_records(evidence or evidence_files.default_folder())
    manifests, only = load_manifests(Home.locate().manifests), set(profile_names(profiles))
    require_known(sorted(only), matrix_rows.profile_names(manifests), "--profile")
    rows = matrix_rows.offline_rows(manifests, records, kernels_hash(), only)
    baseline = _baseline(only) if check else evidence_files.Baseline({})
    if not offline:
        from trainready.matrix.resolution import resolved_rows  # slow to import

        rows = resolved_rows(rows, ConsoleReporter())
    lost = matrix_rows.losses(rows, baseline)
    _show(rows, lost, "json" if as_json else output_format, is_filtered=bool(only), online=not offline)
    _warn_of_unresolved(rows, online=not offline)
    if not (check and lost):
        return 0
    details = "\n".join(f"{name}: {what}" for name, what in lost.items())
    hint = "fix the manifests or the evidence; if the loss is intended, run `python ci/support_table.py`"
    if records.has_stale_records(kernels_hash()):
        hint = "the kernels have changed: renew their evidence, as docs/dev/support-matrix.md describes"
    output.show_error(TrainreadyError("the support matrix has regressed", details=details, hint=hint))
    return 1


def _baseline(profiles: set[str]) -> evidence_files.Baseline:
    levels = evidence_files.read_baseline().levels
    if profiles:
        levels = {row: level for row, level in levels.items() if row.split()[-1] in profiles}
    return evidence_files.Baseline(levels)


def _show(
    rows: list[matrix_rows.Row], lost: dict[str, str], kind: Format, *, is_filtered: bool, online: bool
) -> None:
    # With every profile there are thousands of rows, and GitHub allows 256 jobs.
    detailed = [row for row in rows if is_filtered or row.key.profile == evidence_files.BASE]
    if kind == "json":
        output.show_json({"rows": [row.document() for row in rows], "lost": lost})
    elif kind == "table":
        output.table(render.table(detailed, online=online))
        if not is_filtered:
            output.say("\nEach profile's best row; `--profile NAME` lists them all.")
            output.table(render.summary(rows))
    elif kind == "junit":
        sys.stdout.write(render.junit(rows, lost, online=online))
    elif kind == "markdown":
        sys.stdout.write(render.markdown(rows))
    else:
        sys.stdout.write(render.github(detailed))


def _warn_of_unresolved(rows: list[matrix_rows.Row], *, online: bool) -> None:
    unchecked = sum(1 for row in rows if row.build and row.resolution == "not checked")
    if online and unchecked:
        output.warn(f"{unchecked} rows were not checked: an index did not answer")
    if failed := sum(1 for row in rows if row.resolution == "failed"):
        output.warn(f"{failed} rows do not resolve; `--check` lists them")
