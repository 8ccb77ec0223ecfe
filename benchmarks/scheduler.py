"""Lets slow peers compile in the background, and pauses every other process while a contender is timed."""

from __future__ import annotations

import shutil
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contender import Contender, ContenderFailed
from benchmarks.tables import AT_PEERS_PEAK, GIB, MODEL_GIB, TABLES, Json

DRAIN_SECONDS = 0.5  # for the work that paused processes have queued on the GPU


@dataclass(frozen=True)
class Turn:
    """One contender of one table."""

    table: str
    name: str
    backend: str

    @property
    def shape(self) -> str:
        return TABLES[self.table].shape

    @property
    def kind(self) -> str:
        return TABLES[self.table].contenders[self.name][0]

    @property
    def options(self) -> Json:
        return TABLES[self.table].contenders[self.name][1]

    @property
    def peer(self) -> Turn:
        """Returns the table's first turn, with which the others are compared."""
        return Turn(self.table, next(iter(TABLES[self.table].contenders)), self.backend)


class Scheduler:
    """Runs trainready's turns one at a time, while up to `peers` other trainers warm up.

    A random model is written when one of the folders has room for it, and deleted after its last turn.
    `own_options` are settings for all of trainready's turns, unless a table has its own.
    """

    def __init__(
        self,
        turns: list[Turn],
        folders: list[Path],
        peers: int,
        timeout: float,
        peer_python: str,
        own_options: Json,
    ) -> None:
        self.waiting, self.folder, self.peers, self.timeout = list(turns), folders[0], peers, timeout
        self.peer_python, self.own_options = peer_python, own_options
        self.active: dict[Future[Json], Turn] = {}
        self.results: dict[Turn, Json] = {}
        self.models: dict[str, Future[None]] = {}  # those on disk, or being written
        self.model_folders: dict[str, Path] = {}
        self.free_gib = {folder: shutil.disk_usage(folder).free / GIB for folder in folders}
        self.processes: set[Contender] = set()
        self.timing = threading.Lock()  # no process starts or ends while another is timed
        self.own_turn = threading.Lock()

    def run(self) -> Iterator[Turn]:
        """Yields each turn when its result is in `results`."""
        with ThreadPoolExecutor(2 * len(self.waiting)) as threads:
            try:
                while self.waiting or self.active:
                    self._start_what_can_start(threads)
                    for future in wait(self.active, return_when=FIRST_COMPLETED).done:
                        turn = self.active.pop(future)
                        self.results[turn] = future.result()
                        self._delete_if_unused(turn.shape)
                        yield turn
            finally:
                for contender in list(self.processes):
                    contender.kill()

    def _start_what_can_start(self, threads: ThreadPoolExecutor) -> None:
        for turn in list(self.waiting):
            if turn.shape not in self.models and (folder := self._folder_with_room(turn.shape)):
                self.model_folders[turn.shape] = folder / turn.shape
                self.free_gib[folder] -= MODEL_GIB[turn.shape]
                tables = {each.table for each in self.waiting if each.shape == turn.shape}
                self.models[turn.shape] = threads.submit(self._write_model, tables, turn.backend)
            if turn.shape in self.models and self._may_start(turn):
                self.waiting.remove(turn)
                self.active[threads.submit(self._take, turn)] = turn

    def _folder_with_room(self, shape: str) -> Path | None:
        roomy = next((folder for folder, gib in self.free_gib.items() if gib > MODEL_GIB[shape]), None)
        if not self.models:  # waiting would free nothing
            return roomy or self.folder
        return roomy if self.peers else None

    def _may_start(self, turn: Turn) -> bool:
        active = list(self.active.values())
        if not self.peers:
            return not active
        if turn.options == AT_PEERS_PEAK and turn.peer in (*self.waiting, *active):
            return False
        own = sum(each.kind == "ours" for each in active)
        if turn.kind == "ours":
            return own < 2  # the second only imports its libraries
        return len(active) - own < self.peers

    def _delete_if_unused(self, shape: str) -> None:
        if all(turn.shape != shape for turn in (*self.waiting, *self.active.values())):
            del self.models[shape]
            model = self.model_folders.pop(shape)
            shutil.rmtree(model, ignore_errors=True)
            self.free_gib[model.parent] += MODEL_GIB[shape]

    def _request(self, name: str) -> Json:
        table = TABLES[name]
        places = {"model": str(self.model_folders[table.shape]), "file": str(self.folder / f"{name}.jsonl")}
        return vars(table) | places | {"contenders": None}

    def _write_model(self, tables: set[str], backend: str) -> None:
        with self._process("make", backend, "make") as maker:
            try:
                maker.ask({"tables": [self._request(name) for name in tables]})
            except ContenderFailed as error:
                hint = "" if backend == "cpu" else "; without a GPU, ask for the table `cpu`"
                raise ContenderFailed(f"{str(error).strip()}; no model could be written{hint}") from None

    def _take(self, turn: Turn) -> Json:
        """Returns the contender's metrics, or under "failed" the end of its log."""
        options = turn.options
        if options == AT_PEERS_PEAK:
            options = {"max_memory": self.results.get(turn.peer, {}).get("peak_memory_bytes")}
            if not options["max_memory"]:
                return {"failed": "its peer gave no peak to keep within"}
        if turn.kind == "ours":
            options = self.own_options | options
        # Our first run on each shape starts with an empty Triton cache. The peers share theirs.
        cache = turn.shape if turn.kind == "ours" else "peers"
        try:
            with self._process(turn.kind, turn.backend, cache) as contender:
                if self.peers and turn.kind != "ours":  # so that its compiling does not slow our start
                    contender.lower_priority()
                self.models[turn.shape].result()
                with self.own_turn if turn.kind == "ours" else nullcontext():
                    return self._warm_up_and_time(contender, self._request(turn.table) | {"options": options})
        except ContenderFailed as error:
            return {"failed": str(error)}

    def _warm_up_and_time(self, contender: Contender, request: Json) -> Json:
        with contender.killed_after(self.timeout):
            start_up = contender.ask(request)["start_up"]
            with self._others_paused(contender):
                result = contender.ask({})
        return result | {"start_seconds": sum(contender.running_seconds(*span) for span in start_up)}

    @contextmanager
    def _others_paused(self, contender: Contender) -> Iterator[None]:
        with self.timing, ExitStack() as stack:
            for other in self.processes - {contender}:
                other.pause()
                stack.callback(other.resume)
            time.sleep(DRAIN_SECONDS)
            yield

    @contextmanager
    def _process(self, kind: str, backend: str, cache: str) -> Iterator[Contender]:
        # The peers' transformers writes the models too, since it may be the older one.
        python = sys.executable if kind in ("ours", "accelerate") else self.peer_python
        with self.timing:
            contender = Contender(python, kind, backend, self.folder / "triton" / cache)
            self.processes.add(contender)
        try:
            yield contender
        finally:
            contender.close()
            with self.timing:
                self.processes.remove(contender)
