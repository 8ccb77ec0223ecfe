"""`add` and `remove`: the user's own packages, through a new generation and with torch held."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace
from packaging.requirements import InvalidRequirement, Requirement

from trainready.cli import planning
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.core import documents
from trainready.core.errors import BadInput, Damaged, InternalError, TrainreadyError
from trainready.core.home import Home
from trainready.core.text import listed
from trainready.env.build import compute_node
from trainready.env.build.constraints import ConstrainedInstaller
from trainready.env.build.context import InstallContext
from trainready.env.build.rebuild import rebuild
from trainready.env.build.user_packages import Additions, additions_of
from trainready.env.inspect import contents
from trainready.env.store import state
from trainready.env.store.generation import Generation
from trainready.hardware.manifests import load_manifests


def _name(line: str) -> str:
    return contents.normalized(Requirement(line).name)


def _sorted_out(specs: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Requirements by name, to be remembered; and paths and URLs, which may hold a login and are not."""
    named, places = {}, []
    for spec in map(str.strip, specs):
        if "://" in spec:
            places.append(spec)
        elif (
            spec.endswith((".whl", ".tar.gz", ".zip"))
            or spec.startswith((".", "~"))
            or Path(spec).name != spec
        ):
            if not (path := Path(spec).expanduser()).exists():
                raise BadInput(
                    f"{spec} does not exist", hint="give a package's name, a wheel, a folder or a URL"
                )
            places.append(str(path.absolute()))
        else:
            try:
                named[_name(spec)] = str(Requirement(spec))
            except InvalidRequirement:
                raise BadInput(
                    f"{spec!r} is not a requirement", hint="write it as `trl` or `'trl>=1.2'`"
                ) from None
    return named, places


def _workshop(arguments: Namespace, home: Home, command: str) -> InstallContext:
    reporter = ConsoleReporter(home.log)
    reporter.log(f"--- {documents.now()} {command}")
    return InstallContext(home, planning.machine_of(arguments, load_manifests(home.manifests)), reporter)


def _latest(home: Home) -> Generation:
    return compute_node.pending(home) or state.active_generation(home)


def _sound_generation(home: Home) -> Generation:
    generation = _latest(home)
    fault = contents.wrong_torch(contents.site_packages(generation.venv), generation.record().candidate)
    if fault or not generation.python.exists():
        raise Damaged(fault or "the environment's Python is gone", hint="trainready doctor --fix")
    return generation


def add(arguments: Namespace) -> None:
    home = Home.locate(arguments.environment)
    named, places = _sorted_out(arguments.packages)
    _latest(home)
    with state.exclusive(home):
        old, context = _sound_generation(home), _workshop(arguments, home, "add")
        record = old.record()
        added = tuple(({_name(line): line for line in record.request.added} | named).values())
        holder = ConstrainedInstaller(context, old.python, old.venv, record.candidate)
        changes = holder.changes([*added, *places, *record.candidate.requirements])
        if changes or added != record.request.added:
            _change(arguments, context, old, added, additions_of(old), places)
        else:
            _show(arguments, old, old.record().installed, changed=False)


def remove(arguments: Namespace) -> None:
    home = Home.locate(arguments.environment)
    names = list(_sorted_out(arguments.packages)[0]) or arguments.packages
    _latest(home)
    with state.exclusive(home):
        old = _sound_generation(home)
        additions, request = additions_of(old), old.record().request
        asked = {_name(line): line for line in request.added}
        for name in names:
            if name not in asked and name in request.extras:
                raise BadInput(f"{name} is a profile", hint=f"trainready install --without {name}")
            if name not in asked and name not in additions.names:
                theirs = listed(sorted({*asked, *additions.roots}))
                raise BadInput(f"{name} is not a package that you added", hint=f"you added {theirs}")
            if name not in asked and (
                users := [each for each in additions.needing(name) if each not in names]
            ):
                raise BadInput(f"{listed(users)} needs {name}", hint=f"trainready remove {' '.join(users)}")
        added = tuple(line for name, line in asked.items() if name not in names)
        kept = additions.without(names, keep=asked)
        _change(arguments, _workshop(arguments, home, "remove"), old, added, kept, ())


def _change(
    arguments: Namespace,
    context: InstallContext,
    old: Generation,
    added: tuple[str, ...],
    additions: Additions,
    once: Sequence[str],
) -> None:
    before = contents.installed_versions(contents.site_packages(old.venv))
    try:
        outcome = rebuild(context, old, replace(old.record().request, added=added), additions, once=once)
    except TrainreadyError as error:
        if isinstance(error, InternalError):  # the same code works without this change
            error.message = f"it failed: {error.cause}"
            error.hint = "try another version of that package"
        error.message = error.message.replace("it failed", "with that change the environment failed", 1)
        standing = "is unchanged, and still the active one" if old.is_verified() else "is unchanged"
        error.details = f"{error.details}\nEnvironment {old.number} {standing}.".strip()
        raise
    _show(arguments, outcome.generation, before, changed=True)


def _show(arguments: Namespace, generation: Generation, before: dict[str, str], *, changed: bool) -> None:
    after = generation.record().installed
    added = {name: version for name, version in after.items() if before.get(name) != version}
    removed = {name: version for name, version in before.items() if after.get(name) != version}
    if arguments.json:
        output.show_json(
            {"environment": generation.number, "changed": changed, "added": added, "removed": removed}
        )
        return
    for sign, packages in (("-", removed), ("+", added)):
        for name, version in packages.items():
            output.say(f"  {sign} {name} {version}")
    outcome = (
        "is verified and active" if generation.is_verified() else "is verified on its first use on a node"
    )
    outcome = outcome if changed else "has that already"
    output.say(f"Environment {generation.number} {outcome}.")
