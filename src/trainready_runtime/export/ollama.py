"""Writes a Modelfile for Ollama. Its Go template is derived from what the Jinja chat template renders."""

from __future__ import annotations

import json
import re

from trainready_runtime.export.source_model import SourceModel

_PLACEHOLDER = "TRAINREADYMARK"


def modelfile(trained: SourceModel, file: str, projector: str | None, *, needs_projector: bool) -> str:
    lines = [f'FROM "./{file}"']
    if projector and needs_projector:
        lines.append(f'FROM "./{projector}"')
    elif projector:  # some releases of Ollama refuse a model that they would run without its projector
        lines.append(f'# To give it images, remove the "# " below.\n# FROM "./{projector}"')
    if template := _template(trained):
        lines.append(f'TEMPLATE """{template}"""')
    ends = (trained.tokenizer.decode([token]) for token in trained.generation_config.eos_token_id)
    lines += [f'PARAMETER stop "{end}"' for end in ends if re.fullmatch(r'[^"\n\r]+', end)]
    return "\n".join(lines) + "\n"


def _template(trained: SourceModel) -> str | None:
    def text_around(*roles: str) -> list[str]:
        """Returns the text before, between and after the messages, each as a Go action that prints it."""
        text = trained.render_chat([{"role": role, "content": _PLACEHOLDER} for role in roles]) or ""
        if trained.vocabulary.adds_start:
            text = text.removeprefix(trained.tokenizer.bos_token)
        parts = ["{{ " + json.dumps(part, ensure_ascii=False) + " }}" for part in text.split(_PLACEHOLDER)]
        return parts if len(parts) == len(roles) + 1 else []

    turns = text_around("user", "assistant", "user")
    if not turns:
        return None
    start, to_answer, to_question, generation_prompt = turns
    to_system, from_system, _ = text_around("system", "user") or (start, '{{ "\\n\\n" }}', "")
    return (
        "{{ if .System }}" + to_system + "{{ .System }}" + from_system + "{{ else }}" + start + "{{ end }}"
        "{{ $begun := false }}{{ $asking := false }}{{ range .Messages }}"
        '{{ if eq .Role "assistant" }}' + to_answer + "{{ .Content }}{{ $asking = false }}"
        '{{ else if ne .Role "system" }}{{ if $begun }}' + to_question + "{{ end }}"
        "{{ .Content }}{{ $begun = true }}{{ $asking = true }}"
        "{{ end }}{{ end }}{{ if $asking }}" + generation_prompt + "{{ end }}"
    )
