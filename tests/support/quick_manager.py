"""`python quick_manager.py PROVEN ARGUMENTS`: trainready, for tests that are about neither proof nor damage.

A new generation with the packages of the home PROVEN, all files at their sizes, is not hashed or fine-tuned.
With FINE_TUNE set, it is fine-tuned all the same.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

from trainready.cli import main
from trainready.core.home import Home
from trainready.env.build import assemble
from trainready.env.inspect import contents
from trainready.env.inspect.integrity import find_damage
from trainready.env.store.generation import numbered
from trainready.env.verify import verification
from trainready.env.verify.smoke import smoke_test
from trainready.packages.lock import lockfile
from trainready.packages.sources.download import Wheelhouse


def smoke_test_unless_proven(subject, options, reporter):
    python = subject.command[0]
    site = contents.site_packages(Path(python).parents[1])
    same = proven.record().installed.items() <= contents.installed_versions(site).items()
    if "FINE_TUNE" in os.environ or not same or find_damage(site).names:
        return smoke_test(subject, options, reporter)
    subprocess.run([python, "-I", "-c", "import trainready_runtime"], env=subject.env, check=True)
    shutil.copytree(proven.specimen, subject.specimen, dirs_exist_ok=True)
    return proven.evidence()


def fetch_unless_proven(wheelhouse, file, *rest, fetch=Wheelhouse.fetch):
    known = proven_files.get(file.url)
    if known and file.sha256 in (None, known.sha256) and file.size == known.size:
        return known
    return fetch(wheelhouse, file, *rest)


if __name__ == "__main__":
    proven = numbered(Home(Path(sys.argv.pop(1))), 1)
    proven_files = {file.url: file for file in lockfile.read(proven.lock_file).files}
    with (
        mock.patch.object(Wheelhouse, "fetch", fetch_unless_proven),
        mock.patch.object(verification, "smoke_test", smoke_test_unless_proven),
        mock.patch.object(assemble, "find_damage", lambda site, hashed: find_damage(site)),
    ):
        sys.exit(main())
