"""Collects the options that `install`, `plan`, `lock` and `bundle` share."""

from __future__ import annotations

import typer

from trainready.env.api.choices import Choices, profile_names, split_names


def choices_in(context: typer.Context) -> Choices:
    """Returns the choices among the command's parsed options. Not every command has all of them."""
    given = context.params
    return Choices(
        backend=given["backend"],
        gpus=split_names(given["gpus"]),
        torch=given["torch"],
        with_profiles=profile_names(given["with_profiles"]),
        without_profiles=profile_names(given.get("without_profiles")),
        kernels=given["kernels"],
        jupyter=given["jupyter"],
        venv=given.get("venv"),
        llama_cpp=given.get("llama_cpp"),
    )
