"""`snapshot`, `detect` and `plan`: the commands that only look."""

from __future__ import annotations

import sys
from argparse import Namespace

from trainready.cli import planning
from trainready.cli.render import output, plans
from trainready.core.errors import NoPlan
from trainready.core.home import Home
from trainready.hardware.manifests import load_manifests
from trainready.hardware.probe import take_snapshot


def snapshot(arguments: Namespace) -> None:
    output.show_json(take_snapshot())


def detect(arguments: Namespace) -> None:
    machine = planning.machine_of(arguments, load_manifests(Home.locate().manifests))
    if arguments.json:
        output.show_json(machine.document())
    else:
        output.table(plans.machine_rows(machine))


def plan(arguments: Namespace) -> int:
    from trainready.cli import llamacpp
    from trainready.resolve.resolver import resolve

    home = Home.locate(arguments.environment)
    manifests = load_manifests(home.manifests)
    machine = planning.machine_of(arguments, manifests)
    if planning.is_live(arguments) and home.environments.exists():  # as `install` would
        from trainready.cli import node

        if target := node.target_of(arguments, home, machine):
            machine = node.machine_of(target, machine, manifests)
    wanted = llamacpp.wanted_by(arguments, home)
    result, lock = resolve(machine, planning.request_of(arguments, home), manifests), None
    if result.profiles:
        from trainready.cli import profiles

        result = profiles.as_installed(result, home, manifests) if planning.is_live(arguments) else result
    if result.candidates and not arguments.offline:
        from trainready.cli.render.progress import ConsoleReporter
        from trainready.env.build.preview import checked_plan

        result, lock = checked_plan(
            result, manifests, home, ConsoleReporter(), live=planning.is_live(arguments)
        )
        if result.profiles:
            result = profiles.checked(result, home, manifests, live=planning.is_live(arguments))
    ladder = llamacpp.ladder_for(result, wanted, manifests)
    if arguments.format:
        from trainready.packages.formats import render

        planning.require_plan(result)
        sys.stdout.write(render(arguments.format, result, lock))
        output.show_findings(result.findings, sys.stderr)
    elif arguments.json:
        locked = {"python": lock and lock.python, "packages": lock and lock.versions}
        output.show_json(result.document() | locked | {"llama_cpp": ladder.document()})
    else:
        plans.show_plan(result, lock, more=() if home.name else llamacpp.plan_rows(ladder))
        if arguments.explain:
            plans.show_ladder(result)
            llamacpp.show_ladder(ladder)
    whole = result.candidates and all(each.place != "unavailable" for each in result.profiles)
    return 0 if whole and not ladder.is_unmet else NoPlan.exit_status
