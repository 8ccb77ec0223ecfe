"""The commands and their flags. argparse, because a richer library would triple the time of `--help`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from trainready import __version__
from trainready.core.errors import BadInput

AUTO = "auto"
NAMED = (  # the commands that take `--name`
    "install", "plan", "verify", "doctor", "add", "remove", "run", "env", "list", "rollback", "lock",
    "bundle", "uninstall",
)  # fmt: skip


class Parser(argparse.ArgumentParser):
    nearest_flag: Callable[[str], str | None] | None = None  # for a command that knows better than spelling

    def error(self, message: str, guess: str | None = None) -> NoReturn:
        question = f"did you mean `{guess}`? " if guess else ""
        raise BadInput(message, hint=f"{question}`{self.prog} --help` lists what it takes")

    def parse_known_args(self, *arguments: Any, **options: Any) -> Any:
        """argparse leaves a command's unknown flags to the top parser, whose help does not list its own."""
        known, unknown = super().parse_known_args(*arguments, **options)
        if unknown:
            flag = unknown[0].partition("=")[0]
            guess = (self.nearest_flag or self._most_alike)(flag) if flag.startswith("-") else None
            self.error(f"unrecognized arguments: {' '.join(unknown)}", guess)
        return known, unknown

    def _most_alike(self, flag: str) -> str | None:
        import difflib

        return next(iter(difflib.get_close_matches(flag[:100], self._option_string_actions, 1, 0.75)), None)


def torch_version(text: str) -> str:
    if not re.fullmatch(rf"{AUTO}|\d+(\.\d+){{0,2}}(\+[a-z0-9.]+)?", text := text.strip().lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a version such as 2.13, 2.14.1 or 2.14.1+cu126")
    return text


def python_minor(text: str) -> str:
    if not re.fullmatch(r"3\.\d{1,2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a version such as 3.12")
    return text


def environment_name(text: str) -> str | None:
    """It becomes a folder's name, on any system."""
    name = text.strip().lower()
    if not re.fullmatch(r"(?!(con|prn|aux|nul|com\d|lpt\d)\Z)[a-z0-9][a-z0-9_-]{0,39}", name):
        message = f"{text[:50]!r} is not a name of up to 40 letters, digits, `-` and `_`, such as rl-2"
        raise argparse.ArgumentTypeError(f"{message}, or is one that Windows reserves")
    return None if name == "main" else name


def seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,7}(\.\d+)?", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text)


def _json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document, and nothing else")


