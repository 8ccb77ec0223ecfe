"""Tries imports, each in its own child process, because a mismatched binary can crash one silently."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from trainready.core import process

IMPORT_SECONDS = 180
MARKER = "the import came back"
# Importing NumPy beside the wrong torch only warns.
BASE_IMPORTS = {
    "numpy": "import torch; torch.from_numpy(torch.ones(2).numpy())",
    "transformers": "import transformers",
}


def _failure(python: Path, env: Mapping[str, str], statement: str) -> str | None:
    # Collecting garbage among torch's objects, and unloading them, would take a third of the time.
    script = f"import gc, os; gc.disable(); {statement}; print({MARKER!r}, flush=True); os._exit(0)"
    done = process.run([str(python), "-I", "-B", "-c", script], env=env, timeout=IMPORT_SECONDS)
    if done.timed_out:
        return f"it did not finish within {IMPORT_SECONDS} s"
    if MARKER in done.stdout:
        return None
    if done.status == 1 and done.last_line:
        return done.last_line[:300]
    return f"the process ended with status {done.status}"


def failed_imports(
    python: Path, env: Mapping[str, str], names: Collection[str], modules: Mapping[str, str]
) -> dict[str, str]:
    """Returns the error for each failed import: of torch, and of the `names` that have a known module."""
    known = BASE_IMPORTS | {name: f"import torch, {module}" for name, module in modules.items()}
    statements = {"torch": "import torch"} | {name: known[name] for name in names if name in known}
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(partial(_failure, python, env), statements.values())
    failures = {name: failure for name, failure in zip(statements, results, strict=True) if failure}
    if "torch" not in failures:
        return failures
    # The others fail with torch. It can do without NumPy, but not with a broken one.
    is_numpy_at_fault = not _failure(python, env, "import sys; sys.modules['numpy'] = None; import torch")
    return {"numpy" if is_numpy_at_fault else "torch": failures["torch"]}
