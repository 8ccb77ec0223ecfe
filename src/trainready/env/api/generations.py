"""Lists generations, rolls back to one, and deletes those that are no longer needed."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from trainready.core.consent import Confirm, Question
from trainready.core.errors import BadInput, Command, TrainreadyError
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.env.store import clean as cleaning
from trainready.env.store import named, notebooks, state
from trainready.env.store.deleting import Kept
from trainready.env.store.gc import exclusive_on_any_disk
from trainready.env.store.generation import Generation, Record, generations, numbered


class GenerationSummary(Struct, frozen=True, kw_only=True):
    """One generation, with the fields that `--json` prints."""

    number: int
    active: bool
    verified: bool
    created: str
    backend: str
    torch_version: str
    python: str
    path: str
    profiles: list[str]
    failed_profiles: list[str]


class NamedListing(Struct, frozen=True):
    name: str | None
    active: int | None
    environments: list[GenerationSummary]


class Listing(Struct, frozen=True):
    active: int | None
    environments: list[GenerationSummary]
    named: list[NamedListing]


def summarize(generation: Generation, record: Record, active: int | None) -> GenerationSummary:
    evidence = generation.evidence()
    is_active = generation.number == active
    return GenerationSummary(
        number=generation.number,
        active=is_active,
        verified=generation.is_verified() if is_active else generation.is_fallback(),
        created=record.created,
        backend=record.candidate.backend,
        torch_version=record.candidate.version,
        python=record.python,
        path=str(generation.venv),
        profiles=[profile.name for profile in record.candidate.profiles],
        failed_profiles=[profile.name for profile in evidence.failed_profiles] if evidence else [],
    )


def list_generations(home: Home, reporter: Reporter) -> Listing:
    """Lists the environment's generations and, for the main environment, those of the named ones."""
    active = state.read_state(home).active
    listing = Listing(active, _summaries(home, active, reporter), [])
    if not home.name:
        for other in named.homes(home):
            number = state.recovered_state(other).active
            listing.named.append(NamedListing(other.name, number, _summaries(other, number, reporter)))
    return listing


def _summaries(home: Home, active: int | None, reporter: Reporter) -> list[GenerationSummary]:
    summaries = []
    for generation in generations(home):
        if record := generation.readable_record():
            summaries.append(summarize(generation, record, active))
        elif generation.record_file.exists() or generation.number == active:
            doctor = Command("doctor").for_environment(home.name)
            reporter.warn(f"environment {generation.number} is damaged: `{doctor}`")
    return summaries


def rollback(home: Home, number: int | None = None) -> Generation:
    """Activates the generation `number`, by default the one that was active before."""
    if number is None:
        number = state.recovered_state(home).previous
    if number is None:
        hint = ("if this one is broken: ", Command("doctor", "--fix"))
        raise TrainreadyError("there is no earlier environment to go back to", hint=hint)
    generation = numbered(home, number)
    if not generation.record_file.exists():
        raise BadInput(f"there is no environment {number}", hint=Command("list"))
    with state.exclusive(home):
        generation.record()  # raises if it is damaged
        if not generation.is_fallback() or not generation.python.exists():
            raise TrainreadyError(f"environment {number} is not known to work", hint=Command("list"))
        state.activate(home, generation)
    return generation


def delete_named(home: Home, confirm: Confirm) -> list[Kept]:
    """Deletes a named environment. Returns the user's files in its folder, which are kept."""
    if not generations(home):
        hint = (Command("list"), " shows them")
        raise BadInput(f"there is no environment named `{home.name}`", hint=hint)
    confirm(Question(f"Delete the environment `{home.name}`?"))
    with exclusive_on_any_disk(home):
        main = named.newest(home.under(None))
        record = main.readable_record() if main else None
        its_profiles = named.separate_profiles(home.under(None), [str(home.name)])
        kept = named.delete(home)
        notebooks.unregister(home)
        if main and record:  # otherwise the next update would reinstall the profile
            extras = tuple(name for name in record.request.extras if name not in its_profiles)
            named.remember(main, replace(record.request, extras=extras))
    return kept


def clean(home: Home, confirm: Confirm, *, everything: bool = False) -> cleaning.Cleaned:
    """Deletes what no kept generation needs. `everything` keeps only the active generations."""
    if not home.marker.exists():
        return cleaning.Cleaned()
    if everything:
        confirm(Question("Delete every environment but the active one, and all downloads?"))
    else:
        confirm(Question("Delete what no kept environment needs?"))
    with exclusive_on_any_disk(home):
        return cleaning.clean(home, everything=everything)
