"""Keeps every version of a conversation, so that editing or regenerating a message loses nothing.

A conversation's turns are the version that is shown. Where it forks, the turn holds the other versions,
each as a list of turns from that point to its end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from trainready.core.errors import BadInput
from trainready.studio.chat.conversations import Step, Turn


def with_new_version(turns: Sequence[Turn], index: int, turn: Turn) -> list[Turn]:
    """Returns the conversation with `turn` in place of the turns from `index` on."""
    versions = _versions_at(turns, index)
    if _is_retry(turns[index:], turn):
        del versions[turns[index].version]
    return _showing(turns[:index], [*versions, [turn]], len(versions))


def with_edited_answer(turns: Sequence[Turn], index: int, text: str) -> list[Turn]:
    """Returns a new version that ends with the user's `text` as the tuned model's answer at `index`."""
    if not text.strip():
        raise BadInput("the answer is empty", hint="type one, or press Cancel")
    turn = _versions_at(turns, index)[turns[index].version][0]
    calling = [step for step in turn.answers["tuned"] if step.calls]
    answers = turn.answers | {"tuned": [*calling, Step(text=text, finish="stop", edited=True)]}
    return with_new_version(turns, index, replace(turn, answers=answers, error=None))


def with_version_shown(turns: Sequence[Turn], index: int, version: int) -> list[Turn]:
    versions = _versions_at(turns, index)
    if not 0 <= version < len(versions):
        raise BadInput("that message has no such version", hint="reload the page")
    return _showing(turns[:index], versions, version)


def in_all_versions(turn: Turn) -> Iterator[Turn]:
    """Yields a turn, and every turn of the versions that fork there."""
    yield turn
    for version in turn.other_versions:
        for each in version:
            yield from in_all_versions(each)


def _versions_at(turns: Sequence[Turn], index: int) -> list[list[Turn]]:
    """Returns all versions from `index` on, the oldest first."""
    if not 0 <= index < len(turns):
        raise BadInput("the conversation has no such message", hint="reload the page")
    turn = turns[index]
    versions = list(turn.other_versions)
    versions.insert(turn.version, [replace(turn, version=0, other_versions=[]), *turns[index + 1 :]])
    return versions


def _showing(before: Sequence[Turn], versions: list[list[Turn]], chosen: int) -> list[Turn]:
    first, *rest = versions[chosen]
    others = versions[:chosen] + versions[chosen + 1 :]
    return [*before, replace(first, version=chosen, other_versions=others), *rest]


def _is_retry(replaced: Sequence[Turn], turn: Turn) -> bool:
    """Returns whether `turn` only repeats a last question that got no answer, which is not worth keeping."""
    old, *later = replaced
    steps = [step for side in old.answers.values() for step in side]
    has_answer = any(step.text or step.reasoning or step.calls for step in steps)
    is_same = (old.question, old.attachments) == (turn.question, turn.attachments)
    return is_same and not later and not has_answer
