"""How verification and export report to their caller."""

from __future__ import annotations

import math

from trainready_runtime.core.protocol import Event


def finite(number: float | None) -> float | None:
    """Returns None for NaN and infinity, which JSON cannot represent."""
    return number if number is not None and math.isfinite(number) else None


class Events:
    """Receives events. This base class drops them; a subclass overrides `send`."""

    def send(self, event: Event) -> None:
        pass

    def facts(self, **facts: object) -> None:
        self.send({"event": "facts", "facts": facts})

    def progress(self, message: str) -> None:
        self.send({"event": "progress", "message": message})

    def notice(self, message: str) -> None:
        self.send({"event": "notice", "message": message})
