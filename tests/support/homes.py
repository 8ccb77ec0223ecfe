"""Copies a home with one environment, which is much quicker than installing it again."""

import os
import shutil
import subprocess


def copy_home(template, user, *, packages):
    """Gives `user` a copy of the template's home.

    `packages` says how site-packages gets there. "copy" suits a tiny environment. "link" makes hard links to
    the 20,000 files of a real one, which a test may therefore delete or `overwrite`, but not write to.
    """
    shutil.copytree(template.home, user.home, symlinks=True, ignore=shutil.ignore_patterns("site-packages"))
    original = template.site_packages(1)
    site = user.home / original.relative_to(template.home)
    subprocess.run(["cp", {"copy": "-a", "link": "-al"}[packages], original, site], check=True)

    environment = user.environment(1)
    (user.home / "current").unlink()
    (user.home / "current").symlink_to(environment)
    old, new = os.fsencode(template.home), os.fsencode(user.home)
    for path in [environment / "variables", *(environment / "bin").iterdir()]:
        if not path.is_symlink():
            path.write_bytes(path.read_bytes().replace(old, new))
