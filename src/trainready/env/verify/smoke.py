"""Runs the smoke fine-tune in an environment, and turns the runtime's events into evidence."""

from __future__ import annotations

import platform
import shlex
import time
from collections.abc import Callable

import msgspec
from msgspec import Struct

from trainready import __version__
from trainready.core import documents
from trainready.core.process import Exit
from trainready.core.reporter import Reporter
from trainready.env.runtime_client import run_job
from trainready.env.store.evidence import Check, Evidence
from trainready_runtime.core import protocol
from trainready_runtime.core.protocol import Blame, CheckStarted, Device, Event, Feature, Finished, VerifyJob

TIMEOUT_SECONDS = 180  # under a virus scanner, the first import of torch takes minutes
REAL_MODEL_TIMEOUT_SECONDS = 900
# With TRITON_INTERPRET set, a GPU's kernels would never be compiled.
_REMOVED_VARIABLES = ("TRITON_INTERPRET", "PYTHONHOME")


class VerifyTarget(Struct, frozen=True):
    """How to start the runtime in an environment, and the device that the plan expects there."""

    command: tuple[str, ...]
    env: dict[str, str]
    device: Device
    archs: tuple[str, ...]
    os: str
    disabled: dict[Feature, str]
    smoke_gguf: str | None = None  # a folder to export the fine-tuned model to


class VerifyOptions(Struct, frozen=True):
    """The user's choices for one verification."""

    model: str | None = None
    timeout: float | None = None  # the seconds that may pass without progress
    arguments: tuple[str, ...] = ()  # the other arguments of `verify` that would repeat this run
    bench: protocol.BenchFamily | None = None


class Transcript:
    """Collects the events of one run of the runtime, and shows its progress."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self.show = show
        self.facts: dict[str, object] = {}
        self.checks: list[Check] = []
        self.started: list[str] = []
        self.losses: list[float | None] = []
        self.switched_off: dict[Feature, str] = {}
        self.running: CheckStarted | None = None
        self.finished: Finished | None = None

    def on_event(self, event: Event) -> None:
        if event["event"] == "facts":
            self.facts |= event["facts"]
        elif event["event"] == "check_started":
            self.running = event
            self.started.append(event["name"])
            self.show(f"checking {event['name']} ...")
        elif event["event"] == "check_finished":
            self.running = None
            self.started.append(event["name"])  # a skipped check never starts
            self.checks.append(msgspec.convert(event, Check))
            self.checks.sort(key=lambda check: self.started.index(check.name))  # checks can be nested
        elif event["event"] == "switched_off":
            self.switched_off[event["feature"]] = event["reason"]
        elif event["event"] == "step":
            self.losses.append(event["loss"])
            loss = f", loss {event['loss']:.3f}" if event["loss"] else ""
            self.show(f"step {event['step']}{loss}")
        elif event["event"] == "progress":
            self.show(event["message"])
        elif event["event"] == "finished":
            self.finished = event


def smoke_test(target: VerifyTarget, options: VerifyOptions, reporter: Reporter) -> Evidence:
    """Runs the checks and the smoke fine-tune, and returns the evidence without storing it."""
    started = time.monotonic()
    with reporter.working("Verifying with a smoke fine-tune") as show:
        transcript, finished = _run_with_fallbacks(target, options, reporter, show)
    reporter.log("verification passed" if finished["passed"] else f"verification failed: {finished['cause']}")

    facts = dict(transcript.facts)
    if target.device == "xpu" and target.archs:  # torch does not report an Intel GPU's architecture
        facts["arch"] = target.archs[0]
    versions = facts.get("versions")
    model = ("--model", options.model) if options.model else ()
    fields = {
        "device": target.device,
        "model": options.model,
        **facts,
        "versions": {"trainready": __version__, **(versions if isinstance(versions, dict) else {})},
        "passed": finished["passed"],
        "os": target.os,
        "host_arch": platform.machine(),
        "checks": msgspec.to_builtins(transcript.checks),
        "switched_off": transcript.switched_off,
        "losses": transcript.losses,
        "blame": finished["blame"],
        "cause": finished["cause"],
        "hint": finished["hint"],
        "command": shlex.join(["trainready", "verify", *model, *options.arguments]),
        "created": documents.now(),
        "seconds": round(time.monotonic() - started, 1),
    }
    return msgspec.convert(fields, Evidence)


def _run_with_fallbacks(
    target: VerifyTarget, options: VerifyOptions, reporter: Reporter, show: Callable[[str], None]
) -> tuple[Transcript, Finished]:
    """Runs the runtime. Whenever an optional feature crashes it, runs it again without that feature."""
    default_timeout = REAL_MODEL_TIMEOUT_SECONDS if options.model or options.bench else TIMEOUT_SECONDS
    timeout = options.timeout or default_timeout
    env = {name: value for name, value in target.env.items() if name not in _REMOVED_VARIABLES}
    crashed: dict[Feature, str] = {}
    while True:
        transcript = Transcript(show)
        job = VerifyJob(
            format=protocol.FORMAT,
            device=target.device,
            archs=list(target.archs),
            model=options.model,
            disabled=target.disabled | crashed,
            bench=options.bench,
            specimen=target.smoke_gguf,
        )
        ended = run_job([*target.command, "verify"], env, job, transcript.on_event, timeout)
        reporter.log(ended.output)
        if transcript.finished:
            finished = transcript.finished
            break
        blame, cause, hint = _explain(ended, transcript, timeout)
        running = transcript.running
        feature = running["feature"] if running else None
        if not ended.crashed or feature is None or feature in job["disabled"]:
            transcript.checks.append(Check(running["name"] if running else "runtime", "failed", detail=cause))
            finished = Finished(event="finished", passed=False, blame=blame, cause=cause, hint=hint)
            break
        crashed |= {feature: cause} | transcript.switched_off
    transcript.switched_off = crashed | transcript.switched_off
    return transcript, finished


def _explain(ended: Exit, transcript: Transcript, timeout: float) -> tuple[Blame, str, str]:
    """Returns the blame, the cause and a hint for a runtime that ended without its `finished` event."""
    running = transcript.running
    if running:
        where = f"in the check `{running['name']}`"
    elif transcript.checks:
        where = "between checks"
    else:
        where = "at its start"
    cause = f"the runtime {ended.describe()} {where}"
    if ended.timed_out:
        hint = "check that no other program is using the device, or try `trainready verify --timeout 900`"
        if running and running["feature"] == "triton":
            hint = "`trainready install --no-kernels` uses the PyTorch references, which are slower"
        return "machine", f"{cause}, and was stopped after {timeout:g} s", hint
    if ended.killed:
        hint = "the system kills a process when memory runs out: close other programs, or raise the limit"
        return "machine", cause, hint
    if ended.last_line and not ended.crashed:
        cause += f": {ended.last_line}"
    return "build", cause, ""
