"""The smoke fine-tune, from the manager's side."""

from __future__ import annotations

import platform
import shlex
import time
from collections.abc import Callable

import msgspec
from msgspec import Struct

from trainready import __version__
from trainready.core import documents
from trainready.core.reporter import Reporter
from trainready.env.store.evidence import Check, Evidence
from trainready.env.verify.child import Ending, run_runtime
from trainready_runtime.core import protocol
from trainready_runtime.core.protocol import Blame, CheckStarted, Device, Event, Feature, Finished, VerifyJob

PATIENCE_SECONDS = 180  # a first import of torch, under a virus scanner, takes minutes
REAL_MODEL_PATIENCE_SECONDS = 900


class VerifyTarget(Struct, frozen=True):
    """An environment, and what the plan expects of it."""

    command: tuple[str, ...]
    env: dict[str, str]
    device: Device
    archs: tuple[str, ...]
    os: str
    disabled: dict[Feature, str]
    specimen: str | None = None  # a folder for the fine-tuned model, as GGUF


class Options(Struct, frozen=True):
    model: str | None = None
    patience: float | None = None
    arguments: tuple[str, ...] = ()  # the other arguments of `verify` that would repeat this run
    bench: bool = False


class Transcript:
    def __init__(self, show: Callable[[str], None]) -> None:
        self.show = show
        self.facts: dict[str, object] = {}
        self.checks: list[Check] = []
        self.started: list[str] = []
        self.losses: list[float | None] = []
        self.switched_off: dict[Feature, str] = {}
        self.running: CheckStarted | None = None
        self.finished: Finished | None = None

    def take(self, event: Event) -> None:
        if event["event"] == "facts":
            self.facts |= event["facts"]
        elif event["event"] == "check_started":
            self.running = event
            self.started.append(event["name"])
            self.show(f"checking {event['name']} ...")
        elif event["event"] == "check_finished":
            self.running = None
            self.started.append(event["name"])  # a skipped one never starts
            self.checks.append(msgspec.convert(event, Check))
            self.checks.sort(key=lambda check: self.started.index(check.name))  # one can run inside another
        elif event["event"] == "switched_off":
            self.switched_off[event["feature"]] = event["reason"]
        elif event["event"] == "step":
            self.losses.append(event["loss"])
            self.show(f"step {event['step']}" + (f", loss {event['loss']:.3f}" if event["loss"] else ""))
        elif event["event"] == "progress":
            self.show(event["message"])
        elif event["event"] == "finished":
            self.finished = event


def smoke_test(subject: VerifyTarget, options: Options, reporter: Reporter) -> Evidence:
    started = time.monotonic()
    patience = options.patience or (
        REAL_MODEL_PATIENCE_SECONDS if options.model or options.bench else PATIENCE_SECONDS
    )
    # With TRITON_INTERPRET left set, a GPU's kernels would never be compiled.
    env = {
        name: value for name, value in subject.env.items() if name not in ("TRITON_INTERPRET", "PYTHONHOME")
    }
    crashed: dict[Feature, str] = {}
    with reporter.working("Verifying with a smoke fine-tune") as show:
        while True:
            transcript = Transcript(show)
            job = VerifyJob(
                format=protocol.FORMAT,
                device=subject.device,
                archs=list(subject.archs),
                model=options.model,
                disabled=subject.disabled | crashed,
                bench=options.bench,
                specimen=subject.specimen,
            )
            try:
                ending = run_runtime([*subject.command, "verify"], env, job, transcript.take, patience)
            except OSError as error:
                ending = Ending(127, f"{subject.command[0]} cannot be started: {error.strerror}")
            reporter.log(ending.output)
            part = transcript.running["feature"] if transcript.running else None
            if transcript.finished or not ending.crashed or part is None or part in job["disabled"]:
                break
            crashed |= {part: _explain(ending, transcript, patience)[1]} | transcript.switched_off

    finished = transcript.finished
    if finished:
        blame, cause, hint = finished["blame"], finished["cause"], finished["hint"]
    else:
        blame, cause, hint = _explain(ending, transcript, patience)
        name = transcript.running["name"] if transcript.running else "runtime"
        transcript.checks.append(Check(name, "failed", detail=cause))
    model = ("--model", options.model) if options.model else ()
    versions = transcript.facts.get("versions")
    fields = {
        "device": subject.device,
        "model": options.model,
        **transcript.facts,
        **(
            {"arch": subject.archs[0]} if subject.device == "xpu" and subject.archs else {}
        ),  # torch names none
        "versions": {"trainready": __version__, **(versions if isinstance(versions, dict) else {})},
        "passed": bool(finished and finished["passed"]),
        "os": subject.os,
        "host_arch": platform.machine(),
        "checks": msgspec.to_builtins(transcript.checks),
        "switched_off": crashed | transcript.switched_off,
        "losses": transcript.losses,
        "blame": blame,
        "cause": cause,
        "hint": hint,
        "command": shlex.join(["trainready", "verify", *model, *options.arguments]),
        "created": documents.now(),
        "seconds": round(time.monotonic() - started, 1),
    }
    reporter.log(f"verification {'passed' if fields['passed'] else f'failed: {cause}'}")
    return msgspec.convert(fields, Evidence)


def _explain(ending: Ending, transcript: Transcript, patience: float) -> tuple[Blame | None, str, str]:
    """For a runtime that stopped without its last word."""
    running = transcript.running
    where = (
        f"in the check `{running['name']}`"
        if running
        else "between checks"
        if transcript.checks
        else "at its start"
    )
    if ending.status is None:
        hint = "see that nothing else holds the device, or allow more: `trainready verify --timeout 900`"
        if running and running["feature"] == "triton":
            hint = "`trainready install --no-kernels` uses the PyTorch references, which are slower"
        return "machine", f"the runtime hung {where}, and was stopped after {patience:g} s", hint
    if ending.crashed:
        return "build", f"the runtime crashed ({ending.fault_name}) {where}", ""
    if ending.signal_name:
        hint = "the system kills a process when memory runs out: close other programs, or raise the limit"
        return "machine", f"the runtime was killed ({ending.signal_name}) {where}", hint
    return (
        "build",
        f"the runtime ended with status {ending.status} {where}: {ending.last_line}".rstrip(": "),
        "",
    )
