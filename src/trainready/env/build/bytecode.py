"""Reuses an older generation's bytecode. Compiling torch and transformers would dominate the first start."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from trainready.env.inspect.contents import normalized


def share_bytecode(old_site: Path, new_site: Path, distrusted: Collection[str]) -> None:
    """Hard-links the `.pyc` files of the packages that both generations have, except the `distrusted`.

    Python checks each against its source's size and time, so one for another version is harmless.
    """
    for top in old_site.glob("*"):
        if normalized(top.name) in distrusted or not (new_site / top.name).is_dir():
            continue
        for folder, _, names in os.walk(top):
            if folder.endswith("__pycache__"):
                target = new_site / Path(folder).relative_to(old_site)
                with suppress(OSError):  # a module that is gone, or another drive
                    target.mkdir()
                    for name in names:
                        os.link(Path(folder, name), target / name)
