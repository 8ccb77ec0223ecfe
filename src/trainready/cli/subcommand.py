"""What all commands share: help in sections, stricter parsing than typer's, and usage errors with hints."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

import typer
from typer._click.exceptions import MissingParameter
from typer.core import TyperArgument, TyperCommand, TyperOption

from trainready.core.errors import BadInput, Command, Hint, TrainreadyError, hint_for_environment

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter

CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
PASSED_ON = "trainready.passed_on"  # the key in the context's `meta`


def usage_error(message: str, *subcommand: str, guess: str | None = None) -> BadInput:
    question = f"did you mean `{guess}`? " if guess else ""
    return BadInput(message, hint=(question, help_hint(*subcommand)))


def help_hint(*subcommand: str) -> Hint:
    contents = "options" if subcommand else "commands"
    return Command(*subcommand, "--help"), f" lists the {contents}"


def _describe(error: typer.TyperException) -> str:
    """Returns the message for one of typer's errors, worded like our own."""
    if not isinstance(error, typer.BadParameter) or error.param is None:
        return error.format_message()
    param = error.param
    name = param.metavar if isinstance(param, TyperArgument) else f"`{max(param.opts, key=len)}`"
    if isinstance(error, MissingParameter):
        return f"{name} is missing"
    return f"{name}: {error.message.removesuffix('.')}"


def passed_on(context: typer.Context) -> list[str]:
    """Returns the arguments after `--`, for a command that passes them to another program."""
    return list(context.meta[PASSED_ON])


def _is_flag(argument: str) -> bool:
    """Whether an argument is an option, and not a negative number or text such as "- first item"."""
    name = argument.partition("=")[0]
    is_number = re.fullmatch(r"-[0-9.][0-9.e-]*", name)
    return len(name) > 1 and name.startswith("-") and " " not in name and not is_number


class Subcommand(TyperCommand):
    usage = "[OPTIONS]"
    exclusive: Sequence[tuple[str, str]] = ()
    passes_on = False
    # For an unknown flag: the flag that was probably meant, or a whole hint, which takes precedence.
    suggest_flag: Callable[[str], str | None] | None = None
    explain_flag: Callable[[str], Hint | None] | None = None

    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # the shell is asking for completions
            return super().parse_args(ctx, args)
        if self.passes_on:
            end = args.index("--") if "--" in args else len(args)
            args, ctx.meta[PASSED_ON] = args[:end], args[end + 1 :]
        try:
            return super().parse_args(ctx, self._checked(ctx, args))
        except typer.TyperException as error:
            raise self.usage_error(_describe(error)) from None

    def _checked(self, ctx: Context, args: list[str]) -> list[str]:
        """Checks the options, and returns the arguments with the positional ones after a `--`.

        On its own, typer would read `--output --dry-run` as a folder named `--dry-run`.
        """
        options = {
            flag: option for option in self.options(ctx) for flag in option.opts + option.secondary_opts
        }
        flags: list[str] = []
        positionals: list[str] = []
        remaining = iter(args)
        for argument in remaining:
            if argument == "--":
                positionals += remaining
            elif not _is_flag(argument):
                positionals.append(argument)
                if not ctx.allow_interspersed_args:
                    positionals += remaining
            else:
                flags += self._with_value(argument, remaining, options)
        given = {flag.partition("=")[0] for flag in flags}
        for first, second in self.exclusive:
            if first in given and second in given:
                raise self.usage_error(f"`{first}` cannot be combined with `{second}`")
        self._refuse_extra(positionals)
        return [*flags, "--", *positionals]

    def _refuse_extra(self, positionals: list[str]) -> None:
        counts = [param.nargs for param in self.params if isinstance(param, TyperArgument)]
        takes_any_number = -1 in counts
        if not takes_any_number and len(positionals) > len(counts):
            extra = positionals[len(counts)]
            raise self.usage_error(f"unexpected argument `{extra}`; the usage is `{self.name} {self.usage}`")

    def _with_value(
        self, argument: str, remaining: Iterator[str], options: dict[str, TyperOption]
    ) -> list[str]:
        """Returns an option, followed by its value if that is the next argument."""
        flag, has_value, _ = argument.partition("=")
        # Short options can be joined, as in `-yo FILE` and `-oFILE`.
        while flag not in options and flag[:2] in options:
            if not options[flag[:2]].is_flag:
                return [argument]
            flag = f"-{flag[2:]}"
        if flag not in options:
            raise self._unknown_option(argument, options)
        if has_value or options[flag].is_flag:
            return [argument]
        value = next(remaining, None)
        if value is None or _is_flag(value):
            raise self.usage_error(f"`{flag}` needs a value")
        return [argument, value]

    def _unknown_option(self, argument: str, options: dict[str, TyperOption]) -> BadInput:
        flag = argument.partition("=")[0]
        message = f"there is no option {argument}"
        if self.explain_flag and (hint := self.explain_flag(flag)):
            return BadInput(message, hint=hint)
        if self.suggest_flag:
            return self.usage_error(message, self.suggest_flag(flag))
        return self.usage_error(message, next(iter(get_close_matches(flag[:100], options, 1, 0.75)), None))

    def usage_error(self, message: str, guess: str | None = None) -> BadInput:
        return usage_error(message, str(self.name), guess=guess)

    def invoke(self, ctx: Context) -> Any:
        try:
            return super().invoke(ctx)
        except TrainreadyError as error:
            error.advice = hint_for_environment(error.advice, ctx.params.get("name"))
            raise

    def options(self, ctx: Context) -> list[TyperOption]:
        return [param for param in self.get_params(ctx) if isinstance(param, TyperOption)]

    def help_sections(self, ctx: Context) -> dict[str, list[tuple[str, str]]]:
        """Returns each section's rows, as a term and its description. The reference page uses them too."""
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if isinstance(param, TyperArgument):
                sections.setdefault("Arguments", []).append((param.make_metavar(ctx), param.help or ""))
            elif isinstance(param, TyperOption) and (row := param.get_help_record(ctx)):
                sections.setdefault(param.rich_help_panel or "Options", []).append(row)
        return sections

    def collect_usage_pieces(self, ctx: Context) -> list[str]:
        return [self.usage]

    def format_help_text(self, ctx: Context, formatter: HelpFormatter) -> None:
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(self.description)

    def format_options(self, ctx: Context, formatter: HelpFormatter) -> None:
        for title, rows in self.help_sections(ctx).items():
            with formatter.section(title):
                formatter.write_dl(rows)

    @property
    def description(self) -> str:
        """The summary from the list of commands, followed by the function's docstring."""
        return f"{self.short_help}. {' '.join((self.help or '').split())}".strip()


def subcommand(
    usage: str = "[OPTIONS]",
    *,
    exclusive: Sequence[tuple[str, str]] = (),
    passes_on: bool = False,
    options_first: bool = False,
) -> Callable[[Callable[..., int | None]], Subcommand]:
    """Makes a command of a function with typer's annotations. The function returns the exit status.

    `exclusive` lists pairs of flags that cannot be combined. With `passes_on`, the arguments after `--` are
    kept for `passed_on`. With `options_first`, options end at the first positional argument.
    """

    def decorate(function: Callable[..., int | None]) -> Subcommand:
        app = typer.Typer(add_completion=False, rich_markup_mode=None)
        settings = CONTEXT_SETTINGS | {"allow_interspersed_args": not options_first}
        app.command(cls=Subcommand, context_settings=settings)(function)
        command = typer.main.get_command(app)
        assert isinstance(command, Subcommand)
        command.usage, command.exclusive, command.passes_on = usage, exclusive, passes_on
        return command

    return decorate
