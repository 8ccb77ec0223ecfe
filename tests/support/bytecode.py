"""Compiling torch and transformers takes longer than a smoke fine-tune, so the tests do it once."""

import filecmp
import os
import shutil
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from trainready.env.build.bytecode import share_bytecode
from trainready.env.inspect.contents import site_packages


def leave_bytecode_in_cache(site, cache):
    """uv links all that lies in an unpacked wheel, so later installs need not compile it again."""
    for metadata in cache.glob("archive-*/*/*.dist-info/METADATA"):
        wheel = metadata.parents[1]
        with suppress(OSError):  # not one of this environment's
            if metadata.samefile(site / metadata.relative_to(wheel)):
                share_bytecode(site, wheel, ())


def lend_bytecode(donor, site):
    """For sources with the same bytes. They take the donor's times too, by which Python judges bytecode."""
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
    """To each environment that is built in that home meanwhile, for wheels that uv unpacks anew."""
    over, served = threading.Event(), set()

    def watch():
        while not over.wait(0.05):
            for record in set(home.glob("environments/*/environment.json")) - served:
                served.add(record)
                lend_bytecode(donor, site_packages(record.parent))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
