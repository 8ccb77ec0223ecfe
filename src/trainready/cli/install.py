"""`install`: the whole way, and the update."""

from __future__ import annotations

import shutil
import sys
from argparse import Namespace
from pathlib import Path

from msgspec import to_builtins
from msgspec.structs import replace

from trainready import __version__
from trainready.bundle.compatibility import fitted
from trainready.bundle.import_wheels import offline_workshop, stock
from trainready.bundle.reading import Bundle, opened
from trainready.cli import llamacpp, node, planning, profiles
from trainready.cli.render import output, plans
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.render.prompts import ask
from trainready.core import documents
from trainready.core.errors import BadInput
from trainready.core.home import SCRIPTS, Home, python_in
from trainready.env.build.compute_node import Node
from trainready.env.build.context import InstallContext
from trainready.env.build.installer import Installer
from trainready.env.store import external_venv as place
from trainready.env.store import links, mounts, named, state
from trainready.env.store.generation import InstallOutcome
from trainready.hardware.detect import detect
from trainready.hardware.manifests import Manifests, load_manifests
from trainready.hardware.probe import take_snapshot
from trainready.packages.lock.lockfile import Lock
from trainready.resolve.plan import Candidate, Plan
from trainready.resolve.profile_placement import set_apart
from trainready.resolve.resolver import resolve, starting_at
from trainready.selfinstall import launcher, search_path


def install(arguments: Namespace) -> int:
    home = Home.locate(arguments.environment)
    manifests = load_manifests(home.manifests)
    machine, earlier = detect(take_snapshot(), manifests), planning.stored_request(home)
    if target := node.target_of(arguments, home, machine):
        machine = node.machine_of(target, machine, manifests)
    if target != node.last_target(home) and not planning.is_live(arguments):
        earlier = replace(earlier, backend=None, gpus=(), torch=None)  # they were for another machine
    plan = resolve(machine, planning.request_of(arguments, home, earlier), manifests)
    planning.require_plan(plan)
    if target and planning.is_live(arguments):
        output.say(
            f"Building for {target.title}, as before; `--for auto` builds for this machine.", sys.stderr
        )
    if arguments.bundle is None:
        return _install(arguments, home, manifests, plan, None, target)
    with opened(arguments.bundle.expanduser(), home) as bundle:
        return _install(arguments, home, manifests, fitted(plan, bundle, manifests), bundle, target)


def _install(
    arguments: Namespace,
    home: Home,
    manifests: Manifests,
    plan: Plan,
    bundle: Bundle | None,
    target: Node | None,
) -> int:
    if plan.request.venv:
        place.require_free(Path(plan.request.venv))
    wanted = llamacpp.wanted_by(arguments, home, installing=True)

    if home.name and (arguments.llama_cpp is not None):
        raise BadInput("llama.cpp belongs to no named environment", hint="leave out `--name`")
    dropped = profiles.agreed_changes(arguments, home, plan.request)

    def consent(candidate: Candidate, lock: Lock, apart: dict[str, str]) -> None:
        if candidate.bare and (old := named.record_of(home)) and not old.candidate.bare:
            reporter.warn(
                f"`{home.name}` will hold only its profiles' packages, and no longer our training stack"
            )
        shown = starting_at(set_apart(plan, apart), candidate, installer.passed_over(), manifests)
        more = () if home.name else llamacpp.plan_rows(llamacpp.ladder_for(shown, wanted, manifests))
        profiles.confirm(shown, lock, home, more, yes=arguments.yes)

    with state.exclusive(home):
        reporter = ConsoleReporter(home.log)
        reporter.log(f"--- {documents.now()} trainready {__version__} install")
        if bundle:
            context = offline_workshop(home, plan.machine, reporter, bundle)
            given = stock(context, bundle)
        else:
            context, given = InstallContext(home, plan.machine, reporter), None
        installer = Installer(
            context, profiles.worth_keeping(plan), consent, force=arguments.force, given=given, target=target
        )
        outcome = installer.install()
        built = starting_at(
            set_apart(plan, installer.excluded_profiles), outcome.generation.record().candidate, (), manifests
        )
        if home.name:
            served = None
        elif target:
            served = llamacpp.fetch_for_node(context, llamacpp.ladder_for(built, wanted, manifests), outcome)
        else:
            served = llamacpp.install(context, plan, manifests, wanted, arguments)
        results = profiles.install(context, built, outcome, manifests, arguments, dropped, target)
        command = _offer_path(home, arguments)
    if not outcome.changed:
        output.show_findings((each for each in plan.findings if each.severity == "error"), sys.stderr)
    if arguments.json:
        more = {"llama_cpp": served and served.document(), "profiles": [each.document() for each in results]}
        output.show_json(_document(home, outcome) | {"built_for": target and target.name} | more)
    else:
        rows = [("llama.cpp", served.summary)] if served else []
        _show(home, outcome, command, [*rows, *(row for each in results for row in each.rows(command))])
    status = profiles.report(results) or (served.exit_status if served else 0)
    return status or (1 if outcome.evidence and outcome.evidence.failed_checks else 0)


