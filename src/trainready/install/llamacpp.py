"""Installs llama.cpp after the environment. Training does not need it, so a failure is usually a warning."""

from __future__ import annotations

from msgspec import Struct, to_builtins

from trainready.core.errors import Command, TrainreadyError
from trainready.env.build.context import InstallContext
from trainready.env.store.generation import InstallOutcome
from trainready.export.tools import converter_packages
from trainready.hardware.manifests import Manifests
from trainready.llamacpp import archives, source, store
from trainready.llamacpp.provide import provide
from trainready.llamacpp.store import VerifiedBuild, llama_lock
from trainready.resolve.llamacpp import AUTO, NONE, SOURCE, LlamaCandidates
from trainready.resolve.plan import Plan


class LlamaOutcome(Struct, frozen=True):
    summary: str
    verified: VerifiedBuild | None = None
    failure: TrainreadyError | None = None
    fails_install: bool = False  # only if this command asked for a particular build

    def document(self) -> dict[str, object]:
        build = self.verified.build if self.verified else None
        return {
            "folder": build.folder if build else None,
            "origin": build.origin if build else None,
            "tag": self.verified.tag if self.verified else None,
            "devices": to_builtins(build.devices) if build else [],
            "cause": self.failure.message if self.failure else None,
        }


def install_llama(
    context: InstallContext, plan: Plan, manifests: Manifests, wanted: str, *, explicit: bool, force: bool
) -> LlamaOutcome:
    """Installs and verifies llama.cpp. `explicit` says that this command passed `--llama-cpp`."""
    try:
        may_compile = explicit and wanted == SOURCE
        result = provide(
            context, plan, manifests, wanted, may_compile=may_compile, reverify=explicit or force
        )
        verified, failure = result.verified, result.failure
    except OSError as error:
        hint = ("fix that, then run ", Command("install"), " again")
        verified, failure = None, TrainreadyError(f"llama.cpp could not be installed: {error}", hint=hint)
    if verified:
        summary = verified.title
    elif wanted == NONE:
        summary = "left out"
    else:
        summary = "not installed; training does not need it"
    fails_install = failure is not None and explicit and wanted != AUTO
    return LlamaOutcome(summary, verified, failure, fails_install)


def fetch_for_node(
    context: InstallContext, candidates: LlamaCandidates, outcome: InstallOutcome
) -> LlamaOutcome:
    """Downloads what `export`, `chat` and `serve` need on a node with no network. It is verified there."""
    home, reporter = context.home, context.reporter
    with llama_lock(home, reporter):
        if outcome.changed or store.read(home).wanted != candidates.wanted:
            store.write(home, store.Stored(candidates.wanted))
    if candidates.wanted == NONE:
        return LlamaOutcome("left out")
    prebuilts = archives.fetch_prebuilts(context, candidates)
    try:
        with llama_lock(home, reporter):
            for prebuilt in prebuilts:
                for download in prebuilt.downloads:
                    archives.unpack(context, download)
        if not context.settings.no_index or context.settings.mirror:
            source.pinned_source(home, reporter)
            converter_packages(home, outcome.generation.python, reporter)
    except TrainreadyError as error:
        reporter.warn(f"on the node, `export` to GGUF may need a network: {error.message}")
    if prebuilts:
        return LlamaOutcome(f"{prebuilts[0].title}, to be verified on the node")
    return LlamaOutcome("no prebuilt; the first command that needs it on the node looks for a build")
