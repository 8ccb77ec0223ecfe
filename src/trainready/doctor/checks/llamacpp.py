"""Checks llama.cpp. Training does not need it, so no finding here is an error."""

from __future__ import annotations

from collections.abc import Iterator

from trainready.core.errors import Command
from trainready.core.findings import Finding
from trainready.doctor.diagnosis import Case, Diagnosis


def build(case: Case) -> Iterator[Diagnosis]:
    seen = case.seen.llama
    if not seen:
        return
    reasons = f" ({'; '.join(seen.passed_over)})" if seen.passed_over else ""
    if not seen.title:
        advice = "`chat`, `serve` and `export` get it when they need it; to try now"
        message = f"llama.cpp is not installed{reasons}"
        yield Diagnosis(
            Finding("llama-cpp-missing", "info", message, advice, Command("install", "--llama-cpp", "auto"))
        )
    elif seen.fault:
        message = f"llama.cpp ({seen.title}) is broken: {seen.fault}"
        yield case.repairable("llama-cpp-broken", "warning", message, "reinstall and verify it", "llama")
    elif case.plan.gpus and not seen.on_gpu and seen.wanted != "cpu":
        message = f"llama.cpp runs on the CPU, and leaves the {case.plan.gpus[0].name} idle{reasons}"
        advice = "fix that and try the GPU builds again, or accept it with `--llama-cpp cpu`"
        yield Diagnosis(
            Finding("llama-cpp-on-cpu", "warning", message, advice, Command("install", "--llama-cpp", "auto"))
        )
