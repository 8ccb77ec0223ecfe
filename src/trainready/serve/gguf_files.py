"""Tells from the names of GGUF files which are models, projectors, shards and quants."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from trainready.core.errors import BadInput
from trainready.core.text import listed

SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
QUANT = re.compile(
    r"(?<![a-z0-9])(UD-)?([IT]?Q\d(_[a-z0-9]+)*|B?FP?(16|32)|(MX|NV)FP4(_MOE)?)(?![a-z0-9])", re.I
)
# Projectors, importance matrices and draft models, which cannot be served by themselves.
AUXILIARY = re.compile(r"mmproj|imatrix|(^|/)(mtp|eagle3|dflash)[-/]", re.IGNORECASE)
UNSAFE_PATH = re.compile(r"(^|/)(\.*/)|[\\:\x00-\x1f]")  # it could point outside the folder that holds it
DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
PROJECTOR_QUANTS = ("F16", "BF16", "Q8_0", "F32")  # in order of preference; every backend is fast in F16


def shards_of(name: str) -> list[str]:
    """Returns the names of all shards of the model that this file belongs to."""
    match = SHARD.search(name)
    count = int(match[2]) if match else 0
    return [SHARD.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)] or [name]


def models_among(names: Iterable[str]) -> list[str]:
    """Returns the first shard of each model whose shards are all among `names`."""
    files = {name for name in _gguf_files(names) if not AUXILIARY.search(name)}
    return sorted({shards[0] for shards in map(shards_of, files) if files.issuperset(shards)})


def projectors_among(names: Iterable[str], model: str) -> list[str]:
    """Returns the projectors among `names`, the likeliest one for the file `model` first."""

    def rank(name: str) -> tuple[bool, bool, bool, int, str]:
        named_for, quant = model_name_of(name), quant_of(name)
        return (
            PurePosixPath(name).name != f"mmproj-{PurePosixPath(model).name}",  # as our export names it
            named_for != model_name_of(model),
            bool(named_for),
            PROJECTOR_QUANTS.index(quant) if quant in PROJECTOR_QUANTS else len(PROJECTOR_QUANTS),
            name,
        )

    return sorted((name for name in _gguf_files(names) if "mmproj" in name.lower()), key=rank)


def model_name_of(name: str) -> str:
    """Returns what the names of all of a model's files share. That is empty for `mmproj-model-f16.gguf`."""
    stem = PurePosixPath(SHARD.sub("", name)).stem
    words = re.findall(r"[^\W_]+", QUANT.sub("", stem).lower())
    return "-".join(word for word in words if word not in ("mmproj", "model"))


def _gguf_files(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(".gguf") and not UNSAFE_PATH.search(name)]


def quant_of(name: str) -> str:
    """Returns the quantization type in a file's name, or the name itself if it has none."""
    found = [match[0] for match in QUANT.finditer(name)]
    return found[-1].upper() if found else name


def choose(repo: str, models: Sequence[str], wanted: str | None) -> str:
    """Picks one of a repository's models. `wanted` is a quant or a file name."""
    labels = [wanted.upper()] if wanted else DEFAULT_QUANTS
    for label in labels:
        by_name = [name for name in models if label in (name.upper(), name.upper().rpartition("/")[2])]
        by_quant = [name for name in models if quant_of(name) == label]
        matching = by_name or by_quant or [name for name in models if quant_of(name) == f"UD-{label}"]
        if len(matching) == 1:
            return matching[0]
        if matching:
            message = f"`{repo}` has several files in {label}: {listed(matching)}"
            raise BadInput(message, hint=f"name one, as in {repo}:{matching[0]}")
    if not models:
        raise BadInput(f"`{repo}` has no GGUF model", hint=f"leave out `:{wanted}` to convert it to GGUF")
    if not wanted and len(models) == 1:
        return models[0]
    quants = sorted(set(map(quant_of, models)))
    message = f"`{repo}` has no {wanted or DEFAULT_QUANTS[0]}; it has {listed(quants)}"
    raise BadInput(message, hint=f"name one, as in {repo}:{quants[0]}")
