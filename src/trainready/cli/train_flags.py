"""Makes the flags of `train` from the table of settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from typer.core import TyperOption

from trainready.cli.subcommand import Subcommand, help_hint
from trainready.train.options import (
    ALIASES,
    SPECS,
    Spec,
    Values,
    checked,
    external_advice,
    flag,
    nearest_option,
)

if TYPE_CHECKING:
    from typer._click import Context, Parameter

GIVEN = "trainready.train_options"  # the key in the context's `meta`


def with_training_options(command: Subcommand) -> Subcommand:
    """Adds a flag for each setting. The command reads their values with `given_options`."""
    command.params[:0] = [_option(spec) for specs in specs_by_group().values() for spec in specs]
    command.suggest_flag = _nearest_flag
    command.explain_flag = external_advice
    return command


def with_some_training_options(helps: Mapping[str, str]) -> Callable[[Subcommand], Subcommand]:
    """Adds these settings' flags to another command, each with that command's own help text."""

    def add(command: Subcommand) -> Subcommand:
        flags = [_option(SPECS[name]) for name in helps]
        for option, text in zip(flags, helps.values(), strict=True):
            option.help, option.rich_help_panel = f"{text} Repeatable." if option.multiple else text, None
        command.params[:0] = flags
        return command

    return add


def given_options(context: Context) -> Values:
    """Returns the validated values of the flags that the user passed."""
    given = context.meta.get(GIVEN, {})
    hint = help_hint(str(context.info_name))
    return {
        name: value if isinstance(value, bool) else checked(SPECS[name], value, f"`{flag(name)}`", hint)
        for name, value in given.items()
    }


def specs_by_group() -> dict[str, list[Spec]]:
    """Returns the settings in the order of the help, which starts with the most used groups."""
    groups: dict[str, list[Spec]] = {_group_title(SPECS[name]): [] for name in ("model", "dry_run")}
    for spec in SPECS.values():
        groups.setdefault(_group_title(spec), []).append(spec)
    return groups


def _group_title(spec: Spec) -> str:
    return spec.option.group[0].upper() + spec.option.group[1:]


def metavar(spec: Spec) -> str:
    return spec.option.metavar or f"<{'|'.join(spec.choices)}>"


def default_text(spec: Spec) -> str:
    """Returns the default as a user would type it, or "" if there is no fixed value to show."""
    if spec.kind is bool or spec.default in (None, "", ()):
        return ""
    return f"{spec.default:g}" if isinstance(spec.default, float) else str(spec.default)


class _OffByDefault(TyperOption):
    """A switch whose help leaves out the `--no-` form, which only serves to override a config file."""

    def get_help_record(self, ctx: Context) -> tuple[str, str]:
        return self.opts[0], self.help or ""


def _option(spec: Spec) -> TyperOption:
    is_switch = spec.kind is bool
    if is_switch:
        flags = [f"{flag(spec.name)}/{flag('no_' + spec.name)}"]
    else:
        flags = [flag(spec.name), *(flag(alias) for alias, name in ALIASES.items() if name == spec.name)]
    option_class = _OffByDefault if spec.default is False else TyperOption
    return option_class(
        param_decls=[spec.name, *flags],
        is_flag=is_switch,
        multiple=spec.many,
        metavar=None if is_switch else metavar(spec),
        help=_help(spec),
        rich_help_panel=_group_title(spec),
        autocompletion=_completer(spec.choices) if spec.choices else None,
        callback=_collect,
        expose_value=False,
    )


def _completer(choices: tuple[str, ...]) -> Any:
    return lambda context, arguments, incomplete: list(choices)


def _help(spec: Spec) -> str:
    sentences = [spec.option.help]
    if spec.many:
        sentences.append("Repeatable.")
    if default := default_text(spec):
        sentences.append(f"Default: {default}.")
    return " ".join(sentences)


def _collect(context: Context, param: Parameter, value: Any) -> None:
    if value is not None and value != ():
        context.meta.setdefault(GIVEN, {})[param.name] = list(value) if param.multiple else value


def _nearest_flag(unknown: str) -> str | None:
    name = nearest_option(unknown, ("config", "json", "help"))
    return flag(name) if name else None
