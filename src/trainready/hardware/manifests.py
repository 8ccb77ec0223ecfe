"""Loads and validates the facts in `manifests/`. docs/reference/manifests.md explains the fields."""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import tomli
from msgspec import Meta, Struct

from trainready.core.errors import BadInput
from trainready.core.versions import numbers, within
from trainready.hardware.machine import Backend, Vendor
from trainready_runtime.core.protocol import Feature

Version = Annotated[str, Meta(pattern=r"^\d+(\.\d+)*$")]
Bound = Annotated[str, Meta(pattern=r"^(\d+(\.\d+)*)?$")]
Range = tuple[Bound, Bound]
ANY = ("", "")
Patterns = tuple[str, ...]
Platform = Literal["linux-x86_64", "linux-aarch64", "windows-x86_64", "windows-aarch64", "macos-aarch64"]
Os = Literal["linux", "wsl", "windows", "macos"]
LlamaBackend = Literal["rocm", "cuda", "metal", "sycl", "vulkan", "cpu"]
Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}$")]
Name = Annotated[str, Meta(pattern=r"^\w[\w.-]*$")]  # safe as a folder's name
Url = Annotated[str, Meta(pattern=r"^(https?|file)://")]
# Importing `packaging` to validate these would slow every command.
REQUIREMENT = r"[A-Za-z0-9][\w.-]*(\[[\w.,-]*\])?((==|>=|<=|!=|~=|<|>)\d[\w.+*]*(,(?=.)|\Z))*"

FORMAT = 1
MAX_BYTES = 4 * 2**20
RANGE_FIELDS = ("python", "runtime", "torch", "triton", "versions")


