"""The `start` command."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Annotated

import typer
from msgspec.structs import replace

from trainready.cli import options
from trainready.cli.activation import current_shell, print_assignments, ready_home
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.render.serving import warn_if_context_reduced
from trainready.cli.subcommand import passed_on, subcommand
from trainready.core import process
from trainready.core.errors import BadInput, Command, TrainreadyError
from trainready.core.reporter import Reporter
from trainready.core.text import listed
from trainready.hardware.manifests import Agent, load_manifests
from trainready.llamacpp.provide import require_llama
from trainready.llamacpp.server import LOOPBACK, url_of
from trainready.serve import agents, hosting
from trainready.serve.hosting import Endpoint
from trainready.serve.models import find_model


def _parse_agent(text: str) -> str:
    if text.lower() not in agents.SETUPS:
        raise typer.BadParameter(f"{text[:40]!r} is not one of {listed(agents.SETUPS)}")
    return text.lower()


@subcommand("AGENT [MODEL] [OPTIONS] [-- AGENT ARGUMENTS]", passes_on=True)
def command(
    context: typer.Context,
    agent_name: Annotated[
        str,
        typer.Argument(
            metavar="AGENT",
            parser=_parse_agent,
            autocompletion=lambda: list(agents.SETUPS),
            help=f"One of {listed(agents.SETUPS)}.",
        ),
    ],
    model_name: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help=f"{options.MODEL_HELP} Default: what `serve` is serving."),
    ] = None,
    *,
    no_launch: Annotated[
        bool, typer.Option("--no-launch", help="Only print the setup, for a shell to evaluate.")
    ] = False,
    context_length: Annotated[
        int | None, options.context_option("the longest that fits, and at least what the agent needs")
    ] = None,
    as_json: options.Json = False,
) -> int:
    if as_json and not no_launch:
        raise BadInput("`--json` needs `--no-launch`", hint="the agent's own flags come after `--`")
    home = ready_home()
    reporter = ConsoleReporter(home.log)
    agent = next(each for each in load_manifests(home.manifests).agent if each.id == agent_name)
    program = agent.id if no_launch else _find_program(agent, passed_on(context))
    model = None if model_name is None else find_model(model_name, home, reporter)
    served = [each for each in hosting.being_served(home) if each.context >= (context_length or 0)]
    endpoint = next((each for each in served if not model or each.file == str(model.file)), None)
    with ExitStack() as stack:
        server = None
        if endpoint:
            reporter.say(f"Using {endpoint.model}, which is being served at {endpoint.url}")
        elif model:
            # llama-server offloads layers to the CPU rather than go below this context length.
            fit = ["--fit-ctx", str(agent.min_context)]
            llama = require_llama(home, reporter)
            own = hosting.hosted(llama, model, home, reporter, context=context_length, arguments=fit)
            server, endpoint = stack.enter_context(own)
            if no_launch:  # the model was loaded only to learn its context length
                endpoint = replace(endpoint, url=url_of(LOOPBACK, hosting.DEFAULT_PORT))
                serve = Command("serve", str(model_name), "--context", str(endpoint.context))
                reporter.say(f"No server is left running. This set-up is for: {serve}")
        else:
            which = " with that context length" if context_length else ""
            message = f"no model is named, and none is being served{which}"
            raise BadInput(message, hint=Command("start", agent.id, "MODEL"))
        warn_if_context_reduced(context_length, endpoint, reporter)
        _warn_if_unsuitable(agent, endpoint, reporter)

        folder = hosting.private_folder(home, agent.id)
        setup = agents.SETUPS[agent.id](endpoint, hosting.stored_api_key(home, reporter), folder)
        for path, settings in setup.files.items():
            agents.write_settings(path, settings)
        env = setup.env | agents.no_proxy_variables(endpoint, os.environ)
        argv = [program, *setup.arguments, *(passed_on(context) or setup.default_arguments)]
        if no_launch:
            _show_setup(argv, env, list(map(str, setup.files)), as_json=as_json)
            return 0
        if server:
            for path in setup.temporary_files:
                stack.callback(path.unlink, missing_ok=True)
        status = process.run_in_foreground(argv, {**os.environ, **env})
        if server and server.ended():
            output.show_error(server.failure())
        return status


def _find_program(agent: Agent, arguments: Sequence[str]) -> str:
    program = shutil.which(agent.id)
    if not program:
        raise TrainreadyError(f"`{agent.id}` is not installed, or not on PATH", hint=agent.install)
    is_batch_file = program.lower().endswith((".cmd", ".bat"))
    if is_batch_file and any(re.search(r'["%&|<>^\n]', argument) for argument in arguments):
        message = f'cmd.exe runs {program}, and would act on the " % & | < > ^ in its arguments'
        raise BadInput(message, hint="type that text inside the agent, or pipe it in")
    return program


def _warn_if_unsuitable(agent: Agent, endpoint: Endpoint, reporter: Reporter) -> None:
    if endpoint.context < agent.min_context:
        reporter.warn(
            f"{endpoint.model} has a context of {endpoint.context:,} tokens here, and {agent.id} needs about "
            f"{agent.min_context:,}; that takes a model with a longer context, and `--context` set to it"
        )
    if not endpoint.tools:
        reporter.warn(
            f"the chat template of {endpoint.model} has no tools, so {agent.id} cannot read or edit"
        )


def _show_setup(argv: Sequence[str], env: Mapping[str, str], files: Sequence[str], *, as_json: bool) -> None:
    if as_json:
        output.show_json({"command": argv, "env": env, "files": files})
        return
    print_assignments(current_shell(), env)
    for file in files:
        output.say(f"Its settings are in {file}", sys.stderr)
    output.say(f"With these variables, run: {shlex.join(argv)}", sys.stderr)
