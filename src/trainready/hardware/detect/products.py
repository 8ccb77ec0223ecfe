"""Finds a GPU by its product name, however that is typed: `rx7900xtx`, `AMD Radeon RX 7900 XTX 24GB`."""

from __future__ import annotations

import difflib
import re
from functools import cache
from typing import NamedTuple

from trainready.hardware.manifests import Chip, Manifests

# Words that open a name, and that people leave out.
BRANDS = (
    "amd|radeon|instinct|ryzen|rx|ai|maxplus|max|pro|nvidia|geforce|quadro|tesla|rtx|gtx|jetson|dgx"
    "|intel|arc|core|ultra|datacenter|apple|macbook|mac|air|mini|studio"
)
ANY_MAC = {"macbook", "mac", "air", "pro", "mini", "studio"}
# What tells apart versions of a product that have one architecture.
VARIANTS = (
    r"\b(\d{1,3} ?gi?b|sxm\d?|pcie|nvl|oam|hbm\de?|oc|max q|laptop|mobile|gpu|graphics|tensor core"
    r"|generation|blackwell|workstation|server|founders|edition)\b"
)
MAX_SUGGESTIONS = 4


class Product(NamedTuple):
    name: str
    chip: Chip


def words_of(text: str) -> str:
    """Normalises a name: lower case, no trademark signs, and single spaces in place of punctuation."""
    text = re.sub(r"\((r|tm)\)", " ", text.casefold())
    text = re.sub(r" (w/|with) .*", "", text)  # a Ryzen's full name goes on to its graphics
    return " ".join(re.findall(r"[^\W_]+", text))


@cache
def _split(name: str) -> tuple[frozenset[str], str]:
    """Splits a name into its brand words and the model that follows them, without spaces."""
    model = re.sub(VARIANTS, "", words_of(name)).replace(" ", "")
    brands = set()
    while brand := re.match(BRANDS, model):
        brands.add(brand[0].removesuffix("plus"))
        model = model[brand.end() :]
    return frozenset(brands), model


def _products(manifests: Manifests) -> list[Product]:
    return [Product(name, chip) for chip in manifests.chip for name in chip.names]


def find_product(name: str, manifests: Manifests) -> Product | None:
    """Returns the product, or None if the name is unknown or ambiguous, as `RTX 6000` is."""
    brands, model = _split(name)
    found = []
    for product in _products(manifests):
        its_brands, its_model = _split(product.name)
        its_brands |= {product.chip.vendor, *(ANY_MAC if product.chip.vendor == "apple" else ())}
        if model == its_model and brands <= its_brands:
            found.append(product)
    return found[0] if len({product.chip.id for product in found}) == 1 else None


def similar_names(name: str, manifests: Manifests) -> list[str]:
    """Returns the product names that resemble `name`, the closest first."""
    brands, model = _split(name)

    def likeness(product: Product) -> float:
        its_brands, its_model = _split(product.name)
        score = difflib.SequenceMatcher(None, model, its_model).ratio()
        shorter, longer = sorted((model, its_model), key=len)
        if len(shorter) >= 3 and shorter in longer:  # part of a name, or a name among other words
            score = 0.7 + 0.3 * score
        if sorted(model) == sorted(its_model):  # two characters changed places
            score = max(score, 0.9)
        if brands and not brands & {*its_brands, product.chip.vendor}:
            score -= 0.2
        return score

    scores = {product.name: likeness(product) for product in _products(manifests)}
    best = sorted(scores, key=scores.__getitem__, reverse=True)[:MAX_SUGGESTIONS]
    return [each for each in best if scores[each] >= 0.65]
