"""Writes the support table in the manual, and the baseline levels for `trainready matrix --check`."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

from trainready.cli import guarded
from trainready.core import documents
from trainready.core.errors import BadInput, TrainreadyError
from trainready.env.runtime_wheel import kernels_hash
from trainready.hardware.manifests import load_manifests
from trainready.matrix import evidence_files, render
from trainready.matrix.rows import Row, baseline_of, losses, offline_rows
from trainready_runtime.core.storage import replace_file

PAGE = "docs/start/status.md"
TABLE = re.compile(r"(?<=<!-- support table: ci/support_table.py -->\n).*?(?=<!-- end -->)", re.S)


def current_rows(root: Path) -> list[Row]:
    return offline_rows(load_manifests(), evidence_files.read_records(root / "ci/evidence"), kernels_hash())


def generated(root: Path) -> dict[Path, str]:
    """Returns the text that each generated file should have."""
    rows = current_rows(root)
    ran = "".join(
        f"- {row.key.preset}: {row.note}\n" for row in rows if row.level == "verified" and not row.placed
    )
    table = f"{render.markdown(rows)}\nThe verified runs, whose torch may be older than a plan's:\n\n{ran}"
    page, count = TABLE.subn(lambda _: table, (root / PAGE).read_text(encoding="utf-8"))
    if count != 1:
        raise TrainreadyError(
            f"{PAGE} has lost the marks around its support table", hint="restore them from git"
        )
    return {root / PAGE: page, root / "ci/matrix.json": documents.encode(baseline_of(rows))}


def update(root: Path, *, check: bool) -> None:
    for path, text in generated(root).items():
        if path.exists() and path.read_text(encoding="utf-8") == text:
            continue
        if check:
            raise TrainreadyError(f"{path.name} is stale", hint="python ci/support_table.py")
        if path.name == "matrix.json" and path.exists():
            old = documents.read(path, evidence_files.Baseline, BadInput, "delete it")
            for name, what in losses(current_rows(root), old).items():
                print(f"warning: {name}: {what}", file=sys.stderr)
        replace_file(path, text.encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if either is stale")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[1])
    options = parser.parse_args()
    sys.exit(guarded(lambda: update(options.root, check=options.check)))
