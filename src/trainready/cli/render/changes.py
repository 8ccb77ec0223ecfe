"""Prints what `add`, `remove`, `clean` and `uninstall` changed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from trainready.cli.render import output

if TYPE_CHECKING:
    from trainready.env.api.packages import PackageChange
    from trainready.env.store.deleting import Kept


def show_package_change(change: PackageChange, *, as_json: bool) -> None:
    if as_json:
        output.show_json(change.document())
        return
    for sign, packages in (("-", change.removed), ("+", change.added)):
        for name, version in packages.items():
            output.say(f"  {sign} {name} {version}")
    if not change.changed:
        status = "already has that"
    elif change.generation.is_verified():
        status = "is verified and active"
    else:
        status = "will be verified on its first use on a node"
    output.say(f"Environment {change.generation.number} {status}.")


def show_kept(kept: Iterable[Kept]) -> None:
    for each in sorted(kept):
        output.say(f"Kept {each.path}: {each.reason}")
