"""Decides which column has which role, from the columns' names and `--columns`."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from trainready_runtime.core.settings import PAIR_METHODS, Settings
from trainready_runtime.data.labels import KTO_COLUMNS
from trainready_runtime.data.records import BadRow, input_error, quoted

Names = dict[str, tuple[str, ...]]
"""Column names by role."""

# Each role's usual column names, the likeliest first.
KNOWN_COLUMNS: Names = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialogue", "dialog"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "user", "human", "input", "inputs",
               "request"),
    "completion": ("completion", "output", "response", "answer", "assistant", "solution", "target"),
    "chosen": ("chosen", "chosen_response", "preferred", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "dispreferred", "non_preferred_output"),
    "text": ("text", "content", "document"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt", "system_message", "system_instruction", "systemprompt",
               "systemmessage", "systeminstruction"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "label": ("label", "kto_tag"),
    "image": (),  # `image_columns.py` finds these, by their values too
    "ignore": (),
}  # fmt: skip
_SYNONYMS = {
    "instruction": "prompt", "question": "prompt", "output": "completion", "answer": "completion",
    "response": "completion", "context": "input", "images": "image", "caption": "completion",
}  # fmt: skip
_OPTIONAL = ("input", "system", "history", "tools", "reasoning", "label", "image", "ignore")
_CAPTIONS = ("caption", "text", "description", "transcription", "label", "class")
# The roles that suffice for a method, in order of preference.
_SFT_ROLE_SETS = [("messages",), ("prompt", "completion"), ("text",)]
_PAIR_ROLE_SETS = [
    ("prompt", "chosen", "rejected"),
    ("messages", "chosen", "rejected"),
    ("chosen", "rejected"),
]
_ROLE_SETS: dict[str, list[tuple[str, ...]]] = {
    **dict.fromkeys(PAIR_METHODS, _PAIR_ROLE_SETS),
    "kto": [("messages",), ("prompt", "completion")],
    "grpo": [("prompt", "completion"), ("prompt",), ("messages",)],
}
_ROLE_OF_SHAPE = {"messages": "messages", "alpaca": "prompt", "completion": "prompt", "text": "text"}
ONE_MESSAGE_PER_ROW = (
    "each row is one message, with its `role`",
    'gather each conversation in one row of a JSONL file, as `{"messages": [...]}`',
)


@lru_cache(maxsize=1024)
def normalize_name(column: str) -> str:
    """Normalizes a column name: lower case, with underscores for spaces and dashes."""
    return re.sub(r"[\s_,-]+", "_", column.strip().strip('"').casefold())


@dataclass(frozen=True)
class Layout:
    """Which columns of a file have which roles."""

    shape: str
    required: dict[str, str]  # each role's column
    optional: Names  # each role's possible columns, since JSON rows differ
    mapped: frozenset[str]  # the roles that `--columns` gave
    first_columns: frozenset[str]  # those of the row that the layout was chosen from
    needs_label: bool = False  # each row must say whether its answer is desirable


def parse_mapping(entries: tuple[str, ...]) -> Names:
    """Parses the `ROLE=NAME` entries of `--columns`."""
    mapping: Names = {}
    for entry in entries:
        role, _, column = entry.partition("=")
        role = _SYNONYMS.get(normalize_name(role), normalize_name(role))
        if role not in KNOWN_COLUMNS or not column.strip():
            roles = ", ".join([*KNOWN_COLUMNS, "instruction", "output"])
            raise input_error(
                f"`--columns {entry}` is not ROLE=NAME with a known role", f"the roles are {roles}"
            )
        mapping[role] = tuple(dict.fromkeys([*mapping.get(role, ()), normalize_name(column)]))
    return mapping


def find_layout(columns: Collection[str], settings: Settings, *, one_of_many: bool = False) -> Layout:
    """Chooses the layout for these columns, or raises `BadRow`.

    If the file is `one_of_many`, entries of `--columns` that name columns it lacks are ignored.
    """
    mapping = parse_mapping(settings.columns)
    present = {normalize_name(column) for column in columns}
    missing = [role for role, names in mapping.items() if role not in _OPTIONAL and not present & set(names)]
    if not missing:
        return _layout(columns, mapping, settings)
    error = BadRow(
        f"there is no column `{mapping[missing[0]][0]}` among {quoted(list(columns))}", "correct `--columns`"
    )
    with suppress(BadRow):
        layout = _layout(columns, mapping, settings)
        if all(role in layout.optional for role in missing):  # a later row may have the column
            return layout
    if one_of_many:
        with suppress(BadRow):
            applicable = {role: names for role, names in mapping.items() if role not in missing}
            return _layout(columns, applicable, settings)
    raise error


def caption_layout(columns: Collection[str], settings: Settings, *, one_of_many: bool) -> Layout | None:
    """Returns the layout in which an image alone is the prompt, if these columns beside it allow that."""
    mapping = parse_mapping(settings.columns)
    present = [name for name in map(normalize_name, columns) if name not in mapping.get("ignore", ())]
    if one_of_many:  # the entries for columns that this file lacks are meant for another
        mapping = {
            role: names for role, names in mapping.items() if role in _OPTIONAL or set(names) & set(present)
        }
    prompts = {*KNOWN_COLUMNS["prompt"], *KNOWN_COLUMNS["messages"]}
    if settings.method in PAIR_METHODS or mapping.keys() & {"prompt", "messages"}:
        return None
    names = mapping.get("completion") or mapping.get("text")
    if not names:
        if prompts.intersection(present):
            return None
        # Beside an `answer`, a column that we do not know may well be the question.
        names = _CAPTIONS + (KNOWN_COLUMNS["completion"] if len(present) == 1 else ())
    caption = next((name for name in names if name in present), None)
    if caption is None:
        return None
    roles = {role: given for role, given in mapping.items() if role != "text"}
    layout = _layout([*columns, "prompt"], roles | {"completion": (caption,)}, replace(settings, shape=None))
    shape = "prompts" if layout.shape == "prompts" else "captions"
    return replace(layout, shape=shape, required={"completion": caption}, mapped=frozenset(mapping))


def _layout(columns: Collection[str], mapping: Names, settings: Settings) -> Layout:
    present = [normalize_name(column) for column in columns]
    taken = {column for names in mapping.values() for column in names}
    needs_label = settings.method == "kto"
    usual = dict(KNOWN_COLUMNS)
    if needs_label:
        usual["label"] += KTO_COLUMNS
    names = {role: tuple(n for n in known if n not in taken) for role, known in usual.items()} | mapping
    candidates = {role: [name for name in names[role] if name in present] for role in names}

    role_sets = _role_sets(mapping, settings)
    roles = next((roles for roles in role_sets if all(candidates[role] for role in roles)), None)
    if roles is None:
        if {"role", "from"} & set(present) and {"value", "message"} & set(present):
            raise BadRow(*ONE_MESSAGE_PER_ROW)
        cause = f"the columns {quoted([name for name in columns if name])} match no known row format"
        raise BadRow(cause, _mapping_hint(role_sets, candidates))
    required = {role: candidates[role][0] for role in roles}
    if repeated := [column for column in required.values() if present.count(column) > 1]:
        raise BadRow(f"there are two columns named `{repeated[0]}`", "rename one")
    # A conversation's last answer may have a column of its own.
    optional_roles = (*_OPTIONAL, "completion") if roles == ("messages",) else _OPTIONAL
    optional = {role: tuple(n for n in names[role] if n not in required.values()) for role in optional_roles}
    shape = _shape_name(required, settings)
    return Layout(shape, required, optional, frozenset(mapping), frozenset(present), needs_label)


def _role_sets(mapping: Names, settings: Settings) -> list[tuple[str, ...]]:
    """Returns the sets of roles that are enough to train on, without those that the flags rule out."""
    role_sets = _ROLE_SETS.get(settings.method, _SFT_ROLE_SETS)
    if settings.shape and settings.method not in PAIR_METHODS:
        role_sets = [roles for roles in role_sets if _ROLE_OF_SHAPE[settings.shape] in roles]
    if not role_sets:
        raise input_error(f"{settings.method} cannot train on raw text", "leave out `--shape text`")
    mapped_roles = set(mapping) - set(_OPTIONAL)
    matching = [roles for roles in role_sets if mapped_roles <= set(roles)]
    if (
        "completion" in mapped_roles
        and mapped_roles <= {"messages", "completion"}
        and ("messages",) in role_sets
    ):
        matching.append(("messages",))
    return matching or role_sets


def _mapping_hint(role_sets: list[tuple[str, ...]], candidates: dict[str, list[str]]) -> str:
    if candidates["chosen"] and candidates["rejected"] and "chosen" not in role_sets[0]:
        return "for preference pairs, add `--method dpo`"
    flags = ["`--columns " + ",".join(f"{role}=NAME" for role in roles) + "`" for roles in role_sets]
    return "name them with " + " or ".join(flags)


def _shape_name(required: dict[str, str], settings: Settings) -> str:
    if settings.method in PAIR_METHODS:
        return "pairs"
    if settings.method == "grpo":
        return "prompts"
    if "prompt" in required:
        default = "alpaca" if required["prompt"] == "instruction" else "completion"
        return settings.shape or default
    return next(iter(required))
