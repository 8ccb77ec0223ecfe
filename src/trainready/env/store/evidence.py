"""The stored result of a verification. docs/reference/json-and-files.md lists the fields."""

from __future__ import annotations

from msgspec import Struct

from trainready.core.errors import Command
from trainready.core.findings import Finding
from trainready.resolve.plan import FEATURE_COSTS, FEATURE_NAMES
from trainready_runtime.core.protocol import Blame, Device, Feature, Status

NEEDED_BY = {
    "gguf_export": "`export`, `chat` and `serve` depend",
    "generation": "`--method grpo` depends",
    "images": "training on images depends",
    "torchvision": "some vision models depend",
    "sliced_attention": "Gemma 2, Gemma 4 and gpt-oss depend",
}


class Check(Struct, frozen=True):
    """One check within a verification."""

    name: str
    status: Status
    error: float | None = None
    tolerance: float | None = None
    detail: str = ""


class Timing(Struct, frozen=True, omit_defaults=True):
    """The speed and memory of one contender in a benchmark."""

    seconds: float  # of a step
    peak_memory_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    plan: str = ""
    path: str = ""  # the backend and the kernels that autotuning chose
    notices: tuple[str, ...] = ()


class Benchmark(Struct, frozen=True):
    shape: str
    rows: int
    tokens: int  # in each row
    contenders: dict[str, Timing]


class ProfileCheck(Struct, frozen=True, kw_only=True):
    """The result of a profile's check."""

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
    """The result of one verification."""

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
    profiles: tuple[ProfileCheck, ...] = ()  # a failed profile does not affect `passed`

    @property
    def failed_profiles(self) -> list[ProfileCheck]:
        return [profile for profile in self.profiles if not profile.passed]

    @property
    def failed_checks(self) -> list[Check]:
        """The failed checks. If `passed` is true, training does not need them, as with `gguf_export`."""
        return [check for check in self.checks if check.status == "failed"]

    @property
    def fully_passed(self) -> bool:
        return self.passed and not self.failed_checks and not self.failed_profiles

    def findings(self) -> list[Finding]:
        """Returns a finding for each failed check, failed profile and feature that is switched off."""
        failures = [
            Finding(
                "check-failed",
                "error",
                f"training works, but the check `{check.name}` failed: {check.detail}",
                f"{NEEDED_BY.get(check.name, 'other commands depend')} on it. "
                "Report it (`doctor --report`) if it outlasts",
                Command("doctor", "--deep", "--fix"),
            )
            for check in (self.failed_checks if self.passed else ())
        ]
        failures += [
            Finding(
                "profile-failed",
                "error",
                f"{profile.name} failed its check: {profile.cause}",
                f"{profile.hint or 'the log has its output'}; `--without {profile.name}` removes it. Then",
                Command("verify"),
            )
            for profile in self.failed_profiles
        ]
        return failures + [
            Finding(
                "part-switched-off",
                "warning",
                f"{FEATURE_NAMES[feature]} is switched off: {reason}. Without it, {FEATURE_COSTS[feature]}",
                "fix that cause, then get it back with",
                Command("verify"),
            )
            for feature, reason in self.switched_off.items()
        ]
