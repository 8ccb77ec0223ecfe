"""Runs the kernels' tests on AMD's machine code in an emulator, with the Triton that each plan would get.

Arguments after the targets go to pytest, as in `gfx1100 -k rope`. Such a run writes no evidence record.
"""

import argparse
import os
import subprocess
import sys

from compile_planned import RECORDS, ROOT, install_triton, planned

TARGETS = ["gfx1100", "gfx1151", "gfx1201", "gfx942"]  # RDNA 3, 3.5 and 4, and CDNA 3


def emulate(target: str, triton: str, pytest_arguments: list[str], *, all_dtypes: bool) -> int:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "amd_emulator.plugin", "-p", "no:cacheprovider"]
    command += ["-p", "pytest_timeout", "tests/kernels", "--confcutdir", "tests/kernels"]
    command += pytest_arguments or [f"--record={RECORDS}/emulated-{target}-{triton}.json"]
    if all_dtypes:
        command.append("--all-dtypes")
    environment = os.environ | {
        "EMULATED_GPU": target,
        "PYTHONPATH": os.pathsep.join([str(install_triton(triton)), str(ROOT / "ci")]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",  # the matrices are tiny
    }
    return subprocess.call(command, cwd=ROOT, env=environment)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("targets", nargs="*", default=TARGETS, help=f"default: {' '.join(TARGETS)}")
    parser.add_argument(
        "--all-dtypes", action="store_true", help="also the fp16 and fp32 twins of bf16 tests"
    )
    options, pytest_arguments = parser.parse_known_args()
    statuses = [
        emulate(target, triton, pytest_arguments, all_dtypes=options.all_dtypes)
        for (triton, _), targets in planned(options.targets).items()
        for target in targets
    ]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
