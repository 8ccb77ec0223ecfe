"""Builds a generation from a lock, at its final path."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from trainready.core import disk_space, documents
from trainready.core.errors import BuildFault, Damaged
from trainready.env import runtime_wheel, variables
from trainready.env.build import source_build
from trainready.env.build.bytecode import share_bytecode
from trainready.env.build.constraints import write_constraints
from trainready.env.build.context import InstallContext
from trainready.env.build.unpack import unpack
from trainready.env.build.user_packages import Additions, restore_user_packages
from trainready.env.inspect import contents
from trainready.env.inspect.integrity import find_damage
from trainready.env.store import external_venv, named, state
from trainready.env.store.gc import delete_generation
from trainready.env.store.generation import Generation, Record, generations, numbered
from trainready.packages.lock import lockfile
from trainready.packages.lock.lockfile import Lock
from trainready.packages.sources.pythons import Python
from trainready_runtime import startup
from trainready_runtime.core.storage import replace_file


def assemble(
    context: InstallContext,
    lock: Lock,
    python: Python,
    record: Record,
    additions: Additions | None = None,
    once: Sequence[str] = (),
) -> Generation:
    """Creates the next generation, installs the lock and the user's packages, and writes its record.

    `once` lists requirements that are not recorded: later generations get them by linking their files. If
    anything fails, the generation is deleted.
    """
    home, candidate = context.home, record.candidate
    number = max((each.number for each in generations(home)), default=0) + 1
    generation = numbered(home, number)
    venv = generation.folder
    if record.request.venv:
        venv = external_venv.new_venv(Path(record.request.venv), number)
    reused = _unpacked_before(context, lock)
    _require_disk_space(context, lock, reused, venv)
    source_build.require_tools(candidate)
    generation.create(venv)
    try:
        context.uv.run("venv", "--allow-existing", "--no-project", "--python", python.path, venv)
        lock = unpack(context, generation.python, lock, [runtime_wheel.write_wheel(home.scratch)])
        site = contents.site_packages(venv)
        # uv links files from its cache, so damage done to an older generation shows in this one too.
        damaged = find_damage(site, hashed=reused).names if reused else []
        unpack(context, generation.python, _only(lock, damaged), reinstall=True)
        difference = contents.wrong_torch(site, candidate)
        if difference:
            raise BuildFault(difference, hint="check your mirrors and wheelhouses for a mislabelled torch")
        built = tuple(source_build.wheels(context, generation, candidate, lock))
        built = unpack(context, generation.python, Lock(lock.python, built)).files
        lock = replace(lock, files=lock.files + built)
        write_constraints(venv, lock.versions, candidate)
        restore_user_packages(context, generation, record, additions, once)
        if additions and additions.generation.is_verified():
            share_bytecode(contents.site_packages(additions.generation.venv), site, additions.damaged)
        _finish(generation, lock, replace(record, installed=contents.installed_versions(site)))
    except BaseException:
        delete_generation(generation)
        raise
    return generation


def _only(lock: Lock, names: Sequence[str]) -> Lock:
    return replace(lock, files=tuple(file for file in lock.files if file.name in names))


def _unpacked_before(context: InstallContext, lock: Lock) -> set[str]:
    """Returns the packages whose files may be in uv's cache already."""
    filenames = set()
    for generation in named.all_generations(context.home):
        try:
            filenames |= {file.filename for file in lockfile.read(generation.lock_file).files}
        except Damaged:
            if generation.record_file.exists():
                return set(lock.versions)
    return {file.name for file in lock.files if file.filename in filenames}


def _require_disk_space(context: InstallContext, lock: Lock, reused: set[str], venv: Path) -> None:
    cache = Path(context.uv.env["UV_CACHE_DIR"])
    new_bytes = sum(file.size or 0 for file in lock.files if file.name not in reused)
    copied_bytes = 0 if disk_space.same_volume(cache, venv) else lock.download_bytes
    disk_space.require_space(
        [
            (context.home.root, sum(map(context.wheelhouse.bytes_missing, lock.files))),
            (cache, new_bytes * disk_space.UNPACKED_PER_BYTE),
            (venv.parents[1], copied_bytes * disk_space.UNPACKED_PER_BYTE),
        ]
    )


def _finish(generation: Generation, lock: Lock, record: Record) -> None:
    """Writes the generation's own files. The record comes last, since it marks the generation as complete."""
    site = contents.site_packages(generation.venv)
    for link, target in record.candidate.links.items():
        if (site / link).with_name(target).exists() and not (site / link).exists():
            (site / link).symlink_to(target)
    variables.write_startup_file(generation.venv, record.candidate)
    (generation.venv / startup.LEASE).touch()
    replace_file(generation.lock_file, lockfile.dumps(lock).encode())
    state.mark_waiting(generation)
    documents.write(generation.record_file, record)
