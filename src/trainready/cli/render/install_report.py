"""Prints the result of an install, and how to use the environment."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from trainready.cli.render import output
from trainready.cli.render.evidence import show_evidence
from trainready.install.api import InstallResult
from trainready.install.profiles import ProfileOutcome
from trainready.selfinstall import launcher


def show_install(result: InstallResult, program: str) -> None:
    """Prints the summary. `program` is how the user can call trainready from their current shell."""
    outcome, name = result.environment, result.home.name
    generation, evidence = outcome.generation, outcome.evidence
    of_name, name_flag = (f" of `{name}`", f" --name {name}") if name else ("", "")
    title = f"Environment {generation.number}{of_name} ({generation.record().candidate.title})"
    rows = [("llama.cpp", result.llama.summary)] if result.llama else []
    for profile in result.profiles:
        rows += _profile_rows(profile, program)

    if evidence is None:
        output.say(f"{title} is built, and not verified yet: its first use on the node does that.\n")
        rows.append(("On the node", f"{program} verify{name_flag}, or any job that trains"))
        if hf := shutil.which("hf", path=generation.python.parent):
            rows.append(("Fetch a model here", f"{launcher.quoted(Path(hf))} download MODEL"))
        output.table(rows)
        return

    if outcome.changed or evidence.failed_checks:
        show_evidence(replace(evidence, profiles=()), name)  # the profiles are in the table below
        output.say(f"{title} is {'active' if outcome.changed else 'unchanged'}.\n")
    else:
        output.say(f"{title} is up to date; it was verified on {evidence.created[:10]}.\n")
    if not name:  # `train` always uses the main environment
        rows.append(("Fine-tune", f"{program} train --model NAME --data FILE --output DIR"))
    rows += [("Use it", f"{program} run{name_flag} -- python"), ("In an editor", str(result.python))]
    output.table(rows)
    if result.python == generation.python:
        output.say(
            "\nThis drive does not support links, so the path for editors changes with each new environment."
        )


def _profile_rows(profile: ProfileOutcome, program: str) -> Iterator[tuple[str, str]]:
    placement = profile.placement
    if profile.failure:
        status = "failed its check" if profile.check else "not installed"
    elif placement.place == "container":
        engine = "podman" if shutil.which("podman") and not shutil.which("docker") else "docker"
        status = placement.commands[engine]
    elif profile.check:
        status = profile.check.detail
    else:
        status = "installed, to be checked on the node"
    yield placement.name, status
    is_installed = profile.check or not profile.failure
    if is_installed and placement.environment == placement.name:
        yield "", f"in its own environment: {program} run --name {placement.name} -- python"
