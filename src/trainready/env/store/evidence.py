"""The outcome of one smoke fine-tune. docs/reference/json-and-files.md lists the fields."""

from __future__ import annotations

from msgspec import Struct

from trainready.core.findings import Finding
from trainready.resolve.plan import FEATURE_COSTS, FEATURE_NAMES
from trainready_runtime.core.protocol import Blame, Device, Feature, Status

NEEDED_BY = {"gguf_export": "`export`, `chat` and `serve` depend", "generation": "`--method grpo` depends"}


class Check(Struct, frozen=True):
    name: str
    status: Status
    error: float | None = None
    tolerance: float | None = None
    detail: str = ""


class Timing(Struct, frozen=True, omit_defaults=True):
    seconds: float  # of a step
    peak_memory_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    plan: str = ""
    path: str = ""  # what computed, as the trials chose
    notices: tuple[str, ...] = ()


class Benchmark(Struct, frozen=True):
    shape: str
    rows: int
    tokens: int  # in each row
    contenders: dict[str, Timing]


class Trial(Struct, frozen=True, kw_only=True):
    """A profile's check."""

    name: str
    passed: bool
    detail: str = ""
    blame: Blame | None = None
    cause: str = ""
    hint: str = ""
    device: Device
    device_name: str | None = None
    arch: str | None = None
    os: str
    host_arch: str
    versions: dict[str, str] = {}
    created: str
    seconds: float


class Evidence(Struct, frozen=True, kw_only=True):
    passed: bool
    device: Device
    device_name: str | None = None
    arch: str | None = None
    os: str
    host_arch: str = ""
    versions: dict[str, str] = {}
    model: str | None = None
    model_revision: str | None = None
    dtype: str | None = None
    attention: str | None = None
    kernels: str | None = None
    checks: tuple[Check, ...]
    switched_off: dict[Feature, str] = {}
    losses: tuple[float | None, ...] = ()
    tokens_per_second: float | None = None
    peak_memory_bytes: int | None = None
    benchmark: Benchmark | None = None
    blame: Blame | None = None
    cause: str = ""
    hint: str = ""
    command: str
    created: str
    seconds: float
    profiles: tuple[Trial, ...] = ()  # `passed` is about the rest, which works without them

    @property
    def failed_profiles(self) -> list[Trial]:
        return [trial for trial in self.profiles if not trial.passed]

    @property
    def failed_checks(self) -> list[Check]:
        """If the fine-tune `passed`, these are checks that training does without, such as `gguf_export`."""
        return [check for check in self.checks if check.status == "failed"]

    @property
    def fully_passed(self) -> bool:
        return self.passed and not self.failed_checks and not self.failed_profiles

    def findings(self) -> list[Finding]:
        failures = [
            Finding(
                "check-failed",
                "error",
                f"training works, but the check `{check.name}` failed: {check.detail}",
                f"{NEEDED_BY.get(check.name, 'other commands depend')} on it. "
                "Report it (`doctor --report`) if it outlasts",
                "trainready doctor --deep --fix",
            )
            for check in (self.failed_checks if self.passed else ())
        ]
        failures += [
            Finding(
                "profile-failed",
                "error",
                f"{trial.name} failed its check: {trial.cause}",
                f"{trial.hint or 'the log has its output'}; `--without {trial.name}` removes it. Then",
                "trainready verify",
            )
            for trial in self.failed_profiles
        ]
        return failures + [
            Finding(
                "part-switched-off",
                "warning",
                f"{FEATURE_NAMES[part]} is switched off: {why}. Without it, {FEATURE_COSTS[part]}",
                "mend that cause, then get it back with",
                "trainready verify",
            )
            for part, why in self.switched_off.items()
        ]
