"""Compiles the kernels for each target with the Triton and the dtype that its plan would give it."""

import argparse
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from uv import find_uv_bin

from trainready.hardware.detect.presets import preset_machine
from trainready.hardware.manifests import load_manifests
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

# As `plan --for` takes them. Windows may get another Triton release, which allocates registers differently.
TARGETS = [
    "gfx90a",
    "gfx942",
    "gfx950",
    "gfx1030",
    "gfx1100",
    "gfx1102",
    "gfx1151",
    "gfx1151-windows",
    "gfx1201",
    "gfx1201-windows",
    "sm_80",
    "sm_90",
    "sm_120",
]
# Close relatives of those, which are compiled only for the evidence.
RELATIVES = ["gfx1101", "gfx1150", "gfx1200", "sm_86", "sm_89", "sm_100"]
ROOT = Path(__file__).resolve().parents[1]
TRITONS, RECORDS = ROOT / ".test/tritons", ROOT / ".test/evidence"


def planned(targets: list[str]) -> dict[tuple[str, str], list[str]]:
    """Groups the targets' architectures by the Triton release and the dtype of their plans."""
    manifests = load_manifests()
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for target in targets:
        build = resolve(preset_machine(target, manifests), Request(), manifests).candidates[0]
        group = groups[str(build.triton), "fp16" if "bf16" in build.disabled else "bf16"]
        architecture = target.partition("-")[0]
        if architecture not in group:
            group.append(architecture)
    return groups


def install_triton(release: str) -> Path:
    """Installs that release of Triton, and returns its folder, for PYTHONPATH."""
    folder = TRITONS / release
    install = ["pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target", str(folder)]
    subprocess.run([find_uv_bin(), *install, f"triton=={release}.*"], check=True)
    return folder


def compile_with(triton: str, dtype: str, targets: list[str], *, record: bool) -> int:
    environment = os.environ | {"PYTHONPATH": str(install_triton(triton))}
    command = [sys.executable, str(ROOT / "ci/compile_kernels.py"), *targets]
    print(f"Triton {triton}, {'every dtype' if record else dtype}", flush=True)
    if not record:
        return subprocess.call([*command, "--dtype", dtype], env=environment)
    RECORDS.mkdir(parents=True, exist_ok=True)
    with (RECORDS / f"compiled-{triton}-{dtype}.json").open("wb") as output:
        return subprocess.call([*command, "--json"], env=environment, stdout=output)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"default: {' '.join(TARGETS)}")
    parser.add_argument(
        "--record",
        action="store_true",
        help="compile every dtype, by default for more targets, and write records into .test/evidence",
    )
    options = parser.parse_args()
    default_targets = TARGETS + RELATIVES if options.record else TARGETS
    groups = planned(options.targets or default_targets)
    return max(compile_with(*key, targets, record=options.record) for key, targets in groups.items())


if __name__ == "__main__":
    sys.exit(main())
