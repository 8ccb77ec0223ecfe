"""Tracks the candidates that one install has tried without success, and explains the outcome."""

from __future__ import annotations

from trainready.core.errors import BuildFault, Hint, TrainreadyError
from trainready.core.text import some
from trainready.env.build.context import MAX_FAILED_LOCKS
from trainready.packages.lock.locker import NotOffered
from trainready.resolve.plan import Candidate, Rejection

MAX_DOWNLOADS = 3  # builds downloaded in one install; each can be gigabytes


class FailedCandidates:
    def __init__(self) -> None:
        self.faults: list[tuple[Candidate, BuildFault]] = []
        self.downloaded: set[str] = set()  # torch versions

    def add(self, candidate: Candidate, fault: BuildFault) -> None:
        self.faults.append((candidate, fault))

    def rejections(self) -> list[Rejection]:
        return [Rejection(each.build, each.version, fault.message) for each, fault in self.faults]

    def should_give_up(self) -> bool:
        """Whether so many candidates have failed that the cause is unlikely to be the build."""
        failed_locks = len(self._attempted()) - len(self.downloaded)
        return len(self.downloaded) >= MAX_DOWNLOADS or failed_locks >= MAX_FAILED_LOCKS

    def unavailable_lines(self) -> list[str]:
        """Returns one line for each reason why builds could not even be attempted."""
        by_reason: dict[str, list[str]] = {}
        for candidate, fault in self.faults:
            if isinstance(fault, NotOffered):
                by_reason.setdefault(fault.message, []).append(candidate.version)
        return [f"torch {some(versions)}: {reason}" for reason, versions in by_reason.items()]

    def error(self, backend: str, network_failure: TrainreadyError | None) -> TrainreadyError:
        """Returns the error for an install in which no candidate worked."""
        attempted = self._attempted()
        if not attempted:
            return self._none_available(backend, network_failure)
        best, fault = attempted[0]
        others = [f"{candidate.title}: {other.message}" for candidate, other in attempted[1:]]
        details = "\n".join([fault.details, *others, *self.unavailable_lines()]).strip()
        message = f"no {backend} build worked. {best.title}: {fault.message}"
        return TrainreadyError(message, details=details, hint=fault.advice)

    def _attempted(self) -> list[tuple[Candidate, BuildFault]]:
        return [(each, fault) for each, fault in self.faults if not isinstance(fault, NotOffered)]

    def _none_available(self, backend: str, network_failure: TrainreadyError | None) -> TrainreadyError:
        cause = "no source has any of them"
        hint: Hint = "pass --force"
        if network_failure:
            cause, hint = network_failure.message, network_failure.advice
        elif self.faults:
            hint = self.faults[0][1].advice
        message = f"no {backend} build of torch is available: {cause}"
        return TrainreadyError(message, details="\n".join(self.unavailable_lines()), hint=hint)
