"""Notices that the runtime has stopped making progress."""

from __future__ import annotations

import time
from collections.abc import Callable

SECONDS = 600
_SLOWER_THAN_USUAL = 3


class Silence:
    """Produces a warning once a silence is long, and again each time it doubles.

    The work is never stopped for it, since one step of a large model on a CPU can exceed any limit.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._heard_at = clock()
        self._usual_limit: float = SECONDS
        self._limit: float = SECONDS

    def heard(self) -> None:
        """Records a sign of progress. A pause that the work came back from raises the limit."""
        now = self._clock()
        self._usual_limit = max(self._usual_limit, _SLOWER_THAN_USUAL * (now - self._heard_at))
        self._heard_at, self._limit = now, self._usual_limit

    def warning(self, work: str) -> str | None:
        """Returns a warning if one is due. `work` names what is silent, such as `training`."""
        seconds = self._clock() - self._heard_at
        if seconds < self._limit:
            return None
        self._limit = 2 * seconds
        return (
            f"{work} has made no progress for {seconds / 60:.0f} min and may be hung; "
            "if so, stop it with Ctrl-C and run `trainready doctor --deep`"
        )
