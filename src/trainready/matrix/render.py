"""Renders the matrix as a table, Markdown, JUnit XML or a GitHub Actions job matrix."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from xml.etree import ElementTree

from trainready.matrix.evidence_files import BASE, LEVELS
from trainready.matrix.rows import Row, limits

COLUMNS = {
    ("linux", "x86_64"): "Linux",
    ("wsl", "x86_64"): "WSL",
    ("windows", "x86_64"): "Windows",
    ("linux", "aarch64"): "Linux Arm",
    ("windows", "aarch64"): "Windows Arm",
    ("macos", "aarch64"): "macOS",
}
VENDORS = {"gf": "AMD", "sm": "NVIDIA", "xe": "Intel", "ap": "Apple", "cp": "CPU"}  # by how an arch begins
JOB_FIELDS = ("os", "host_arch", "arch", "profile", "backend", "torch_version", "level", "preset")
PROFILES_CAPTION = (
    "For each profile, the next table gives the highest level that any hardware of that kind reaches.\n"
    "*image* means that the profile runs in a container image published by its makers.\n"
)


def table(rows: Sequence[Row], *, online: bool) -> Iterator[list[str]]:
    index_header = ["INDEX"] if online else []
    yield ["ARCH", "SYSTEM", "PROFILE", "LEVEL", *index_header, "TORCH", "NOTE"]
    for row in rows:
        system = COLUMNS[row.key.os, row.key.host_arch]
        index = [row.resolution if row.build else ""] if online else []
        trouble = row.resolution_detail.partition("\n")[0] if row.resolution != "resolved" else ""
        note = "; ".join(filter(None, [row.note, limits(row), trouble]))
        yield [
            row.key.arch,
            system,
            row.key.profile,
            row.level,
            *index,
            row.build.version if row.build else "",
            note,
        ]


def summary(rows: Sequence[Row]) -> list[list[str]]:
    """Returns each profile's best level for each vendor. Profiles with equal levels share a line."""
    groups: dict[str, dict[str, list[Row]]] = {}
    for row in (row for row in rows if row.key.profile != BASE):
        groups.setdefault(row.key.profile, {}).setdefault(row.key.arch[:2], []).append(row)
    lines: dict[tuple[str, ...], list[str]] = {}
    for profile, vendors in groups.items():
        best = (max(vendors[each], key=lambda r: (LEVELS.index(r.level), bool(r.build))) for each in VENDORS)
        lines.setdefault(tuple(map(_cell, best)), []).append(profile)
    return [["profile", *VENDORS.values()], *([", ".join(names), *cells] for cells, names in lines.items())]


def _cell(row: Row) -> str:
    if not row.is_supported:
        return "no"
    return row.level if row.build else "image"


def _architectures(rows: Sequence[Row]) -> list[list[str]]:
    """Returns a table of levels by architecture and system. A vendor's equal lines are merged."""
    levels: dict[str, dict[tuple[str, str], str]] = {}
    for row in rows:
        levels.setdefault(row.key.arch, {})[row.key.os, row.key.host_arch] = _cell(row)
    lines: dict[tuple[str, ...], list[str]] = {}
    for arch, cells in levels.items():
        lines.setdefault((arch[:2], *(cells.get(column, "") for column in COLUMNS)), []).append(arch)
    body = ([", ".join(archs), *cells] for (_, *cells), archs in lines.items())
    return [["architecture", *COLUMNS.values()], *body]


def markdown(rows: Sequence[Row]) -> str:
    """Returns the first profile's table by architecture, followed by a summary of the other profiles."""

    def text(head: list[str], *body: list[str]) -> str:
        lines = "".join(f"| {' | '.join(cells)} |\n" for cells in (head, ["---"] * len(head), *body))
        return lines.replace(" verified ", " **verified** ")

    first = [row for row in rows if row.key.profile == rows[0].key.profile]
    parts = [text(*_architectures(first))]
    if len(first) < len(rows):
        parts += [PROFILES_CAPTION, text(*summary(rows))]
    return "\n".join(parts)


def junit(rows: Sequence[Row], losses: Mapping[str, str], *, online: bool) -> str:
    suite = ElementTree.Element("testsuite", name="trainready matrix")
    by_name = {row.key.name: row for row in rows}
    for name in {**by_name, **losses}:
        row = by_name.get(name)
        case = ElementTree.SubElement(
            suite, "testcase", classname=f"matrix.{row.level if row else 'gone'}", name=name
        )
        if row is None or name in losses:
            ElementTree.SubElement(case, "failure", message=losses[name])
        elif not row.is_supported:
            ElementTree.SubElement(case, "skipped", message=row.note)
        elif online and row.resolution == "not checked":
            ElementTree.SubElement(case, "skipped", message=f"not checked: {row.resolution_detail}")
    counts = {"tests": "testcase", "failures": "testcase/failure", "skipped": "testcase/skipped"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
    ElementTree.indent(suite)
    return (
        ElementTree.tostring(suite, encoding="unicode").encode("ascii", "xmlcharrefreplace").decode() + "\n"
    )


def github(rows: Sequence[Row]) -> str:
    documents = (row.document() for row in rows if row.build)
    return json.dumps({"include": [{name: each[name] for name in JOB_FIELDS} for each in documents]}) + "\n"
