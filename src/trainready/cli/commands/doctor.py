"""The `doctor` command."""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from trainready.cli import options
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.render.prompts import confirmation
from trainready.cli.subcommand import subcommand
from trainready.core.errors import BadInput
from trainready.core.findings import errors_in
from trainready.core.home import Home
from trainready.core.text import listed, plural
from trainready.doctor import api
from trainready.doctor.api import DoctorRequest, Examination


@subcommand()
def command(
    context: typer.Context,
    *,
    name: options.Name = None,
    fix: Annotated[bool, typer.Option("--fix", help="Repair what can be repaired, then verify.")] = False,
    yes: options.Yes = False,
    deep: Annotated[
        bool, typer.Option("--deep", help="Also hash the files, try imports and run the smoke fine-tune.")
    ] = False,
    python: Annotated[
        Path | None, options.path_option("--python", metavar="PATH", help="Examine an external environment.")
    ] = None,
    report: Annotated[
        Path | None, options.path_option("--report", metavar="FILE", help="Write an anonymous bug report.")
    ] = None,
    snapshot: options.SnapshotFile = None,
    as_json: options.Json = False,
) -> int:
    if snapshot and fix:
        message = "`--fix` repairs this machine, and `--machine` replays another"
        raise BadInput(message, hint="leave one of them out")
    home, confirm = Home.locate(name), confirmation(context.obj, yes=yes)
    if report:
        api.confirm_report_path(report, confirm)
    reporter = ConsoleReporter(home.log if home.marker.exists() else None)
    request = DoctorRequest(deep=deep, python=python, snapshot=snapshot, will_repair=fix)
    examination = api.examine(home, request, reporter)
    if report:
        api.write_report(report, examination)
        notice = f"Wrote {report}, without names, tokens or serial numbers. Read it before you share it."
        output.say(notice, sys.stderr)
    if fix and examination.repairable:
        output.show_findings(examination.repairable, sys.stderr)
        examination = api.repair(examination, reporter, confirm)
    if as_json:
        output.show_json(examination.document())
    else:
        _show(examination)
    return 1 if errors_in(examination.findings) else 0


def _show(examination: Examination) -> None:
    seen = examination.case.seen
    if seen.packages:
        build = seen.builds.get("torch")
        torch = build.version if build else seen.versions.get("torch", "absent")
        python = f", Python {seen.interpreter.version}" if seen.interpreter else ""
        output.say(f"{seen.path}: torch {torch}{python}, {len(seen.packages)} packages")
    output.show_findings(examination.findings)
    repaired = f"Repaired {len(examination.repaired)}. " if examination.repaired else ""
    output.say(f"\n{repaired}{_verdict(examination)}.")


def _verdict(examination: Examination) -> str:
    findings = examination.findings
    counts = Counter(finding.severity for finding in findings if finding.severity != "info")
    if counts:
        return f"Found {listed(plural(count, severity) for severity, count in counts.items())}"
    is_known = all(finding.code != "torch-unknown" for finding in findings)
    if "torch" in examination.case.seen.builds and is_known:
        return "Nothing is wrong: its torch suits this machine"
    return "Nothing is wrong"
