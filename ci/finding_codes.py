"""Writes the table of finding codes in the manual."""

from __future__ import annotations

from pathlib import Path

from trainready.core.findings import CODES

PAGE = Path(__file__).parents[1] / "docs/reference/findings.md"
HEADER = "| code | meaning |\n|---|---|\n"


def with_fresh_table(page: str) -> str:
    rows = "".join(f"| `{code}` | {meaning} |\n" for code, meaning in sorted(CODES.items()))
    return page.partition(HEADER)[0] + HEADER + rows


if __name__ == "__main__":
    PAGE.write_text(with_fresh_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
