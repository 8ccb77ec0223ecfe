"""The tools that locking and building share within one command."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from copy import copy

from msgspec.structs import replace

from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.env.verify.verification import Verifier, verify_generation
from trainready.hardware.machine import Machine
from trainready.packages.lock.locker import Locker
from trainready.packages.lock.lockfile import Lock
from trainready.packages.sources.download import Wheelhouse
from trainready.packages.sources.files import File
from trainready.packages.sources.listing import Listings
from trainready.packages.sources.network import open_client
from trainready.packages.sources.parallel_download import PARALLEL_DOWNLOADS, download_in_batches
from trainready.packages.sources.pythons import Pythons
from trainready.packages.sources.settings import IndexSettings, read_settings
from trainready.packages.sources.uv import Uv

MAX_FAILED_LOCKS = 6  # after this many, the cause is not a single build


class InstallContext:
    """Holds one command's uv, index client, locker and wheelhouse."""

    def __init__(
        self,
        home: Home,
        machine: Machine,
        reporter: Reporter,
        settings: IndexSettings | None = None,
        *,
        verifier: Verifier = verify_generation,
    ) -> None:
        self.home = home
        self.machine = machine
        self.reporter = reporter
        self.verifier = verifier
        self.settings = settings or read_settings()
        client = open_client(self.settings)
        self.uv = Uv(home, self.settings, reporter)
        self.listings = Listings(client, self.settings)
        self.locker = Locker(self.uv, self.listings, machine.system, home.scratch)
        self.pythons = Pythons(self.uv, machine.system, machine.cpu.translated)
        self.wheelhouse = Wheelhouse(home.wheelhouse, client)

    def under(self, name: str) -> InstallContext:
        """Returns the same tools, for a named environment."""
        other = copy(self)
        other.home = self.home.under(name)
        return other

    def sized(self, lock: Lock) -> Lock:
        """Returns the lock with the download size of each file."""
        with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            return replace(lock, files=tuple(pool.map(self.wheelhouse.with_size, lock.files)))

    def fetched(self, files: Sequence[File]) -> tuple[File, ...]:
        """Downloads files with distinct names, and returns them with their hashes."""
        with self.fetching(files) as batches:
            return tuple(file for batch in batches for file in batch)

    @contextmanager
    def fetching(self, files: Sequence[File]) -> Iterator[Iterator[list[File]]]:
        """Starts the downloads, and yields an iterator over batches of files as they arrive."""
        sizes = {file.filename: file.size for file in files if not self.wheelhouse.path_of(file).is_file()}
        with (
            self.reporter.transfers(sizes) as advance,
            closing(download_in_batches(self.wheelhouse, files, advance)) as batches,
        ):
            yield batches
