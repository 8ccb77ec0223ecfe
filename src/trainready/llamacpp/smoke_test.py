"""A build counts once it has generated, on the planned GPU, what the smoke test's own model does in torch."""

from __future__ import annotations

import re

import httpx
from msgspec import Struct

from trainready.core import documents, process
from trainready.core.errors import BuildFault, Damaged, TrainreadyError
from trainready.env.store.evidence import Evidence
from trainready.env.store.generation import Generation
from trainready.llamacpp import devices
from trainready.llamacpp.build import PROGRAMS, Device, LlamaCpp
from trainready.llamacpp.server import running

LISTING_SECONDS = 120  # a driver may compile its kernels first
ANSWER_SECONDS = 300
OTHER_BUILD = "`trainready plan --explain` lists the other builds"


class Specimen(Struct, frozen=True):
    prompt: list[int]
    expected: list[int]


class NoSpecimen(TrainreadyError):
    """A fault of the environment, which says nothing of any llama.cpp."""


def has_specimen(generation: Generation) -> bool:
    return all((generation.specimen / name).is_file() for name in ("smoke.json", "smoke.gguf"))


def require_specimen(generation: Generation, evidence: Evidence) -> None:
    """`evidence` is of the verification that should just have written it."""
    if not has_specimen(generation):
        details = [check.detail for check in evidence.checks if check.status == "failed"]
        cause = next(filter(None, [*details, evidence.cause]), "verification wrote none")
        message = f"llama.cpp cannot be tested, since the smoke test's model has no GGUF file: {cause}"
        raise NoSpecimen(message, hint="trainready doctor --fix")


def listed_devices(build: LlamaCpp) -> list[Device]:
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


def prove(build: LlamaCpp, generation: Generation) -> None:
    """The server is given `build.devices` by name, and refuses to start without them."""
    specimen = documents.read(generation.specimen / "smoke.json", Specimen, Damaged, "trainready verify")
    model = ["--model", str(generation.specimen / "smoke.gguf"), "--ctx-size", "256", "--parallel", "1"]
    job = {"prompt": specimen.prompt, "n_predict": len(specimen.expected), "temperature": 0}
    with running(build, [*model, "--n-gpu-layers", "99"]) as server:
        try:
            answer = server.client.post(
                "/completion", json=job | {"return_tokens": True}, timeout=ANSWER_SECONDS
            )
            tokens = answer.raise_for_status().json()["tokens"]
        except (httpx.HTTPError, ValueError, KeyError) as error:
            raise BuildFault(f"it failed to generate: {error}".partition("\n")[0], hint=OTHER_BUILD) from None
    if tokens != specimen.expected:
        message = f"it computes wrongly: it generated {tokens} where torch gives {specimen.expected}"
        raise BuildFault(message, hint=OTHER_BUILD)
