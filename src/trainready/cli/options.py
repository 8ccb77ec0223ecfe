"""The options that several commands share, as annotations, and the parsers of their values."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

CHOICES = "Choices (an install stores them; `auto` resets one)"
MODEL_HELP = "A run's folder, a GGUF file, or a Hub name such as owner/repo:Q4_K_M."


def path_option(*flags: str, metavar: str, help: str, panel: str | None = None) -> Any:
    """Returns an option for a path. The command itself reports a path that it cannot read."""
    return Option(
        *flags, metavar=metavar, help=help, readable=False, show_default=False, rich_help_panel=panel
    )


def parse_torch_version(text: str) -> str:
    version = text.strip().lower()
    if not re.fullmatch(r"auto|\d+(\.\d+){0,2}(\+[a-z0-9.]+)?", version):
        raise BadParameter(f"{version!r} is not a version such as 2.13, 2.14.1 or 2.14.1+cu126")
    return version


def parse_python_minor(text: str) -> str:
    if not re.fullmatch(r"3\.\d{1,2}", text):
        raise BadParameter(f"{text!r} is not a version such as 3.12")
    return text


def parse_environment_name(text: str) -> str | None:
    """Returns a name that is valid for a folder on every system, or None for the main environment."""
    name = text.strip().lower()
    is_reserved = re.fullmatch(r"con|prn|aux|nul|com\d|lpt\d", name)
    if is_reserved or not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name):
        raise BadParameter(
            f"{text[:50]!r} is not a name of up to 40 letters, digits, `-` and `_`, such as rl-2, "
            "or is one that Windows reserves"
        )
    return None if name == "main" else name


def whole_number(minimum: int, maximum: int) -> Callable[[str | int], int]:
    """Returns a parser of whole numbers in that range. The suffix `k` means 1024."""

    def parse(value: str | int) -> int:
        text = str(value)  # typer also parses the default
        match = re.fullmatch(r"([0-9]{1,9})(k?)", text.strip().lower())
        number = int(match[1]) * (1024 if match[2] else 1) if match else None
        if number is None or not minimum <= number <= maximum:
            raise BadParameter(f"{text[:40]!r} is not a whole number from {minimum} to {maximum}")
        return number

    return parse


def parse_ip_address(text: str) -> str:
    host = text.strip().strip("[]").lower()
    try:
        return str(ipaddress.ip_address("127.0.0.1" if host == "localhost" else host))
    except ValueError:
        raise BadParameter(f"{host[:40]!r} is not an IP address such as 0.0.0.0") from None


def context_option(default: str) -> Any:
    text = f"Context length. Default: {default}."
    return Option("--context", parser=whole_number(256, 2**24), metavar="TOKENS", help=text)


Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout, and nothing else.")]
Yes = Annotated[bool, Option("-y", "--yes", help="Do not ask for confirmation.")]
Name = Annotated[
    str | None,
    Option(
        "--name",
        parser=parse_environment_name,
        metavar="NAME",
        help="Use a named environment, not the main one.",
    ),
]

SnapshotFile = Annotated[
    Path | None,
    path_option("--machine", metavar="FILE", help="Use this snapshot instead of probing the machine."),
]
Preset = Annotated[
    str | None,
    Option(
        "--for", metavar="NAME", help='Use a kind of machine, such as "RX 7900 XTX", H100 or gfx1151-windows.'
    ),
]
MACHINE_OR_PRESET = ("--machine", "--for")

BackendChoice = Annotated[
    Literal["auto", "rocm", "cuda", "xpu", "mps", "cpu"] | None,
    Option("--backend", case_sensitive=False, help="The torch backend.", rich_help_panel=CHOICES),
]
Gpus = Annotated[
    list[str] | None,
    Option(
        "--gpu",
        metavar="N[,N]",
        help="GPUs, by architecture or by their number in `detect`.",
        rich_help_panel=CHOICES,
    ),
]
Torch = Annotated[
    str | None,
    Option(
        "--torch",
        parser=parse_torch_version,
        metavar="VERSION",
        help="The torch version, such as 2.13 or 2.14.1+cu126.",
        rich_help_panel=CHOICES,
    ),
]
With = Annotated[
    list[str] | None,
    Option(
        "--with",
        metavar="NAME",
        help="Add a profile, such as vllm, trl or ray. Repeatable.",
        rich_help_panel=CHOICES,
    ),
]
Without = Annotated[
    list[str] | None,
    Option(
        "--without",
        metavar="NAME",
        help="Remove a profile, or llama-cpp. Repeatable.",
        rich_help_panel=CHOICES,
    ),
]
Kernels = Annotated[
    bool | None,
    Option("--kernels/--no-kernels", help="Train with our Triton kernels.", rich_help_panel=CHOICES),
]
Jupyter = Annotated[
    bool | None,
    Option(
        "--jupyter/--no-jupyter",
        help="Register the environment as a Jupyter kernel.",
        rich_help_panel=CHOICES,
    ),
]
LlamaCpp = Annotated[
    str | None,
    Option(
        "--llama-cpp",
        metavar="PATH",
        help="Your own llama.cpp build, or auto, source, rocm, cuda, metal, sycl, vulkan or cpu.",
        rich_help_panel=CHOICES,
    ),
]

PythonMinor = Annotated[
    str | None,
    Option("--python", parser=parse_python_minor, metavar="3.N", help="The target Python version."),
]
ExternalPython = Annotated[
    Path | None,
    path_option("--python", metavar="PATH", help="Use an external environment, without changing it."),
]
ExpectedBackend = Annotated[
    Literal["rocm", "cuda", "xpu", "mps", "cpu"] | None,
    Option("--backend", case_sensitive=False, help="With --python: the device to expect."),
]
Packages = Annotated[list[str], Argument(metavar="PACKAGE...", help="Packages, written as for pip.")]

Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
Port = Annotated[
    int, Option("--port", parser=whole_number(0, 65535), metavar="PORT", help="The port; 0 picks a free one.")
]
Host = Annotated[
    str,
    Option(
        "--host",
        parser=parse_ip_address,
        metavar="ADDRESS",
        help="The address to listen on; 0.0.0.0 allows other machines.",
    ),
]
