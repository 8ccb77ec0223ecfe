"""`lock` and `bundle`: an environment's exact files, for another tool or another machine."""

from __future__ import annotations

import os
import re
import shlex
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import get_args

from msgspec import to_builtins
from msgspec.structs import replace

from trainready import __version__
from trainready.bundle import archives, create, python_archive, selection
from trainready.bundle.llamacpp import prebuilts
from trainready.bundle.selection import Selection
from trainready.cli import llamacpp, planning
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.render.prompts import require_consent
from trainready.core import disk_space, documents
from trainready.core.errors import BadInput, Damaged
from trainready.core.home import Home
from trainready.core.text import command_line, download_size, listed
from trainready.env.build.context import InstallContext
from trainready.env.store import state
from trainready.env.store.generation import Generation, numbered
from trainready.hardware.manifests import LlamaBackend, load_manifests
from trainready.packages.lock import lockfile
from trainready.resolve.llamacpp import NONE, ladder
from trainready.resolve.plan import Plan
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve
from trainready_runtime.core.storage import replace_file


def lock(arguments: Namespace) -> None:
    path = arguments.output.expanduser().absolute()
    if path.is_dir():
        raise BadInput(
            f"{path} is a folder", hint=f"trainready lock --output {_quoted(path / 'pylock.toml')}"
        )
    if os.path.lexists(path) and not _is_our_lock(path):
        question = f"{path} is not a lock of trainready's. Overwrite it?"
        require_consent(question, yes=arguments.yes, command=command_line(arguments.words))
    with _selected(arguments, "lock") as (context, chosen, _):
        unhashed = [file for file in chosen.lock.files if not file.sha256]
        disk_space.require_room([(context.home.root, sum(map(context.wheelhouse.bytes_missing, unhashed)))])
        files = (*(file for file in chosen.lock.files if file.sha256), *context.fetched(unhashed))
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, lockfile.dumps(replace(chosen.lock, files=files)).encode())
    if not re.fullmatch(r"pylock\.([^.]+\.)?toml", path.name):
        context.reporter.warn("installers read a lock only under the name pylock.toml or pylock.NAME.toml")
    if arguments.json:
        output.show_json(_document(path, context, chosen))
        return
    output.say(f"Locked {_summary(context, chosen)} in {path}.\n")
    install = f"uv venv --python {chosen.lock.python} && uv pip sync {_quoted(path)}"
    output.table([("Install it", install)])


def bundle(arguments: Namespace) -> None:
    path = (arguments.path or arguments.output or Path("trainready-bundle")).expanduser()
    path = path.resolve() if path.name in ("", "..") else path.absolute()
    create.require_free(path)
    with _selected(arguments, "bundle", python_archive.find) as (context, chosen, plan):
        home, manifests = context.home, load_manifests(context.home.manifests)
        wanted = NONE if home.name else llamacpp.wanted_by(arguments, home)
        steps = ladder(plan.machine, plan.gpus, chosen.candidate, wanted, manifests)
        label = create.make(context, chosen, path, prebuilts(context, steps))
    size = sum(each.stat().st_size for each in (path, *path.glob("**/*")) if each.is_file())
    if not label.python_included:
        context.reporter.warn(
            f"no Python could be fetched for the bundle: the target must have Python {label.python} installed"
        )
    if arguments.json:
        output.show_json(to_builtins(label) | _document(path, context, chosen) | {"bytes": size})
        return
    output.say(f"Bundled {_summary(context, chosen)} in {path} ({download_size(size)}).\n")
    suffix, name = archives.suffix_of(path), path.name
    folder = name[: -len(suffix)] if suffix else name
    unpack = [("Unpack it there", f"{'unzip' if suffix == '.zip' else 'tar -xf'} {shlex.quote(name)}")]
    install = f"sh {shlex.quote(folder)}/install.sh"
    if label.platform.startswith("windows"):
        unpack = [("Unpack it there", f'tar -xf "{name}"')]
        install = f'powershell -ExecutionPolicy Bypass -File "{folder}\\install.ps1"'
    if arguments.backend:
        install += f" --backend {arguments.backend}"
    if arguments.llama_cpp in get_args(LlamaBackend):
        install += f" --llama-cpp {arguments.llama_cpp}"
    install += f" --name {arguments.environment}" if arguments.environment else ""
    install += "".join(f" --with {each.name}" for each in chosen.candidate.profiles)
    output.table([*(unpack if suffix else ()), ("Install it there", install)])


@contextmanager
def _selected(
    arguments: Namespace, command: str, can_bring: Callable[[InstallContext, str], object] = lambda *_: True
) -> Iterator[tuple[InstallContext, Selection, Plan]]:
    home = Home.locate(arguments.environment)
    manifests = load_manifests(home.manifests)
    machine, request = planning.machine_of(arguments, manifests), planning.request_of(arguments, home)
    plan, live = resolve(machine, request, manifests), planning.is_live(arguments)
    if not (live and _unchanged_environment(home, request, arguments.python)):
        planning.require_plan(plan)
    with state.exclusive(home):  # the downloads go into its wheelhouse, where the next run resumes them
        reporter = ConsoleReporter(home.log)
        reporter.log(f"--- {documents.now()} trainready {__version__} {command}")
        context = InstallContext(home, machine, reporter)
        if live and (active := _unchanged_environment(home, request, arguments.python)):
            chosen = selection.of_environment(context, active)
        else:
            chosen = selection.of_plan(
                context,
                plan,
                manifests,
                live=live,
                python=arguments.python,
                can_bring=partial(can_bring, context),
            )
        if chosen.not_compiled:
            absent = listed(chosen.not_compiled)
            reporter.warn(f"the {command} does not include {absent}, which the plan compiles from source")
        if elsewhere := [each.name for each in plan.profiles if not chosen.candidate.profile(each.name)]:
            advice = "`--name` takes a named environment"
            reporter.warn(f"the {command} is of one environment, and so lacks {listed(elsewhere)}; {advice}")
        yield context, chosen, plan


def _unchanged_environment(home: Home, request: Request, python: str | None) -> Generation | None:
    number = state.recovered_state(home).active
    if number is None or not (record := numbered(home, number).readable_record()):
        return None
    return numbered(home, number) if record.request == request and python in (None, record.python) else None


def _is_our_lock(path: Path) -> bool:
    with suppress(Damaged):
        return path.is_file() and bool(lockfile.read(path).python)
    return False


def _quoted(path: Path) -> str:
    return f'"{path}"' if os.name == "nt" else shlex.quote(str(path))


def _summary(context: InstallContext, chosen: Selection) -> str:
    origin = f" of environment {chosen.environment}" if chosen.environment else ""
    target = f"{context.machine.system.platform}, Python {chosen.lock.python}"
    return f"{len(chosen.lock.files)} packages{origin} ({chosen.candidate.title}, {target})"


def _document(path: Path, context: InstallContext, chosen: Selection) -> dict[str, object]:
    return {
        "path": str(path),
        "environment": chosen.environment,
        "platform": context.machine.system.platform,
        "backend": chosen.candidate.backend,
        "torch_version": chosen.candidate.version,
        "python": chosen.lock.python,
        "packages": chosen.lock.versions,
        "not_included": chosen.not_included,
    }
