"""Imports torch and the other libraries one by one, so that a failure names the library at fault."""

from __future__ import annotations

import gc
import importlib
import os
import platform
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.core.protocol import Device, Feature

# transformers and torch import these if they are installed. That takes seconds, and training needs none.
_UNUSED = ("sklearn", "scipy", "torchaudio")
_HIDDEN = (
    *_UNUSED,
    "kernels",  # fetches code from the Hub
    "triton",  # these three only until their own checks, so that they cannot break other imports
    "bitsandbytes",
    "torchvision",
)


def hide(package: str) -> None:
    """Makes a package look absent to the libraries that import whatever they find installed."""
    for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
        del sys.modules[name]
    sys.modules[package] = cast(Any, None)


def is_plain_linux() -> bool:
    """Returns False under WSL, where the GPU's memory is managed by Windows."""
    return sys.platform == "linux" and "microsoft" not in platform.release().lower()


def import_for_training(
    device: Device, disabled: Collection[Feature], *, unified: bool, external_code: bool = False
) -> None:
    """Sets the variables that the libraries read at import, then imports them.

    `external_code` is a model's own code or a user's reward, which may need the packages that are hidden.
    """
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # bitsandbytes would compile its CPU operations, which is slow
    user_configured = any(name.startswith("PYTORCH_") and name.endswith("ALLOC_CONF") for name in os.environ)
    if device == "cuda" and is_plain_linux() and not (user_configured or unified):
        # Batches of mixed lengths would fragment the default allocator's pool.
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if device == "cpu":
        # oneDNN and PyTorch each keep code for 1,024 matmul shapes. Experts fill that, with about 0.75 GiB.
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "256")
    import_torch()
    if external_code:
        for package in _UNUSED:
            del sys.modules[package]
    if "triton" not in disabled and (external_code or device not in ("cpu", "mps")):
        import_optional("triton")
    if "four_bit" not in disabled:
        import_optional("bitsandbytes")
    import_torchvision_if_working()
    import_model_libraries()


def import_torch() -> None:
    os.environ["USE_HUB_KERNELS"] = "0"  # or each `from_pretrained` asks for the hidden `kernels`
    for package in _HIDDEN:
        hide(package)
    _import("torch")


def import_torchvision_if_working() -> None:
    """Call this before transformers is imported, which looks only once. Some image processors need it."""
    with suppress(Failure):
        import_optional("torchvision")


def import_model_libraries() -> None:
    _import("transformers.models.llama.modeling_llama")  # the top-level package imports lazily
    _import("peft")
    logging = importlib.import_module("transformers.utils.logging")
    logging.set_verbosity_error()
    logging.disable_progress_bar()


@contextmanager
def without_transformers_bars() -> Iterator[None]:
    """Hides transformers' progress bars for a while, in a process that is the user's."""
    logging = importlib.import_module("transformers.utils.logging")
    previous = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


def import_optional(package: str) -> None:
    """Imports a hidden package. If that fails, it is hidden again."""
    if sys.modules.get(package, sys) is None:
        del sys.modules[package]
    try:
        _import(package)
    except Failure:
        hide(package)
        raise


def versions() -> dict[str, str]:
    """Returns the versions of the libraries that have been imported so far."""
    found = {"python": platform.python_version()}
    for package in "torch", "triton", "transformers", "peft", "bitsandbytes", "torchvision":
        if version := getattr(sys.modules.get(package), "__version__", None):
            found[package] = str(version)
    for toolkit in "cuda", "hip":
        if version := getattr(sys.modules.get("torch.version"), toolkit, None):
            found[toolkit] = str(version)
    return found


def _import(module: str) -> None:
    package = module.partition(".")[0]
    try:
        with _gc_paused():
            importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise Failure(f"{package} is not installed") from None
        raise Failure(f"{package} cannot be imported: {describe(error)}") from error


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pauses garbage collection, which would spend seconds on the millions of objects that imports create."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