def _machine(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--machine", type=Path, metavar="FILE", help="replay this snapshot of a machine")


def _other_machine(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    _machine(either)
    examples = '"RX 7900 XTX", H100 or gfx1151-windows'
    either.add_argument("--for", dest="preset", metavar="NAME", help=f"a kind of machine, such as {examples}")


def _yes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="go ahead without asking")


def _request(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("choices (an install remembers them; `auto` forgets one)")
    backends = (AUTO, "rocm", "cuda", "xpu", "mps", "cpu")
    group.add_argument("--backend", type=str.lower, choices=backends, help="the kind of torch")
    group.add_argument(
        "--gpu", action="append", metavar="N[,N]", help="GPUs, by `detect`'s number or architecture"
    )
    group.add_argument("--torch", type=torch_version, metavar="VERSION", help="such as 2.13 or 2.14.1+cu126")
    group.add_argument(
        "--with", dest="extras", action="append", metavar="NAME", help="a profile, such as vllm, trl or ray"
    )
    group.add_argument("--kernels", action=argparse.BooleanOptionalAction, help="train on our Triton kernels")
    group.add_argument("--jupyter", action=argparse.BooleanOptionalAction, help="be a kernel of Jupyter's")


def _llama(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--llama-cpp",
        metavar="PATH",
        help="your own build; or auto, source, rocm, cuda, metal, sycl, vulkan or cpu",
    )
    parser.add_argument("--without", action="append", metavar="NAME", help="remove a profile, or llama-cpp")


def build_parser(chosen: str | None = None) -> Parser:
    parser = Parser(
        prog="trainready",
        description="Takes this machine to an LLM fine-tuning environment that is proven to work.",
        epilog="Exit status: 0 done, 1 failed, 2 bad input, 3 no plan exists.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"trainready {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, handler: str, summary: str) -> Parser:
        sub = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )
        sub.set_defaults(handler=handler)
        if name in NAMED:
            text = "a named environment, in place of the main one"
            sub.add_argument("--name", dest="environment", type=environment_name, metavar="NAME", help=text)
        return sub

    install = command(
        "install", "install:install", "install, verify and activate an environment, or update it"
    )
    _yes(install)
    install.add_argument("--force", action="store_true", help="build anew, even if nothing has changed")
    install.add_argument("--modify-path", action="store_true", help="add the launcher's folder to your PATH")
    install.add_argument("--venv", metavar="PATH", help="put the environment in this new folder")
    install.add_argument(
        "--from", dest="bundle", type=Path, metavar="BUNDLE", help="install offline, from a bundle"
    )
    node = install.add_argument_group("for a compute node, which verifies the environment on first use")
    either = node.add_mutually_exclusive_group()
    either.add_argument(
        "--for", dest="preset", metavar="NAME", help="its GPU, such as H100; `auto` forgets it"
    )
    either.add_argument(
        "--machine", type=Path, metavar="FILE", help="what `trainready snapshot` printed there"
    )
    _json(install)
    _request(install)
    _llama(install)

    verify = command("verify", "verify:verify", "run the smoke fine-tune again")
    verify.add_argument("--model", metavar="NAME", help="use a real model: a Hub name or a folder")
    verify.add_argument(
        "--timeout", type=seconds, metavar="SECONDS", help="how long one check may stay silent"
    )
    bench = command("bench", "bench:bench", "verify, time training here, and write a record to send in")
    bench.add_argument("-o", "--output", type=Path, metavar="FILE", help="by default, one named by the time")
    for each in (verify, bench):
        each.add_argument("--python", type=Path, metavar="PATH", help="use another environment, unchanged")
        each.add_argument(
            "--backend",
            type=str.lower,
            choices=("rocm", "cuda", "xpu", "mps", "cpu"),
            help="with --python: the device to expect",
        )
        _json(each)

    train = command("train", "train:train", "fine-tune a model on your own data")
    if chosen == "train":  # its flags come from a dataclass, which no other command should wait for
        from trainready.cli.train_flags import add_flags, nearest_flag

        _json(train)
        add_flags(train)
        train.nearest_flag = nearest_flag

    for name, summary in (
        ("export", "write a run as an adapter, a merged model or a GGUF file"),
        ("chat", "talk to a run or a GGUF model in the terminal"),
        ("serve", "serve a model through OpenAI's and Anthropic's APIs"),
        ("start", "launch a coding agent against a model of yours"),
        ("studio", "do the whole job in a browser"),
    ):
        sub = command(name, f"{name}:{name}", summary)
        if chosen == name:
            import_module(f"trainready.cli.{name}").add_flags(sub)

    doctor = command("doctor", "doctor:doctor", "find what is wrong with the machine or the environment")
    doctor.add_argument("--fix", action="store_true", help="repair what can be repaired, and verify")
    _yes(doctor)
    doctor.add_argument("--deep", action="store_true", help="also hash the files, try imports and fine-tune")
    doctor.add_argument("--python", type=Path, metavar="PATH", help="examine another environment")
    doctor.add_argument("--report", type=Path, metavar="FILE", help="write an anonymous bug report")
    _machine(doctor)
    _json(doctor)

    for name, summary in (
        ("add", "add packages, with torch held"),
        ("remove", "remove packages that you added"),
    ):
        packages = command(name, f"packages:{name}", summary)
        packages.add_argument("packages", nargs="+", metavar="PACKAGE")
        _json(packages)

    run = command("run", "use:run", "run a command in the environment")
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")

    env = command("env", "use:env", "print the environment's variables, for a shell to evaluate")
    env.add_argument(
        "--shell", choices=("sh", "fish", "powershell", "cmd"), help="by default, the one in use"
    )
    _json(env)

    _json(command("snapshot", "inspect:snapshot", "print the raw evidence of this machine, as JSON"))

    detect = command("detect", "inspect:detect", "show the system, the CPU and the GPUs")
    _machine(detect)
    _json(detect)

    plan = command("plan", "inspect:plan", "show what would be installed, and why")
    _other_machine(plan)
    plan.add_argument("--offline", action="store_true", help="do not check the plan against the indexes")
    plan.add_argument("--explain", action="store_true", help="show every build, and why each was rejected")
    either = plan.add_mutually_exclusive_group()
    _json(either)
    either.add_argument("--format", choices=("dockerfile", "pyproject"), help="write it for another tool")
    _request(plan)
    _llama(plan)

    lock = command("lock", "offline:lock", "write the environment's exact files as a standard pylock.toml")
    lock.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("pylock.toml"),
        metavar="FILE",
        help="by default pylock.toml",
    )
    bundle = command("bundle", "offline:bundle", "gather all that an install with no network needs")
    where = bundle.add_mutually_exclusive_group()
    where.add_argument(
        "path", nargs="?", type=Path, metavar="PATH", help="a new folder, or a .tar, .tar.gz or .zip file"
    )
    where.add_argument(
        "-o", "--output", type=Path, metavar="PATH", help="the same; by default trainready-bundle"
    )
    for each in (lock, bundle):
        _other_machine(each)
        each.add_argument("--python", type=python_minor, metavar="3.N", help="the Python that it is for")
        _yes(each)
        _json(each)
        _request(each)
    _llama(bundle)

    matrix = command("matrix", "matrix:matrix", "show how far each kind of machine has been proven")
    matrix.add_argument("--offline", action="store_true", help="do not lock the rows against the indexes")
    matrix.add_argument("--check", action="store_true", help="fail if a row has lost a level")
    matrix.add_argument("--profile", action="append", metavar="NAME", help="only its rows, as base or vllm")
    matrix.add_argument("--evidence", type=Path, metavar="DIR", help="the folder of evidence records")
    either = matrix.add_mutually_exclusive_group()
    _json(either)
    either.add_argument("--format", default="table", choices=("table", "json", "markdown", "junit", "github"))

    _json(command("list", "generations:list_generations", "list the installed environments"))

    rollback = command(
        "rollback", "generations:rollback", "go back to the environment that was active before"
    )
    rollback.add_argument("number", nargs="?", type=int, help="or to this one")
    _json(rollback)

    clean = command("clean", "generations:clean", "free the space that no kept environment needs")
    clean.add_argument("--all", action="store_true", help="also the previous environment, and all downloads")
    _yes(clean)
    _json(clean)

    _yes(command("uninstall", "generations:uninstall", "remove all that trainready installed"))
    return parser
