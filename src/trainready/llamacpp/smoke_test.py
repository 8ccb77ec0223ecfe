"""Verifies a build: on the planned GPU, it must generate the same tokens from the smoke GGUF as torch did."""

from __future__ import annotations

import re

import httpx
from msgspec import Struct

from trainready.core import documents, process
from trainready.core.errors import BuildFault, Command, Damaged, TrainreadyError
from trainready.env.store.evidence import Evidence
from trainready.env.store.generation import Generation
from trainready.llamacpp import devices
from trainready.llamacpp.build import PROGRAMS, Device, LlamaCpp
from trainready.llamacpp.server import running

LISTING_SECONDS = 120  # a driver may compile its kernels first
ANSWER_SECONDS = 300
OTHER_BUILD = (Command("plan", "--explain"), " lists the other builds")


class SmokeTokens(Struct, frozen=True):
    """`smoke.json`: a prompt, and the tokens that torch generated for it."""

    prompt: list[int]
    expected: list[int]


class NoSmokeGguf(TrainreadyError):
    """The environment has no smoke GGUF. That is no fault of any llama.cpp build."""


def has_smoke_gguf(generation: Generation) -> bool:
    return all((generation.smoke_gguf / name).is_file() for name in ("smoke.json", "smoke.gguf"))


def require_smoke_gguf(generation: Generation, evidence: Evidence) -> None:
    """Raises unless the smoke GGUF exists. `evidence` is from the run that should have written it."""
    if not has_smoke_gguf(generation):
        details = [check.detail for check in evidence.checks if check.status == "failed"]
        cause = next(filter(None, [*details, evidence.cause]), "verification wrote none")
        message = f"llama.cpp cannot be tested, since the smoke test's model has no GGUF file: {cause}"
        raise NoSmokeGguf(message, hint=Command("doctor", "--fix"))


def listed_devices(build: LlamaCpp) -> list[Device]:
    """Asks the build which devices it sees. Raises BuildFault if it does not start."""
    for name in PROGRAMS:
        if not build.program(name).is_file():
            raise BuildFault(f"{build.program(name)} is missing", hint=OTHER_BUILD)
    argv = [str(build.program(PROGRAMS[0])), "--list-devices"]
    try:
        done = process.run(argv, env=build.variables(), timeout=LISTING_SECONDS)
    except OSError as error:
        raise BuildFault(f"it does not start: {error.strerror}", hint=OTHER_BUILD) from None
    if done.timed_out:
        raise BuildFault("it does not start: it hangs", hint=OTHER_BUILD)
    if not done.ok:
        library = re.search(r"(lib[\w+-]+\.so[\d.]*): cannot open", done.output)
        cause = f"the system lacks {library[1]}" if library else done.last_line or f"status {done.status}"
        raise BuildFault(f"it does not start: {cause}", details=done.output[-2000:], hint=OTHER_BUILD)
    return devices.parse(done.stdout)


def verify_build(build: LlamaCpp, generation: Generation) -> None:
    """Raises BuildFault unless the build generates the expected tokens.

    The server is given `build.devices` by name, so it cannot fall back to the CPU unnoticed.
    """
    smoke = documents.read(generation.smoke_gguf / "smoke.json", SmokeTokens, Damaged, Command("verify"))
    model = ["--model", str(generation.smoke_gguf / "smoke.gguf"), "--ctx-size", "256", "--parallel", "1"]
    job = {"prompt": smoke.prompt, "n_predict": len(smoke.expected), "temperature": 0}
    with running(build, [*model, "--n-gpu-layers", "99"]) as server:
        try:
            answer = server.client.post(
                "/completion", json=job | {"return_tokens": True}, timeout=ANSWER_SECONDS
            )
            tokens = answer.raise_for_status().json()["tokens"]
        except (httpx.HTTPError, ValueError, KeyError) as error:
            raise BuildFault(f"it failed to generate: {error}".partition("\n")[0], hint=OTHER_BUILD) from None
    if tokens != smoke.expected:
        message = f"it computes wrongly: it generated {tokens} where torch gives {smoke.expected}"
        raise BuildFault(message, hint=OTHER_BUILD)
