"""Defines what `doctor` observes of an environment. Bug reports include it, so checks can be replayed."""

from __future__ import annotations

from msgspec import Struct

from trainready.env.inspect.contents import Build, Package
from trainready.env.inspect.integrity import Damage
from trainready.env.store.evidence import Evidence
from trainready.env.store.generation import Record
from trainready.llamacpp.store import Condition


class Interpreter(Struct, frozen=True):
    version: str
    site: str
    has_headers: bool
    user_site: str | None  # None if it is disabled
    is_isolated: bool  # a venv or a conda environment, and so not the system's own


class Stored(Struct, frozen=True, kw_only=True):
    """The state and the record that the home has for one of our environments."""

    number: int | None = None  # the one examined; None where nothing is installed
    is_active: bool = True  # else it only waits for verification
    state_fault: str | None = None
    record_fault: str | None = None
    record: Record | None = None
    locked: dict[str, str] = {}
    broken_links: tuple[str, ...] = ()
    lost_files: tuple[str, ...] = ()
    lacks_specimen: bool = False


class Named(Struct, frozen=True):
    """A summary of a named environment, for the examination of the main one."""

    name: str
    profiles: tuple[str, ...] = ()
    fault: str | None = None
    failed_checks: dict[str, str] = {}


class Surroundings(Struct, frozen=True, kw_only=True):
    """The parts of the user's shell and system that affect an environment."""

    module_shadows: tuple[str, ...] = ()
    library_shadows: tuple[str, ...] = ()
    python_home: str | None = None
    installer_variables: tuple[str, ...] = ()
    has_compiler: bool = True
    compiler_remedy: str | None = None  # on Windows, where it has none
    overrides: dict[str, str] = {}  # the user's values that override the plan's
    free_bytes: int | None = None
    stale_triton_cache: str | None = None
    firmware: str | None = None
    long_paths: bool | None = None  # Windows only, as is the next
    has_vc_runtime: bool | None = None


class Observation(Struct, frozen=True, kw_only=True):
    path: str
    stored: Stored | None = None  # None for an external environment
    is_deep: bool = False
    evidence: Evidence | None = None
    interpreter: Interpreter | None = None
    python_fault: str | None = None
    packages: tuple[Package, ...] = ()
    builds: dict[str, Build] = {}  # of torch and its siblings
    bitsandbytes_libraries: tuple[str, ...] = ()
    damage: Damage = Damage()
    surroundings: Surroundings = Surroundings()
    failed_imports: dict[str, str] = {}  # by package; tried only with `--deep`, or if not yet verified
    named: tuple[Named, ...] = ()
    llama: Condition | None = None  # None where it was left out, or is not ours to look at

    @property
    def versions(self) -> dict[str, str]:
        return {package.name: package.version for package in self.packages}
