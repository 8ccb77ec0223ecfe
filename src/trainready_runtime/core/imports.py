"""Importing the libraries so that each one's failure is its own."""

from __future__ import annotations

import gc
import importlib
import os
import platform
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, cast

from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.core.protocol import Device, Feature

# What transformers and torch would import on the side, if it is installed.
_NEEDLESS = (
    "sklearn",
    "scipy",
    "torchvision",
    "torchaudio",
)  # they take seconds, and have no part in training
_KEPT_OUT = (
    *_NEEDLESS,
    "kernels",  # fetches code from the Hub
    "triton",  # these two until their own checks, so that nothing else falls with them
    "bitsandbytes",
)


def hide(package: str) -> None:
    """Make a package look absent to the libraries that import whatever they find installed."""
    for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
        del sys.modules[name]
    sys.modules[package] = cast(Any, None)


def import_for_training(
    device: Device, disabled: Collection[Feature], *, unified: bool, foreign_code: bool = False
) -> None:
    """The libraries read these variables once, as they are imported."""
    os.environ["TORCHDYNAMO_DISABLE"] = (
        "1"  # bitsandbytes would spend a compiler's time on its CPU operations
    )
    chosen = any(name.startswith("PYTORCH_") and name.endswith("ALLOC_CONF") for name in os.environ)
    plain_linux = sys.platform == "linux" and "microsoft" not in platform.release().lower()
    if device == "cuda" and plain_linux and not (chosen or unified):
        # Batches of mixed lengths would fragment the usual pool.
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    import_torch()
    for package in _NEEDLESS if foreign_code else ():  # a model's own code or a reward may want them
        del sys.modules[package]
    if "triton" not in disabled and (foreign_code or device not in ("cpu", "mps")):
        import_optional("triton")
    if "four_bit" not in disabled:
        import_optional("bitsandbytes")
    import_model_libraries()


def import_torch() -> None:
    os.environ["USE_HUB_KERNELS"] = "0"  # or each `from_pretrained` asks for the hidden `kernels`
    for package in _KEPT_OUT:
        hide(package)
    _import("torch")


def import_model_libraries() -> None:
    _import("transformers.models.llama.modeling_llama")  # its top level is lazy, and proves little
    _import("peft")
    logging = importlib.import_module("transformers.utils.logging")
    logging.set_verbosity_error()
    logging.disable_progress_bar()


def import_optional(package: str) -> None:
    if sys.modules.get(package, sys) is None:
        del sys.modules[package]
    try:
        _import(package)
    except Failure:
        hide(package)
        raise


def versions() -> dict[str, str]:
    """Of what has been imported so far."""
    found = {"python": platform.python_version()}
    for package in "torch", "triton", "transformers", "peft", "bitsandbytes":
        if version := getattr(sys.modules.get(package), "__version__", None):
            found[package] = str(version)
    for toolkit in "cuda", "hip":
        if version := getattr(sys.modules.get("torch.version"), toolkit, None):
            found[toolkit] = str(version)
    return found


def _import(module: str) -> None:
    package = module.partition(".")[0]
    try:
        with _collector_paused():
            importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise Failure(f"{package} is not installed") from None
        raise Failure(f"{package} cannot be imported: {describe(error)}") from error


@contextmanager
def _collector_paused() -> Iterator[None]:
    """These imports make millions of objects that all stay, and searching them for garbage takes seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