class Row(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    id: str
    status: Literal["confirmed", "reported", "inferred"]
    source: Annotated[str, Meta(min_length=1)]
    checked: date


class Chip(Row, frozen=True, kw_only=True):
    vendor: Vendor
    arch: Annotated[str, Meta(pattern=r"^(gfx\d{1,2}[0-9a-f]{2}|sm_\d{2,3}|xe[\w-]+)$")] | None = None
    integrated: bool = False
    legacy: bool = False
    devices: dict[str, str] = {}
    names: tuple[str, ...] = ()  # of the products, for `--for`
    processor: Literal["x86_64", "aarch64"] | None = None  # of products that come with their own CPU


class Release(Row, frozen=True, kw_only=True):
    id: Version
    python: Range
    triton: Annotated[str, Meta(pattern=r"^\d+\.\d+$")]
    torchvision: tuple[Version, ...] = ()  # the releases that load beside it, its own first
    macos: Version


class Build(Row, frozen=True, kw_only=True):
    backend: Backend
    runtime: Version | None = None
    hip: Version | None = None
    label: str = ""
    index: Url
    torch: Range
    python: Range = ANY
    triton: Annotated[str, Meta(pattern=r"^\d+\.\d+$")] | None = None
    glibc: Version = "2.28"
    platforms: tuple[Platform, ...]
    default_index: dict[Platform, Range] = {}
    targets: tuple[Annotated[str, Meta(pattern=r"^(gfx\w+|(sm|compute)_\d+|xe[\w-]+|apple)$")], ...] = ()
    device_package: str | None = None
    device_mb: dict[str, int] = {}
    own_packages: Patterns = ()
    wsl_bridge: str | None = None
    download_mb: int

    @property
    def per_device(self) -> bool:
        return self.device_package is not None


class Stack(Row, frozen=True, kw_only=True):
    packages: tuple[str, ...]
    optional: tuple[str, ...] = ()
    bitsandbytes: str
    pythons: tuple[Version, ...]
    bad_pythons: tuple[Version, ...]
    download_mb: int


class Tested(Row, frozen=True, kw_only=True):
    python: Range
    packages: tuple[Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9-]*==\d[\w.]*\Z")], ...]

    @property
    def versions(self) -> dict[str, str]:
        return dict(line.split("==") for line in self.packages)


class Triton(Row, frozen=True, kw_only=True):
    platforms: tuple[Platform, ...]
    backends: tuple[Backend, ...]
    package: str | None = None
    versions: Range = ANY
    optional: bool = False  # an index may lack it, and the install then goes on without Triton
    download_mb: int


class Bitsandbytes(Row, frozen=True, kw_only=True):
    platforms: tuple[Platform, ...]
    backends: tuple[Backend, ...]
    runtime: Range = ANY
    archs: Patterns = ("*",)
    system: Bound = ""


class Driver(Row, frozen=True, kw_only=True):
    backend: Backend = "cuda"
    systems: tuple[Os, ...] = ()
    archs: Patterns = ("*",)
    runtime: Range = ANY
    linux: Bound = ""
    windows: Bound = ""
    jetson: Bound = ""  # the release of Jetson Linux, which holds the driver
    last: Bound = ""  # the last driver series that supports these GPUs
    known_as: str | None = None
    jetpack: Bound = ""  # the release that a Jetson is flashed with to meet the floor
    advisory: bool = False
    severity: Literal["info", "warning"] = "info"  # of an advisory floor


class Kernel(Row, frozen=True, kw_only=True):
    archs: Patterns
    minimum: Version
    ubuntu_backports: tuple[Annotated[str, Meta(pattern=r"^[\d.]+-\d+(-[a-z-]+)?$")], ...] = ()


class ExactArch(Row, frozen=True, kw_only=True):
    archs: Patterns
    runtime: Range = ANY


class Sibling(Row, frozen=True, kw_only=True):
    id: Annotated[str, Meta(pattern=r"^gfx\d{1,2}[0-9a-f]{2}$")]
    archs: Patterns


class Quirk(Row, frozen=True, kw_only=True):
    archs: Patterns = ()
    systems: tuple[Os, ...] = ()
    builds: Patterns = ("*",)
    runtime: Range = ANY
    torch: Range = ANY
    triton: Range = ANY
    reject: bool = False
    caution: bool = False
    disable: tuple[Feature, ...] = ()
    env: dict[str, str] = {}
    packages: tuple[str, ...] = ()
    reason: str


class Recipe(Row, frozen=True, kw_only=True):
    package: Annotated[str, Meta(pattern=r"^[a-z0-9-]+$")]
    gives: Feature | None = None
    origin: Annotated[str, Meta(pattern=r"^\S+$")]
    sha256: Sha256 | None = None
    systems: tuple[Os, ...]
    backend: Backend
    archs: Patterns = ("*",)
    runtime: Range = ANY
    torch: Range = ANY
    tools: tuple[str, ...]
    build_packages: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    env: dict[str, str] = {}
    job_mb: Annotated[int, Meta(gt=0)]
    tried: bool = False

    def __post_init__(self) -> None:
        if not self.sha256 and not re.fullmatch(r"git\+.*@[0-9a-f]{40}", self.origin):
            raise ValueError("a recipe's origin needs a `sha256`, or must be a git URL with a full commit")


class Profile(Row, frozen=True, kw_only=True):
    """One way to install a profile. The first suitable row is used; packages are preferred to an image."""

    name: Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9-]{0,39}\Z")]
    backends: tuple[Backend, ...]
    systems: tuple[Os, ...] = ("linux", "wsl")
    processors: tuple[Literal["x86_64", "aarch64"], ...] = ("x86_64", "aarch64")
    archs: Patterns = ("*",)
    glibc: Bound = ""
    runtime: Range = ANY
    torch: Range = ANY
    python: Range = ANY
    needs: str = ""  # those limits in words, for a machine that is outside them
    alone: str = ""  # why it can never share the main environment
    packages: tuple[str, ...] = ()
    index: Url | None = None
    own_packages: Patterns = ()
    own_torch: bool = False  # its index is asked before the vendor's for torch and all that goes with it
    wheel: Url | None = None
    compiled: bool = False
    leave_out: tuple[Name, ...] = ()
    sdists: tuple[Name, ...] = ()
    env: dict[Annotated[str, Meta(pattern=r"^\w+\Z")], str] = {}
    check: Annotated[str, Meta(pattern=r"^([\w.]+:\w+)?\Z")] = ""
    image: Annotated[str, Meta(pattern=r"^\w\S*\Z")] | None = None
    arguments: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()
    keeps_folder: bool = False  # the image starts in a working folder of its own
    fp8: Patterns | None = None
    note: str = ""

    def __post_init__(self) -> None:
        installs = bool(self.packages or self.compiled)
        if installs == bool(self.image) or installs != bool(self.check):
            raise ValueError("a profile has either an `image`, or a `check` with `packages` or `compiled`")
        if bool(self.index) != bool(self.own_packages):
            raise ValueError("a profile's `index` and its `own_packages` go together")
        if self.own_torch and not (self.index and self.alone):
            raise ValueError("a profile with `own_torch` needs an `index`, and must stand `alone`")
        if odd := [line for line in self.packages if not re.fullmatch(REQUIREMENT, line)]:
            raise ValueError(f"{odd[0]!r} is not a package's name, with its extras and versions")


class Extension(Row, frozen=True, kw_only=True):
    modules: dict[str, Annotated[str, Meta(pattern=r"^[\w.]+$")]]


class BadPackage(Row, frozen=True, kw_only=True):
    package: str
    versions: Range
    backend: Backend | None = None
    torch: Range = ANY
    reason: str


class Firmware(Row, frozen=True, kw_only=True):
    archs: Patterns


class LlamaRelease(Row, frozen=True, kw_only=True):
    id: Name
    assets: str
    archive: str
    sha256: Sha256
    build_packages: tuple[str, ...]
    flags: tuple[str, ...] = ()


