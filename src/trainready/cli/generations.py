"""`list`, `rollback` and `uninstall`."""

from __future__ import annotations

import sys
from argparse import Namespace
from typing import Any

from msgspec.structs import replace

from trainready.cli.render import output
from trainready.cli.render.prompts import require_consent
from trainready.core.errors import BadInput, TrainreadyError
from trainready.core.home import Home
from trainready.core.text import download_size, listed
from trainready.env.store import named, notebooks, state
from trainready.env.store.deleting import Kept
from trainready.env.store.gc import exclusive_on_any_disk
from trainready.env.store.generation import Generation, Record, generations, numbered
from trainready.selfinstall import removal


def _entry(generation: Generation, record: Record, active: int | None) -> dict[str, object]:
    evidence = generation.evidence()
    return {
        "failed_profiles": [each.name for each in evidence.failed_profiles] if evidence else [],
        "number": generation.number,
        "active": generation.number == active,
        "verified": generation.is_verified() if generation.number == active else generation.is_fallback(),
        "created": record.created,
        "backend": record.candidate.backend,
        "torch_version": record.candidate.version,
        "python": record.python,
        "path": str(generation.venv),
        "profiles": [each.name for each in record.candidate.profiles],
    }


def _entries(home: Home, active: int | None) -> list[dict[str, object]]:
    for each in generations(home):
        if (each.record_file.exists() or each.number == active) and not each.readable_record():
            advice = output.Naming.applied("`trainready doctor`", home.name)
            output.labelled("warning", f"environment {each.number} is damaged: {advice}", sys.stderr)
    return [_entry(each, record, active) for each in generations(home) if (record := each.readable_record())]


def _show_entries(entries: list[dict[str, Any]]) -> None:
    output.table(
        (
            f"{'*' if entry['active'] else ' '} {entry['number']}",
            f"torch {entry['torch_version']}",
            f"Python {entry['python']}",
            str(entry["created"])[:16].replace("T", " ") + " UTC",
            ("verified" if entry["verified"] else "not verified") + (", active" if entry["active"] else ""),
            f"with {listed(entry['profiles'])}" if entry["profiles"] else "",
            f"{listed(entry['failed_profiles'])} failed" if entry["failed_profiles"] else "",
        )
        for entry in entries
    )


def list_generations(arguments: Namespace) -> None:
    home = Home.locate(arguments.environment)
    active = state.read_state(home).active
    entries = _entries(home, active)
    others: list[dict[str, Any]] = []
    for each in () if home.name else named.homes(home):
        number = state.recovered_state(each).active
        others.append({"name": each.name, "active": number, "environments": _entries(each, number)})
    if arguments.json:
        output.show_json({"active": active, "environments": entries, "named": others})
        return
    if not entries:
        output.say(output.Naming.applied("No environment is installed. `trainready install` makes one."))
    _show_entries(entries)
    for other in others:
        output.say(f"\n--name {other['name']}")
        _show_entries(other["environments"])


def rollback(arguments: Namespace) -> None:
    home = Home.locate(arguments.environment)
    number = state.recovered_state(home).previous if arguments.number is None else arguments.number
    if number is None:
        raise TrainreadyError(
            "there is no earlier environment to go back to",
            hint="if this one is broken: `trainready doctor --fix`",
        )
    generation = numbered(home, number)
    if not generation.record_file.exists():
        raise BadInput(f"there is no environment {number}", hint="trainready list")
    with state.exclusive(home):
        record = generation.record()
        if not generation.is_fallback() or not generation.python.exists():
            raise TrainreadyError(f"environment {number} is not known to work", hint="trainready list")
        state.activate(home, generation)
    if arguments.json:
        output.show_json(_entry(generation, record, number))
    else:
        output.say(f"Environment {number} ({record.candidate.title}) is active.")


def _uninstall_named(home: Home, *, yes: bool) -> None:
    if not generations(home):
        raise BadInput(f"there is no environment named `{home.name}`", hint="`trainready list` shows them")
    command = f"trainready uninstall --name {home.name}"
    require_consent(f"Delete the environment `{home.name}`?", yes=yes, command=command)
    with exclusive_on_any_disk(home):
        main = named.newest(home.under(None))
        record = main.readable_record() if main else None
        own = named.settled(home.under(None), [str(home.name)])
        kept = named.delete(home)
        notebooks.unregister(home)
        if main and record:  # or the next update would bring its profile back
            extras = tuple(name for name in record.request.extras if name not in own)
            named.remember(main, replace(record.request, extras=extras))
    output.say(f"Removed the environment `{home.name}`. `trainready clean` frees its downloads.")
    _show_kept(kept)


def _show_kept(kept: list[Kept]) -> None:
    for each in sorted(kept):
        output.say(f"Kept {each.path}: {each.reason}")


def uninstall(arguments: Namespace) -> None:
    home = Home.locate(arguments.environment)
    if home.name:
        _uninstall_named(home, yes=arguments.yes)
        return
    if not home.marker.exists():
        output.say(f"Nothing is installed in {home.root}.")
        return
    question = f"Remove trainready and its environments from {home.root}?"
    require_consent(question, yes=arguments.yes, command="trainready uninstall")
    kept = removal.uninstall(home)
    output.say(f"Removed trainready from {home.root}.")
    _show_kept(kept)


def clean(arguments: Namespace) -> None:
    from trainready.env.store import clean as cleaning

    home = Home.locate()
    cleaned = cleaning.Cleaned()
    if home.marker.exists():
        what = (
            "every environment but the active one, and all downloads"
            if arguments.all
            else "what no kept environment needs"
        )
        require_consent(
            f"Delete {what}?", yes=arguments.yes, command="trainready clean" + " --all" * arguments.all
        )
        with exclusive_on_any_disk(home):
            cleaned = cleaning.clean(home, everything=arguments.all)
    freed = cleaned.freed
    if arguments.json:
        output.show_json({"freed_bytes": sum(freed.values()), "freed": freed, "kept": cleaned.kept})
        return
    output.table((f"  {what}", download_size(size)) for what, size in freed.items())
    output.say(f"Freed {download_size(sum(freed.values()))}." if freed else "There was nothing to clean.")
    _show_kept(cleaned.kept)
