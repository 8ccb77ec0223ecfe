"""Which of the user's sources answer. uv stops at one that does not, where pip would warn and go on."""

from __future__ import annotations

from msgspec.structs import replace

from trainready.core.errors import Unreachable
from trainready.core.reporter import Reporter
from trainready.packages.sources.listing import Listings
from trainready.packages.sources.network import local_path
from trainready.packages.sources.settings import IndexSettings, Source

UNNAMED = "the default index"  # its key among the failures, where only uv knows its address


class Reach:
    def __init__(self, listings: Listings, reporter: Reporter) -> None:
        self.listings, self.reporter = listings, reporter
        self._told: set[str] = set()

    def settings(self) -> IndexSettings:
        settings = self.listings.settings
        alive = [source for source in settings.user_sources if self._answers(source)]
        extras = tuple(url for url in settings.extra_indexes if Source(url) in alive)
        wheelhouses = tuple(source.url for source in alive if source.flat)
        settings = replace(settings, extra_indexes=extras, wheelhouses=wheelhouses)
        if not self.default_failure():
            return settings
        # Never uv's own default in place of the user's mirror: they may have their reasons.
        last = extras[-1] if extras else None
        return replace(settings, default_index=last, extra_indexes=extras[:-1], no_index=not extras)

    def default_failure(self) -> Unreachable | None:
        named = self.listings.settings.default_index
        return self.listings.failure_of(named) if named else self.listings.failures.get(UNNAMED)

    def lose_default(self, failure: Unreachable) -> None:
        self.listings.failures[UNNAMED] = failure
        self._tell(failure.message)

    def _answers(self, source: Source) -> bool:
        if (path := local_path(source.url)) and not path.exists():
            return self._tell(f"{path} does not exist")
        self.listings.offered(source, "torch")
        if failure := self.listings.failure_of(source.url):
            return self._tell(failure.message)
        return not (source.flat and self.listings.is_empty(source))

    def _tell(self, problem: str) -> bool:
        if problem not in self._told:
            self._told.add(problem)
            self.reporter.warn(f"{problem}; going on without that source")
        return False
