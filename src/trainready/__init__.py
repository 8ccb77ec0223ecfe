"""Fine-tunes language models. docs/reference/python-api.md describes the names below.

The rest of this package is the manager, which is the `trainready` command and never imports torch. Importing
the package itself loads nothing else: each name is imported when it is first used.
"""

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from trainready.api.acceleration import accelerate, restore
    from trainready.api.callback import Callback
    from trainready.api.evaluating import evaluate
    from trainready.api.finetuning import finetune
    from trainready.api.result import Result
    from trainready.core.errors import TrainreadyError

__version__ = "0.1.0"
__all__ = ["Callback", "Result", "TrainreadyError", "accelerate", "evaluate", "finetune", "restore"]

_MODULES = {
    "Callback": "api.callback",
    "Result": "api.result",
    "TrainreadyError": "core.errors",
    "accelerate": "api.acceleration",
    "evaluate": "api.evaluating",
    "finetune": "api.finetuning",
    "restore": "api.acceleration",
}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'trainready' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"trainready.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
