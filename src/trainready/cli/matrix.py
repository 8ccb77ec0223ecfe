"""`matrix`: how far each kind of machine has been proven."""

from __future__ import annotations

import sys
from argparse import Namespace

from trainready.cli import planning
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.core.errors import TrainreadyError
from trainready.core.home import Home
from trainready.env.runtime_wheel import kernels_hash
from trainready.hardware.manifests import load_manifests
from trainready.matrix import evidence_files, render
from trainready.matrix.rows import losses, offline_rows, profile_names
from trainready.resolve.profile_placement import require_known


def matrix(arguments: Namespace) -> int:
    folder, online = arguments.evidence or evidence_files.default_folder(), not arguments.offline
    filed = evidence_files.read_proofs(folder)
    manifests, only = load_manifests(Home.locate().manifests), planning.profiles_in(arguments.profile)
    require_known(sorted(only), profile_names(manifests), "--profile")
    rows = offline_rows(manifests, filed, kernels_hash(), only)
    levels = evidence_files.read_baseline().levels if arguments.check else {}
    baseline = evidence_files.Baseline(
        {n: level for n, level in levels.items() if not only or n.split()[-1] in only}
    )
    if online:
        from trainready.matrix.resolution import resolved_rows

        rows = resolved_rows(rows, ConsoleReporter())
    lost = losses(rows, baseline)
    kind = "json" if arguments.json else arguments.format
    # All the rows are thousands, and GitHub takes 256 jobs.
    detailed = [row for row in rows if only or row.key.profile == evidence_files.BASE]
    if kind == "json":
        output.show_json({"rows": [row.document() for row in rows], "lost": lost})
    elif kind == "table":
        output.table(render.table(detailed, online=online))
        if not only:
            output.say("\nEach profile's best row; `--profile NAME` lists them all.")
            output.table(render.summary(rows))
    elif kind == "junit":
        sys.stdout.write(render.junit(rows, lost, online=online))
    else:
        sys.stdout.write(render.markdown(rows) if kind == "markdown" else render.github(detailed))
    if unchecked := online and sum(bool(row.build) and row.resolution == "not checked" for row in rows):
        output.labelled("warning", f"{unchecked} rows were not checked: an index did not answer", sys.stderr)
    if failed := sum(row.resolution == "failed" for row in rows):
        output.labelled("warning", f"{failed} rows do not resolve; `--check` lists them", sys.stderr)
    if not (arguments.check and lost):
        return 0
    details = "\n".join(f"{name}: {what}" for name, what in lost.items())
    hint = "mend the manifests or the evidence; if the loss is meant, run `python ci/support_table.py`"
    if filed.has_stale_records(kernels_hash()):
        hint = "the kernels have changed, so their records must be made again; see docs/dev/support-matrix.md"
    output.show_error(TrainreadyError("the matrix has lost ground", details=details, hint=hint))
    return 1