class LlamaAsset(Row, frozen=True, kw_only=True):
    id: Name
    backend: LlamaBackend
    platform: Platform
    file: str
    sha256: Sha256 | None = None
    download_mb: int
    floor: Bound = ""  # the minimum version of glibc or macOS
    runtime: Bound = ""
    targets: Patterns = ("*",)
    ptx_from: int | None = None
    borrows: Range | None = None  # it can use torch's libraries if they are of these runtimes
    system_runtime: Range | None = None  # likewise for the system's ROCm
    runtime_file: str | None = None
    runtime_sha256: Sha256 | None = None
    runtime_mb: int = 0


class LlamaRecipe(Row, frozen=True, kw_only=True):
    id: LlamaBackend
    systems: tuple[Os, ...]
    tools: tuple[str, ...]
    flags: tuple[str, ...] = ()
    env: dict[str, str] = {}
    job_mb: Annotated[int, Meta(gt=0)]


class Agent(Row, frozen=True, kw_only=True):
    install: str
    min_context: int


class Manifests(Struct, frozen=True, forbid_unknown_fields=True):
    chip: tuple[Chip, ...] = ()
    release: tuple[Release, ...] = ()
    build: tuple[Build, ...] = ()
    stack: tuple[Stack, ...] = ()
    tested: tuple[Tested, ...] = ()
    triton: tuple[Triton, ...] = ()
    bitsandbytes: tuple[Bitsandbytes, ...] = ()
    driver: tuple[Driver, ...] = ()
    kernel: tuple[Kernel, ...] = ()
    exact_arch: tuple[ExactArch, ...] = ()
    sibling: tuple[Sibling, ...] = ()
    quirk: tuple[Quirk, ...] = ()
    recipe: tuple[Recipe, ...] = ()
    profile: tuple[Profile, ...] = ()
    extension: tuple[Extension, ...] = ()
    bad_package: tuple[BadPackage, ...] = ()
    firmware: tuple[Firmware, ...] = ()
    llama: tuple[LlamaRelease, ...] = ()
    llama_asset: tuple[LlamaAsset, ...] = ()
    llama_recipe: tuple[LlamaRecipe, ...] = ()
    agent: tuple[Agent, ...] = ()

    @property
    def base(self) -> Stack:
        return next(stack for stack in self.stack if stack.id == "base")

    def tested_versions(self, python: str) -> dict[str, str]:
        return next((row.versions for row in self.tested if within(python, row.python)), {})

    def torchvisions(self, torch: str) -> tuple[str, ...]:
        """Returns the torchvision releases for a torch version, best first. Empty for an unknown torch."""
        return next((row.torchvision for row in self.release if numbers(row.id) == numbers(torch)), ())


def matches(name: str | None, patterns: Iterable[str]) -> bool:
    """Returns whether the name matches any of the shell-style patterns."""
    return any(pattern == "*" or fnmatchcase(name or "", pattern) for pattern in patterns)


def built_in_folder() -> Path:
    packaged = Path(__file__).parents[1] / "_manifests"
    return packaged if packaged.is_dir() else Path(__file__).parents[3] / "manifests"


def load_manifests(overlay: Path | None = None) -> Manifests:
    """Loads the built-in manifests, and then those in `overlay`.

    An overlay's row replaces the built-in row with the same table and id. A new row goes first in its table.
    """
    tables = _read_folder(built_in_folder())
    for name, rows in (_read_folder(overlay) if overlay else {}).items():
        added = {key: row for key, row in rows.items() if key not in tables[name]}
        tables[name] = added | tables[name] | rows
    return Manifests(**{name: tuple(rows.values()) for name, rows in tables.items()})  # type: ignore[arg-type]


def _read_folder(folder: Path) -> dict[str, dict[str, Row]]:
    files = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".toml")
    if not files:
        raise BadInput(f"{folder} holds no manifest (*.toml)", hint="correct or unset TRAINREADY_MANIFESTS")
    tables: dict[str, dict[str, Row]] = {name: {} for name in Manifests.__struct_fields__}
    for path in files:
        try:
            for name, rows in msgspec.structs.asdict(_read_file(path)).items():
                for row in rows:
                    _check_ranges(row)
                    if tables[name].setdefault(row.id, row) is not row:
                        raise ValueError(f"a second `{name}` row has the id {row.id}")
        except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
            hint = "correct or remove that file; docs/reference/manifests.md describes the rows"
            raise BadInput(f"the manifest {path} is not valid: {error}", hint=hint) from None
    return tables


def _check_ranges(row: Row) -> None:
    spans = [(name, getattr(row, name, None)) for name in RANGE_FIELDS]
    if isinstance(row, Build):
        spans += [("default_index", span) for span in row.default_index.values()]
    for name, span in spans:
        if isinstance(span, tuple) and all(span) and not within(span[0], ("", span[1])):
            raise ValueError(f"`{name}` of the row {row.id} runs backwards, from {span[0]} to {span[1]}")


def _read_file(path: Path) -> Manifests:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
    document = tomli.loads(path.read_text(encoding="utf-8-sig"))
    if (number := document.pop("format", FORMAT)) != FORMAT:
        raise ValueError(f"it has format {number}, and this release reads format {FORMAT}")
    return msgspec.convert(document, Manifests)
