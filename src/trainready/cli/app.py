"""The typer application. A command's module is imported only when that command is used."""

from __future__ import annotations

import os
import sys
from difflib import get_close_matches
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer._click.exceptions import NoSuchOption
from typer._completion_classes import completion_init
from typer._completion_shared import get_completion_script
from typer.core import TyperGroup

from trainready import __version__
from trainready.cli.subcommand import CONTEXT_SETTINGS, Subcommand, usage_error
from trainready.core.errors import BadInput, Command

if TYPE_CHECKING:
    from typer._click import Command as ClickCommand
    from typer._click import Context, HelpFormatter

PROGRAM = "trainready"
COMPLETION_VARIABLE = "_TRAINREADY_COMPLETE"  # set by the shell's completion script
DESCRIPTION = (
    "Sets up a verified LLM fine-tuning environment on this machine, then trains, exports and serves."
)
EXIT_STATUSES = "Exit status: 0 success, 1 failure, 2 bad input, 3 no suitable build, 130 interrupted."

# Each command is `command` in the module of its name, in `commands/`.
SUBJECTS = {
    "Set up": {
        "install": "Install or update an environment, and verify it",
        "plan": "Show what would be installed, and why",
        "verify": "Run the smoke fine-tune again",
        "doctor": "Diagnose and repair the machine or the environment",
    },
    "Train and use models": {
        "train": "Fine-tune a model on your own data",
        "eval": "Compare a run with its base model on held-out rows",
        "export": "Export a run as an adapter, a merged model or a GGUF file",
        "chat": "Chat with a run or a GGUF model in the terminal",
        "serve": "Serve a model through the OpenAI and Anthropic APIs",
        "start": "Launch a coding agent on one of your models",
        "studio": "Train, export and chat in a browser",
    },
    "Manage environments": {
        "run": "Run a command in the environment",
        "env": "Print the environment's variables, for a shell to evaluate",
        "add": "Add packages, with torch pinned",
        "remove": "Remove packages that you added",
        "list": "List the installed environments",
        "rollback": "Switch back to the previous environment",
        "clean": "Free disk space that no kept environment needs",
        "uninstall": "Remove everything that trainready installed",
    },
    "Install elsewhere": {
        "lock": "Write the environment's exact files as a standard pylock.toml",
        "bundle": "Collect everything that an offline install needs",
    },
    "Inspect hardware": {
        "detect": "Show the system, the CPU and the GPUs",
        "snapshot": "Print the raw hardware data of this machine, as JSON",
        "bench": "Verify, benchmark training, and write a record to share",
        "matrix": "Show how far each kind of machine has been verified",
    },
}
SUMMARIES = {name: summary for commands in SUBJECTS.values() for name, summary in commands.items()}
# What users of other tools type. These are suggested, and not accepted.
SYNONYMS = {
    "sft": "train",
    "finetune": "train",
    "dpo": "train --method dpo",
    "kto": "train --method kto",
    "orpo": "train --method orpo",
    "grpo": "train --method grpo",
    "evaluate": "eval",
    "merge": "export --format merged",
    "update": "install",
    "upgrade": "install",
    "help": "COMMAND --help",
    "version": "--version",
}


def load_command(name: str) -> Subcommand:
    command: Subcommand = import_module(f"trainready.cli.commands.{name}").command
    command.name, command.short_help = name, SUMMARIES[name]
    return command


class LazyGroup(TyperGroup):
    def list_commands(self, ctx: Context) -> list[str]:
        return list(SUMMARIES)

    def get_command(self, ctx: Context, cmd_name: str) -> ClickCommand | None:
        return load_command(cmd_name) if cmd_name in SUMMARIES else None

    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # the shell is asking for completions
            return super().parse_args(ctx, args)
        if not args:
            print(f"{ctx.get_help()}\n", file=sys.stderr)
            raise BadInput("no command was given", hint=Command("COMMAND", "--help"))
        if args == ["--show-completion"]:
            hint = Command("--show-completion", "bash")
            raise BadInput("`--show-completion` needs a shell: bash, zsh, fish or powershell", hint=hint)
        try:
            return super().parse_args(ctx, list(args))
        except NoSuchOption as error:
            command = next((argument for argument in args if argument in SUMMARIES), None)
            if command:
                raise usage_error(f"`{error.option_name}` must come after `{command}`", command) from None
            raise usage_error(f"there is no option {error.option_name}") from None

    def resolve_command(
        self, ctx: Context, args: list[str]
    ) -> tuple[str | None, ClickCommand | None, list[str]]:
        name = args[0]
        if name not in SUMMARIES and not ctx.resilient_parsing:
            guess = SYNONYMS.get(name) or next(iter(get_close_matches(name[:100], SUMMARIES, 1)), None)
            raise usage_error(f"there is no command `{name}`", guess=guess)
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: Context, formatter: HelpFormatter) -> None:
        """Lists the commands by subject, without importing them."""
        width = max(map(len, SUMMARIES))
        for subject, commands in SUBJECTS.items():
            with formatter.section(subject):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in commands.items()])


app = typer.Typer(
    cls=LazyGroup,
    help=DESCRIPTION,
    epilog=EXIT_STATUSES,
    rich_markup_mode=None,
    # typer's installer would rewrite the shell's startup file, and on Windows lift the execution policy.
    add_completion=False,
    context_settings=CONTEXT_SETTINGS,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"{PROGRAM} {__version__}")
        raise typer.Exit


def _print_completion(shell: str | None) -> None:
    if shell:
        print(get_completion_script(prog_name=PROGRAM, complete_var=COMPLETION_VARIABLE, shell=shell))
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
    show_completion: Annotated[
        Literal["bash", "zsh", "fish", "powershell"] | None,
        typer.Option(
            "--show-completion",
            callback=_print_completion,
            is_eager=True,
            help="Print that shell's tab completion script and exit.",
        ),
    ] = None,
) -> None:
    pass


def run(argv: list[str]) -> int | None:
    """Parses the arguments and runs the command. The commands find `argv` in their context's `obj`."""
    group = typer.main.get_command(app)
    if os.environ.get(COMPLETION_VARIABLE):
        completion_init()
        group.main([], PROGRAM, COMPLETION_VARIABLE)  # prints the completions, and exits
    # Not `group.main`, which would handle Ctrl-C and broken pipes before `guarded` sees them.
    try:
        with group.make_context(PROGRAM, list(argv), obj=tuple(argv)) as context:
            status: int | None = group.invoke(context)
            return status
    except typer.Exit as done:
        return done.exit_code
    except typer.TyperException as error:
        raise usage_error(error.format_message()) from None
