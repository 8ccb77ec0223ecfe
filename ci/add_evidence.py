"""Validates a record and files it in ci/evidence/. This never lowers another row's support level.

trainready verify --json > run.json                     # verified, with its profiles
python ci/compile_kernels.py --json TARGET... > c.json  # compiled
python ci/emulate_planned.py                            # emulated; it writes into .test/evidence
trainready matrix --json > matrix.json                  # resolved
python ci/add_evidence.py FILE...
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from trainready.cli import guarded
from trainready.core import documents
from trainready.core.errors import BadInput
from trainready.env.runtime_wheel import content_hash, kernels_hash
from trainready.env.store.evidence import Evidence, ProfileCheck
from trainready.hardware.manifests import load_manifests
from trainready.matrix import evidence_files
from trainready.matrix.evidence_files import (
    Compilation,
    GpuEmulation,
    Key,
    Records,
    Resolutions,
    SystemEmulation,
)
from trainready.matrix.rows import offline_rows

FOLDER = Path(__file__).with_name("evidence")


Version = Annotated[str, Meta(pattern=r"^\d[\w.+]*$")]


class Target(Struct):
    passed: bool


class CompileOutput(Struct):
    triton: Version
    kernels: str
    complete: bool
    targets: dict[str, Target]


class EmulateOutput(Struct):
    triton: Version
    kernels: str
    target: Annotated[str, Meta(pattern=r"^gfx\w+$")]
    passed: bool


class MatrixRow(Struct):
    preset: str
    profile: str
    resolution: str
    torch_version: str | None
    requirements: list[str] = []


class MatrixOutput(Struct):
    rows: list[MatrixRow]


def compilation(path: Path, filed: Records) -> tuple[str, Compilation]:
    """Returns the file name and the record, merged with the targets already filed for these kernels."""
    new = documents.read(path, CompileOutput, BadInput, "give the output of `ci/compile_kernels.py --json`")
    if not new.complete:
        raise BadInput(f"{path} covers only some models or types", hint="compile without --model and --dtype")
    if new.kernels != kernels_hash():
        raise BadInput(f"{path} is of other kernels than these", hint="run ci/compile_kernels.py again")
    failed = [name for name, target in new.targets.items() if not target.passed]
    if failed:
        raise BadInput(
            f"in {path}, {failed[0]} did not compile cleanly", hint="fix the kernel, or leave it out"
        )
    same = (old for old in filed.compiled if (old.triton, old.kernels) == (new.triton, new.kernels))
    targets = dict.fromkeys([*(target for old in same for target in old.targets), *new.targets])
    record = Compilation(new.triton, new.kernels, documents.now(), tuple(targets))
    return f"compiled/triton-{new.triton}.json", record


def gpu_emulation(path: Path) -> tuple[str, GpuEmulation]:
    new = documents.read(path, EmulateOutput, BadInput, "give a record that ci/emulate_planned.py wrote")
    if new.kernels != kernels_hash():
        raise BadInput(f"{path} is of other kernels than these", hint="run ci/emulate_planned.py again")
    if not new.passed:
        raise BadInput(f"in {path}, {new.target} did not pass", hint="fix the kernel or the emulator")
    record = GpuEmulation(new.triton, new.kernels, documents.now(), new.target)
    return f"emulated/gpus/{new.target}-triton-{new.triton}.json", record


def system_emulation(path: Path) -> tuple[str, SystemEmulation]:
    new = evidence_files.read_system_emulation(path)
    if new.kernels != kernels_hash():
        raise BadInput(f"{path} is of other kernels than these", hint=f"run it under {new.emulator} again")
    key = key_for(new.verification, path, Records())
    return f"emulated/systems/{key.preset}.json", replace(new, verification=for_filing(new.verification))


def resolutions(path: Path) -> tuple[str, Resolutions]:
    rows = documents.read(path, MatrixOutput, BadInput, "give the output of `trainready matrix --json`").rows
    resolved = (row for row in rows if row.resolution == "resolved")
    builds = {
        f"{row.preset} {row.profile}": evidence_files.stamp(row.torch_version, row.requirements)
        for row in resolved
        if row.torch_version
    }
    if not builds:
        raise BadInput(f"no row of {path} was resolved", hint="run `trainready matrix --json` with a network")
    # The name depends on the rows, so a run that reached fewer indexes does not replace an earlier one.
    name = content_hash(dict.fromkeys(builds, b""))
    return f"resolved/{name}.json", Resolutions(documents.now(), builds)


def key_for(record: Evidence | ProfileCheck, path: Path, filed: Records) -> Key:
    """Returns the record's row of the matrix. Fails if there is none, or if the row has a newer record."""
    key = evidence_files.key_of(record)
    rows = offline_rows(load_manifests(), filed, "", [key.profile])
    if not any(row.key == key and row.build for row in rows):
        raise BadInput(
            f"the matrix has no row {key.name} with a build", hint="add that to the manifests first"
        )
    old = (filed.verified | filed.profile_checks).get(key.name)
    if old and old.created > record.created:
        raise BadInput(f"a newer record than {path} is filed for {key.name}", hint="nothing needs doing")
    return key


def verifications(path: Path, filed: Records) -> Iterator[tuple[str, object]]:
    """Yields a file name and a record for each profile that passed, and for the smoke fine-tune."""
    whole = documents.read(path, Evidence, BadInput, evidence_files.HINT)
    checks = [evidence_files.require_passed(check, path) for check in whole.profiles if check.passed]
    for check in checks:
        yield f"profiles/{key_for(check, path, filed).preset}-{check.name}.json", check
    if checks and not whole.losses:  # a profile's own environment has no smoke fine-tune
        return
    evidence = for_filing(evidence_files.read_evidence(path))
    yield f"{key_for(evidence, path, filed).preset}.json", evidence


def for_filing(evidence: Evidence) -> Evidence:
    """Returns the evidence without its profiles, and without any local path in its command."""
    command, option, _ = evidence.command.partition(" --python ")
    return replace(evidence, profiles=(), command=f"{command}{option}PATH" if option else command)


def add(paths: list[Path], folder: Path) -> None:
    for path in paths:
        filed = evidence_files.read_records(folder) if folder.exists() else Records()
        document = documents.read(path, dict[str, Any], BadInput, evidence_files.HINT)
        records: list[tuple[str, object]]
        if "verification" in document:
            records = [system_emulation(path)]
        elif "emulator" in document:
            records = [gpu_emulation(path)]
        elif "targets" in document:
            records = [compilation(path, filed)]
        elif "rows" in document:
            records = [resolutions(path)]
        else:
            records = list(verifications(path, filed))
        for name, record in records:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            documents.write(folder / name, record)
            print(f"Filed {folder / name}")
    print("Now run ci/support_table.py.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--folder", type=Path, default=FOLDER)
    options = parser.parse_args()
    sys.exit(guarded(lambda: add(options.files, options.folder)))
