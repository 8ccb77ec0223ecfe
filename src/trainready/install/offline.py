"""Writes an environment's exact files as a lock for another tool, or as a bundle for an offline machine."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from trainready import __version__
from trainready.bundle import create, python_archive, selection
from trainready.bundle.layout import Label
from trainready.bundle.llamacpp import prebuilts
from trainready.bundle.selection import Selection
from trainready.core import disk_space, documents
from trainready.core.consent import Confirm, Question
from trainready.core.errors import BadInput, Command, Damaged
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.core.text import listed
from trainready.env.api.choices import Choices, require_plan
from trainready.env.api.machines import MachineSource
from trainready.env.build.context import InstallContext
from trainready.env.store import state
from trainready.env.store.generation import Generation, numbered
from trainready.hardware.manifests import load_manifests
from trainready.install.llamacpp_choice import wanted_llama
from trainready.install.plan import request_for
from trainready.packages.lock import lockfile
from trainready.resolve.llamacpp import NONE, rank_llama_builds
from trainready.resolve.plan import Plan
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve
from trainready_runtime.core.storage import replace_file


class OfflineRequest(Struct, frozen=True):
    path: Path
    choices: Choices
    source: MachineSource
    python: str | None = None  # a minor version


class Written(Struct, frozen=True):
    """A lock or a bundle that was written."""

    path: Path
    platform: str
    selection: Selection

    @property
    def summary(self) -> str:
        chosen = self.selection
        origin = f" of environment {chosen.environment}" if chosen.environment else ""
        target = f"{self.platform}, Python {chosen.lock.python}"
        return f"{len(chosen.lock.files)} packages{origin} ({chosen.candidate.title}, {target})"

    def document(self) -> dict[str, object]:
        chosen = self.selection
        return {
            "path": str(self.path),
            "environment": chosen.environment,
            "platform": self.platform,
            "backend": chosen.candidate.backend,
            "torch_version": chosen.candidate.version,
            "python": chosen.lock.python,
            "packages": chosen.lock.versions,
            "not_included": chosen.not_included,
        }


def write_lock(home: Home, request: OfflineRequest, reporter: Reporter, confirm: Confirm) -> Written:
    """Writes a pylock.toml. Files whose index gives no hash are downloaded and hashed."""
    path = request.path.expanduser().absolute()
    if path.is_dir():
        raise BadInput(f"{path} is a folder", hint=Command("lock", "--output", str(path / "pylock.toml")))
    if os.path.lexists(path) and not _is_our_lock(path):
        confirm(Question(f"{path} is not a trainready lock. Overwrite it?"))
    with _select_files(home, request, reporter, "lock") as (context, chosen, _):
        hashed = [file for file in chosen.lock.files if file.sha256]
        unhashed = [file for file in chosen.lock.files if not file.sha256]
        disk_space.require_space([(home.root, sum(map(context.wheelhouse.bytes_missing, unhashed)))])
        files = (*hashed, *context.fetched(unhashed))
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, lockfile.dumps(replace(chosen.lock, files=files)).encode())
    if not re.fullmatch(r"pylock\.([^.]+\.)?toml", path.name):
        reporter.warn("installers read a lock only under the name pylock.toml or pylock.NAME.toml")
    return Written(path, context.machine.system.platform, chosen)


def write_bundle(home: Home, request: OfflineRequest, reporter: Reporter) -> tuple[Written, Label]:
    """Writes a folder or an archive with everything that an install without a network needs."""
    path = request.path.expanduser()
    path = path.resolve() if path.name in ("", "..") else path.absolute()
    create.require_free(path)
    with _select_files(home, request, reporter, "bundle", python_archive.find) as (context, chosen, plan):
        wanted = (
            NONE if home.name else wanted_llama(request.choices, home, use_stored=request.source.is_local)
        )
        llama = rank_llama_builds(
            plan.machine, plan.gpus, chosen.candidate, wanted, load_manifests(home.manifests)
        )
        label = create.make(context, chosen, path, prebuilts(context, llama))
    if not label.python_included:
        reporter.warn(
            f"no Python could be fetched for the bundle: the target must have Python {label.python} installed"
        )
    return Written(path, context.machine.system.platform, chosen), label


@contextmanager
def _select_files(
    home: Home,
    request: OfflineRequest,
    reporter: Reporter,
    kind: str,
    find_python: Callable[[InstallContext, str], object] = lambda *_: True,
) -> Iterator[tuple[InstallContext, Selection, Plan]]:
    """Selects the active environment's files if it matches the request, and otherwise resolves the plan.

    The home stays locked, because downloads go into its wheelhouse.
    """
    manifests, is_local = load_manifests(home.manifests), request.source.is_local
    machine = request.source.load(manifests)
    plan = resolve(machine, request_for(home, request.choices, request.source, manifests), manifests)

    def matching_environment() -> Generation | None:
        return _active_if_matching(home, plan.request, request.python) if is_local else None

    if not matching_environment():
        require_plan(plan)
    with state.exclusive(home):
        reporter.log(f"--- {documents.now()} trainready {__version__} {kind}")
        context = InstallContext(home, machine, reporter)
        if active := matching_environment():
            chosen = selection.of_environment(context, active)
        else:
            chosen = selection.of_plan(
                context,
                plan,
                manifests,
                live=is_local,
                python=request.python,
                can_bring=partial(find_python, context),
            )
        if chosen.not_compiled:
            missing = listed(chosen.not_compiled)
            reporter.warn(f"the {kind} does not include {missing}, which the plan compiles from source")
        if elsewhere := [each.name for each in plan.profiles if not chosen.candidate.profile(each.name)]:
            advice = "`--name` takes a named environment"
            reporter.warn(f"the {kind} covers one environment, and so lacks {listed(elsewhere)}; {advice}")
        yield context, chosen, plan


def _active_if_matching(home: Home, request: Request, python: str | None) -> Generation | None:
    number = state.recovered_state(home).active
    if number is None:
        return None
    active = numbered(home, number)
    record = active.readable_record()
    return active if record and record.request == request and python in (None, record.python) else None


def _is_our_lock(path: Path) -> bool:
    with suppress(Damaged):
        return path.is_file() and bool(lockfile.read(path).python)
    return False
