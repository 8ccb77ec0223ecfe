"""Drops the user's unreachable sources with a warning, as pip does. uv would stop at the first."""

from __future__ import annotations

from msgspec.structs import replace

from trainready.core.errors import Unreachable
from trainready.core.reporter import Reporter
from trainready.packages.sources.listing import Listings
from trainready.packages.sources.network import local_path
from trainready.packages.sources.settings import IndexSettings, Source

UNNAMED = "the default index"  # its key among the failures, where only uv knows its address


class Reachability:
    def __init__(self, listings: Listings, reporter: Reporter) -> None:
        self.listings, self.reporter = listings, reporter
        self._warned: set[str] = set()

    def settings(self) -> IndexSettings:
        """Returns the user's settings without the sources that do not answer."""
        settings = self.listings.settings
        alive = [source for source in settings.user_sources if self._answers(source)]
        extras = tuple(url for url in settings.extra_indexes if Source(url) in alive)
        wheelhouses = tuple(source.url for source in alive if source.flat)
        settings = replace(settings, extra_indexes=extras, wheelhouses=wheelhouses)
        if not self.default_failure():
            return settings
        # Never fall back from the user's mirror to uv's default index: the mirror may be a policy.
        last = extras[-1] if extras else None
        return replace(settings, default_index=last, extra_indexes=extras[:-1], no_index=not extras)

    def default_failure(self) -> Unreachable | None:
        named = self.listings.settings.default_index
        return self.listings.failure_of(named) if named else self.listings.failures.get(UNNAMED)

    def lose_default(self, failure: Unreachable) -> None:
        """Records that uv could not reach its own default index."""
        self.listings.failures[UNNAMED] = failure
        self._warn_once(failure.message)

    def _answers(self, source: Source) -> bool:
        if (path := local_path(source.url)) and not path.exists():
            self._warn_once(f"{path} does not exist")
            return False
        self.listings.offered(source, "torch")
        if failure := self.listings.failure_of(source.url):
            self._warn_once(failure.message)
            return False
        return not (source.flat and self.listings.is_empty(source))

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            self.reporter.warn(f"{problem}; going on without that source")
