"""The endpoints that studio's page calls, in one module for each view.

Routes go by method name: `get_run_loss` answers GET /api/run/loss, and `post_train` POST /api/train.
A method's parameters come from the query or the JSON body.
"""

from __future__ import annotations

from collections.abc import Callable

from trainready.studio.api.chat import ChatApi
from trainready.studio.api.machine import MachineApi
from trainready.studio.api.runs import RunsApi
from trainready.studio.api.services import Services
from trainready.studio.api.tools import ToolsApi
from trainready.studio.api.train import TrainApi


def routes(services: Services) -> list[tuple[str, str, Callable[..., object]]]:
    """Returns the verb, the path and the function of every endpoint."""
    views = (
        MachineApi(services),
        TrainApi(services),
        RunsApi(services),
        ChatApi(services),
        ToolsApi(services),
    )
    found = []
    for view in views:
        for name in dir(view):
            verb, _, path = name.partition("_")
            if verb in ("get", "post"):
                found.append((verb, f"/api/{path.replace('_', '/')}", getattr(view, name)))
    return found
