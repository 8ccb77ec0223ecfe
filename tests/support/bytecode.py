"""Shares bytecode between real environments, since compiling torch takes longer than a smoke fine-tune."""

import filecmp
import os
import shutil
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from trainready.env.build.bytecode import share_bytecode
from trainready.env.inspect.contents import site_packages


def leave_bytecode_in_cache(site, cache):
    """Links the bytecode into uv's unpacked wheels, from where uv links it into every later install."""
    for metadata in cache.glob("archive-*/*/*.dist-info/METADATA"):
        wheel = metadata.parents[1]
        with suppress(OSError):  # not one of this environment's
            if metadata.samefile(site / metadata.relative_to(wheel)):
                share_bytecode(site, wheel, ())


def lend_bytecode(donor, site):
    """Links the donor's bytecode into `site`, for each source file that is the same in both.

    The source also gets the donor's modification time, which Python compares with the bytecode's.
    """
    for folder, _, names in os.walk(donor):
        if not folder.endswith("__pycache__"):
            continue
        cache = site / Path(folder).relative_to(donor)
        for name in names:
            theirs, ours = (Path(each).with_name(f"{name.partition('.')[0]}.py") for each in (folder, cache))
            with suppress(OSError):  # no such source, or another drive
                if not theirs.samefile(ours) and filecmp.cmp(theirs, ours, shallow=False):
                    cache.mkdir(exist_ok=True)
                    if not (cache / name).exists():
                        os.link(Path(folder, name), cache / name)
                    if (cache / name).samefile(Path(folder, name)):
                        shutil.copystat(theirs, ours)


@contextmanager
def lending_bytecode(donor, home):
    """Lends bytecode to each environment that is built in `home` meanwhile, for wheels not in uv's cache."""
    done, served = threading.Event(), set()

    def watch():
        while not done.wait(0.05):
            for record in set(home.glob("environments/*/environment.json")) - served:
                served.add(record)
                lend_bytecode(donor, site_packages(record.parent))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
