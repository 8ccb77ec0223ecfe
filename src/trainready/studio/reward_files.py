"""Lists the rewards to choose from. The user's files are parsed, and never run."""

from __future__ import annotations

import ast
import warnings
from pathlib import Path

from trainready.studio.allowed_folders import AllowedFolders
from trainready_runtime.train.objectives.rewards import BUILT_IN

MAX_FILES, MAX_BYTES = 500, 2**18  # so that a folder of other code stays quick


def rewards(scripts: list[Path], places: AllowedFolders) -> list[dict[str, str]]:
    """Returns each reward as `--reward` names it, with a line that describes it."""
    found = [{"name": name, "help": text} for name, text in BUILT_IN.items()]
    for script in scripts[:MAX_FILES]:
        for function in _reward_functions(script):
            summary = (ast.get_docstring(function) or "").partition("\n")[0][:200]
            found.append({"name": f"{places.short(script)}:{function.name}", "help": summary})
    return found


def _reward_functions(script: Path) -> list[ast.FunctionDef]:
    """Returns the script's public functions that take `completions`."""
    try:
        source = script.read_bytes() if script.stat().st_size <= MAX_BYTES else b""
        if b"completions" not in source:
            return []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as those about its escape sequences
            statements = ast.parse(source).body
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return [
        each
        for each in statements
        if isinstance(each, ast.FunctionDef) and not each.name.startswith("_")
        if any(argument.arg == "completions" for argument in (*each.args.args, *each.args.kwonlyargs))
    ]
