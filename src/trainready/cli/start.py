"""`start`: a coding agent on a model of the user's."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from msgspec.structs import replace

from trainready.cli import node, use
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.serve import MODEL_HELP, add_shared_flags, pass_on_after_dashes, warn_of_less_context
from trainready.core.errors import BadInput, TrainreadyError
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.hardware.manifests import Agent, load_manifests
from trainready.llamacpp.provide import require_llama
from trainready.llamacpp.server import LOOPBACK, url_of
from trainready.serve import agents, hosting
from trainready.serve.hosting import Endpoint
from trainready.serve.models import find_model


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s AGENT [MODEL] [options] [-- THE AGENT'S ARGUMENTS]"
    names = list(agents.SETUPS)
    parser.add_argument("agent", type=str.lower, choices=names, metavar="AGENT", help=", ".join(names))
    model = parser.add_argument(
        "model", metavar="MODEL", help=f"{MODEL_HELP}; by default what `serve` serves"
    )
    model.required = False  # with nargs="?" it could not follow a flag
    parser.add_argument("--no-launch", action="store_true", help="print the set-up, for a shell to evaluate")
    add_shared_flags(parser, "the longest that fits, and at least what the agent needs")
    pass_on_after_dashes(parser)


def start(arguments: argparse.Namespace) -> int:
    if arguments.json and not arguments.no_launch:
        raise BadInput("`--json` goes with `--no-launch`", hint="the agent's own flags come after `--`")
    home = Home.locate()
    node.activate_pending(home)
    reporter = ConsoleReporter(home.log)
    agent = next(each for each in load_manifests(home.manifests).agent if each.id == arguments.agent)
    program = agent.id if arguments.no_launch else _program(agent, arguments.passed_on)
    model = None if arguments.model is None else find_model(arguments.model, home, reporter)
    served = [each for each in hosting.being_served(home) if each.context >= (arguments.context or 0)]
    endpoint = next((each for each in served if not model or each.file == str(model.file)), None)
    with ExitStack() as stack:
        server = None
        if endpoint:
            reporter.say(f"Using {endpoint.model}, which is being served at {endpoint.url}")
        elif model:
            # Rather than fall short of this context, llama-server moves layers to the CPU.
            least = ["--fit-ctx", str(agent.min_context)]
            llama = require_llama(home, reporter)
            own = hosting.hosted(llama, model, home, reporter, context=arguments.context, arguments=least)
            server, endpoint = stack.enter_context(own)
            if arguments.no_launch:  # it was loaded only to learn its context
                endpoint = replace(endpoint, url=url_of(LOOPBACK, hosting.DEFAULT_PORT))
                serve = shlex.join(
                    ["trainready", "serve", arguments.model, "--context", str(endpoint.context)]
                )
                reporter.say(f"No server is left running. This set-up is for: {serve}")
        else:
            which = " with so long a context" if arguments.context else ""
            raise BadInput(
                f"no model is named, and none is being served{which}",
                hint=f"trainready start {agent.id} MODEL",
            )
        warn_of_less_context(arguments.context, endpoint, reporter)
        _warn(agent, endpoint, reporter)
        folder = hosting.private_folder(home, agent.id)
        setup = agents.SETUPS[agent.id](endpoint, hosting.lasting_key(home, reporter), folder)
        for path, settings in setup.files.items():
            agents.write_settings(path, settings)
        env = setup.env | agents.past_proxies(endpoint, os.environ)
        command = [program, *setup.arguments, *(arguments.passed_on or setup.default_arguments)]
        if arguments.no_launch:
            _show(command, env, list(map(str, setup.files)), as_json=arguments.json)
            return 0
        for path in setup.of_this_port if server else ():
            stack.callback(path.unlink, missing_ok=True)
        status = _run(command, env)
        if server and server.ended():
            output.show_error(server.failure())
        return status


def _program(agent: Agent, words: Sequence[str]) -> str:
    if not (program := shutil.which(agent.id)):
        raise TrainreadyError(f"`{agent.id}` is not installed, or not on PATH", hint=agent.install)
    if program.lower().endswith((".cmd", ".bat")) and any(re.search(r'["%&|<>^\n]', word) for word in words):
        message = f'cmd.exe runs {program}, and would act on the " % & | < > ^ in its arguments'
        raise BadInput(message, hint="type that text inside the agent, or pipe it in")
    return program


def _warn(agent: Agent, endpoint: Endpoint, reporter: Reporter) -> None:
    if endpoint.context < agent.min_context:
        reporter.warn(
            f"{endpoint.model} has a context of {endpoint.context:,} tokens here, and {agent.id} needs about "
            f"{agent.min_context:,}; that takes a model with a longer context, and `--context` set to it"
        )
    if not endpoint.tools:
        reporter.warn(
            f"the chat template of {endpoint.model} has no tools, so {agent.id} cannot read or edit"
        )


def _show(command: Sequence[str], env: Mapping[str, str], files: Sequence[str], *, as_json: bool) -> None:
    if as_json:
        output.show_json({"command": command, "env": env, "files": files})
        return
    shell = use._shell_in_use()
    lines = [use.assignment(shell, name, value) for name, value in env.items()]
    sys.stdout.buffer.write(os.fsencode("\n".join([*lines, ""])))
    sys.stdout.flush()
    for file in files:
        output.say(f"Its settings are in {file}", sys.stderr)
    output.say(f"With these variables, run: {shlex.join(command)}", sys.stderr)


def _run(command: Sequence[str], env: Mapping[str, str]) -> int:
    """The terminal sends its Ctrl-C to the agent too, whose business it is."""
    signal.signal(signal.SIGINT, lambda *_: None)
    with subprocess.Popen(command, env={**os.environ, **env}) as agent:
        signal.signal(signal.SIGTERM, lambda *_: agent.terminate())
    status = agent.returncode
    if status >= 2**31:  # Windows' exceptions, which sys.exit takes only as signed numbers
        return status - 2**32
    return 128 - status if status < 0 else status
