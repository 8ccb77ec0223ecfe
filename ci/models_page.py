"""Writes the manual's table of supported models from the families. Run it with `python -m ci.models_page`."""

from __future__ import annotations

from pathlib import Path

from trainready_runtime.models.families import all_families

PAGE = Path(__file__).parents[1] / "docs/reference/models.md"
INTRODUCTION = """\
# Supported models

<!-- Written by `python -m ci.models_page`. Edit that script or a family's file, not this page. -->

These families train on the fast path: packed examples and our kernels, for every method. A model belongs to a
family by the `model_type` in its `config.json`, so fine-tunes and other models of the same type count too.

| `model_type` | models | takes | GGUF is written by |
|---|---|---|---|
"""
CLOSING = """
Other generative models that transformers loads train on the generic path, and llama.cpp's converter writes
their GGUF. With images, a family that takes only text here, such as `mistral3`, trains there too.
`trainready train --dry-run` says which path a run takes, and why.

[Models](../guides/models.md) compares the two paths. [Add a model](../dev/add-a-model.md) shows how to add a
family, which takes one file.
"""


def render() -> str:
    rows = []
    for model_type, family in all_families().items():
        writer = "trainready" if family.gguf else "llama.cpp's converter"
        inputs = "text and images" if family.tiny_image else "text"
        rows.append(f"| `{model_type}` | {family.title} | {inputs} | {writer} |\n")
    return INTRODUCTION + "".join(rows) + CLOSING


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
