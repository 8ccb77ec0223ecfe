"""Checks that torchvision was compiled for the installed torch. This module imports without torch."""

from __future__ import annotations

import importlib
import importlib.metadata

from trainready_runtime.core import imports
from trainready_runtime.core.errors import Failure
from trainready_runtime.verify.grading import Skip


def check_torchvision() -> None:
    """Imports torchvision and runs one of its compiled operations, which no other torch can load."""
    import torch

    if not any(importlib.metadata.distributions(name="torchvision")):
        raise Skip("it is not installed, and only some vision models need it")
    imports.import_optional("torchvision")
    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
    scores = torch.tensor([0.5, 0.9, 0.7])
    kept = importlib.import_module("torchvision.ops").nms(boxes, scores, 0.5).tolist()
    if kept != [1, 2]:
        raise Failure(f"torchvision's `nms` kept the boxes {kept}, where [1, 2] is right")
