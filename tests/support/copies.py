"""Copies of a real environment's packages, of which there are some 20,000 files."""

import os
import shutil


def mirror(source, target):
    """Makes `target` a tree of hard links to `source`, and touches only what differs."""
    os.makedirs(target, exist_ok=True)  # noqa: PTH103
    wanted, kept = {entry.name: entry for entry in os.scandir(source)}, set()
    for entry in list(os.scandir(target)):
        original = wanted.get(entry.name)
        if entry.is_dir(follow_symlinks=False):
            if not (original and original.is_dir(follow_symlinks=False)):
                shutil.rmtree(entry)
        elif original and original.inode() == entry.inode():
            kept.add(entry.name)
        else:
            os.unlink(entry)  # noqa: PTH108
    for name, entry in wanted.items():
        if entry.is_dir(follow_symlinks=False):
            mirror(entry.path, f"{target}/{name}")
        elif name not in kept:
            os.link(entry, f"{target}/{name}", follow_symlinks=False)
