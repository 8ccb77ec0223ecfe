"""llama.cpp's part in `plan` and `install`."""

from __future__ import annotations

import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, to_builtins

from trainready.cli import planning
from trainready.cli.render import output
from trainready.core.errors import BadInput, TrainreadyError
from trainready.core.home import Home
from trainready.core.text import download_size, listed, some
from trainready.hardware.manifests import Manifests
from trainready.resolve.llamacpp import AUTO, NONE, SOURCE, WORDS, LlamaCandidates, ladder
from trainready.resolve.plan import Plan

if TYPE_CHECKING:
    from trainready.env.build.context import InstallContext
    from trainready.env.store.generation import InstallOutcome
    from trainready.llamacpp.store import VerifiedBuild


def _is_named(values: list[str] | None) -> bool:
    return any(
        name.replace("_", "-").replace(".", "-") == planning.LLAMA_CPP
        for name in planning.names_in(values or [])
    )


def wanted_by(arguments: Namespace, home: Home, *, installing: bool = False) -> str:
    """The flags, over what the last install was told."""
    if _is_named(arguments.without):
        if arguments.llama_cpp is not None or _is_named(arguments.extras):
            raise BadInput("llama.cpp is both asked for and left out", hint="drop `--without llama-cpp`")
        return NONE
    if arguments.llama_cpp is not None:
        word = arguments.llama_cpp.strip().lower()
        return word if word in WORDS else str(_programs_in(arguments.llama_cpp))
    if not (installing or planning.is_live(arguments)) or not home.llama.exists():
        return AUTO
    from trainready.llamacpp import store

    wanted = store.read(home).wanted
    return AUTO if wanted == NONE and _is_named(arguments.extras) else wanted


def _programs_in(text: str) -> Path:
    """Takes llama-server itself, its folder, an installation's prefix, or a checkout that has been built."""
    path = Path(text).expanduser().absolute()
    places = (
        [path.parent]
        if path.is_file()
        else [path / each for each in ("", "bin", "build/bin", "build/bin/Release")]
    )
    if text.strip() and (
        found := next((each for each in places if shutil.which(each / "llama-server")), None)
    ):
        return found
    hint = f"name llama-server or its folder, or one of {listed(word for word in WORDS if word != NONE)}"
    raise BadInput(f"`--llama-cpp {text}` leads to no llama-server that can be run", hint=hint)


def ladder_for(plan: Plan, wanted: str, manifests: Manifests) -> LlamaCandidates:
    if not plan.candidates:
        return LlamaCandidates(manifests.llama[0].id, wanted)
    return ladder(plan.machine, plan.gpus, plan.candidates[0], wanted, manifests)


def plan_rows(steps: LlamaCandidates) -> Iterator[tuple[str, str]]:
    if steps.wanted == NONE:
        yield "llama.cpp", "left out"
    elif steps.is_unmet:
        yield "llama.cpp", f"none: `--llama-cpp {steps.wanted}` does not serve this machine, and `auto` does"
    elif steps.rungs:
        best, *rest = dict.fromkeys(rung.title for rung in steps.rungs)
        size = steps.rungs[0].download_bytes
        yield "llama.cpp", f"{steps.tag}: {best}, about {download_size(size)}" if size else best
        if rest:
            yield "", f"else {some(rest, 3)}"


def show_ladder(steps: LlamaCandidates) -> None:
    if steps.rungs or steps.rejected:
        output.say(f"\nllama.cpp {steps.tag}, best first:")
    output.table(
        [
            *((f"  {rung.id}", rung.title) for rung in steps.rungs),
            *((f"  {name}", f"rejected: {reason}") for name, reason in steps.rejected.items()),
        ]
    )


class Installed(Struct, frozen=True):
    summary: str
    proven: VerifiedBuild | None = None
    failure: TrainreadyError | None = None
    exit_status: int = 0

    def document(self) -> dict[str, object]:
        build = self.proven.build if self.proven else None
        return {
            "folder": build and build.folder,
            "origin": build and build.origin,
            "tag": self.proven and self.proven.tag,
            "devices": to_builtins(build.devices) if build else [],
            "cause": self.failure and self.failure.message,
        }


def install(
    context: InstallContext, plan: Plan, manifests: Manifests, wanted: str, arguments: Namespace
) -> Installed:
    """The environment is active by now. Only a build that this command named can fail it."""
    from trainready.llamacpp.provide import LlamaCppResult, provide

    named = arguments.llama_cpp is not None
    try:
        result = provide(
            context,
            plan,
            manifests,
            wanted,
            may_compile=named and wanted == SOURCE,
            anew=named or arguments.force,
        )
    except OSError as error:
        hint = "mend that, then run `trainready install` again"
        result = LlamaCppResult(
            failure=TrainreadyError(f"llama.cpp could not be installed: {error}", hint=hint)
        )
    proven, failure = result.proven, result.failure
    failed = bool(failure and named and wanted != AUTO)
    if failure:
        output.show_error(failure, label="error" if failed else "warning")
        output.say(stream=sys.stderr)
    summary = (
        proven.title if proven else "left out" if wanted == NONE else "not installed; training needs none"
    )
    return Installed(summary, proven, failure, int(failed))


def fetch_for_node(context: InstallContext, steps: LlamaCandidates, outcome: InstallOutcome) -> Installed:
    """Fetches what `export`, `chat` and `serve` need on a node with no network. It is verified there."""
    from trainready.export.tools import converter_packages
    from trainready.llamacpp import archives, source, store
    from trainready.llamacpp.locking import taking_turns

    home, reporter = context.home, context.reporter
    with taking_turns(home, reporter):
        if outcome.changed or store.read(home).wanted != steps.wanted:
            store.write(home, store.Stored(steps.wanted))
    if steps.wanted == NONE:
        return Installed("left out")
    rungs = archives.fetch_prebuilts(context, steps)
    try:
        with taking_turns(home, reporter):
            for download in (each for rung in rungs for each in rung.downloads):
                archives.unpacked(context, download)
        if not context.settings.no_index or context.settings.mirror:
            source.pinned_source(home, reporter)
            converter_packages(home, outcome.generation.python, reporter)
    except TrainreadyError as error:
        reporter.warn(f"on the node, `export` to GGUF may need a network: {error.message}")
    if rungs:
        return Installed(f"{rungs[0].title}, to be verified on the node")
    return Installed("no prebuilt; the first command that needs it on the node looks for a build")