def _stable_python(home: Home, outcome: InstallOutcome) -> str:
    link = Path(outcome.generation.record().request.venv or home.current)
    venv = outcome.generation.venv
    return str(python_in(link if links.leads_to(link / SCRIPTS, venv / SCRIPTS) else venv))


def _document(home: Home, outcome: InstallOutcome) -> dict[str, object]:
    candidate = outcome.generation.record().candidate
    return {
        "environment": outcome.generation.number,
        "name": home.name,
        "changed": outcome.changed,
        "python": _stable_python(home, outcome),
        "backend": candidate.backend,
        "torch_version": candidate.version,
        "evidence": to_builtins(outcome.evidence),
    }


def _show(home: Home, outcome: InstallOutcome, command: str, more: list[tuple[str, str]]) -> None:
    whose, flag = (f" of `{home.name}`", f" --name {home.name}") if home.name else ("", "")
    title = f"Environment {outcome.generation.number}{whose} ({outcome.generation.record().candidate.title})"
    if outcome.evidence is None:
        output.say(f"{title} is built, and not verified yet: its first use on the node does that.\n")
        uses = [("On the node", f"{command} verify{flag}, or any job that trains")]
        if hf := shutil.which("hf", path=outcome.generation.python.parent):
            uses.append(("Fetch a model here", f"{launcher.quoted(Path(hf))} download MODEL"))
        output.table([*more, *uses])
        return
    if outcome.changed:
        plans.show_evidence(replace(outcome.evidence, profiles=()))  # they follow, with the others
        output.say(f"{title} is active.\n")
    elif outcome.evidence.failed_checks:
        plans.show_evidence(replace(outcome.evidence, profiles=()))
        output.say(f"{title} is unchanged.\n")
    else:
        output.say(f"{title} is up to date; it was verified on {outcome.evidence.created[:10]}.\n")
    uses = [("Use it", f"{command} run{flag} -- python"), ("In an editor", _stable_python(home, outcome))]
    output.table([*more, *uses])
    if _stable_python(home, outcome) == str(outcome.generation.python):
        output.say("\nThis drive holds no links, so the path for editors changes with each new environment.")


def _offer_path(home: Home, arguments: Namespace) -> str:
    """Returns how the user can call trainready from the shell that they are in."""
    path = launcher.installed(home)
    if path and mounts.is_noexec(path):
        advice = "set TRAINREADY_BIN_DIR to a folder on another drive, and run the installer again"
        output.labelled("warning", f"{path} is on a drive that is mounted `noexec`; {advice}", sys.stderr)
        return f"sh {launcher.quoted(path)}"
    if path is None or search_path.has(path.parent):
        return "trainready"
    place = search_path.profile()
    question = f"Add {path.parent} to your PATH, in {place}?"
    # `--yes` is no answer to this: it edits a file that is not ours.
    wanted = arguments.modify_path or (
        not arguments.yes and not search_path.was_added(path.parent) and ask(question, default=False)
    )
    if wanted and search_path.add(path.parent):
        output.say(f"Added {path.parent} to PATH in {place}; it holds in new shells.", sys.stderr)
    return launcher.quoted(path)
