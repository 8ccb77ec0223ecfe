"""A Modelfile for Ollama, whose templates are Go's: ours is read off what the chat template writes."""

from __future__ import annotations

import json
import re

from trainready_runtime.export.source_model import Trained

_MARK = "TRAINREADYMARK"


def modelfile(trained: Trained, file: str) -> str:
    lines = [f'FROM "./{file}"']
    if template := _template(trained):
        lines.append(f'TEMPLATE """{template}"""')
    ends = (trained.tokenizer.decode([token]) for token in trained.generation.eos_token_id)
    lines += [f'PARAMETER stop "{end}"' for end in ends if re.fullmatch(r'[^"\n\r]+', end)]
    return "\n".join(lines) + "\n"


def _template(trained: Trained) -> str | None:
    def around(*roles: str) -> list[str]:
        """What stands before, between and after the messages, each as an action that prints it."""
        text = trained.rendered([{"role": role, "content": _MARK} for role in roles]) or ""
        if trained.vocabulary.adds_start:
            text = text.removeprefix(trained.tokenizer.bos_token)
        parts = ["{{ " + json.dumps(part, ensure_ascii=False) + " }}" for part in text.split(_MARK)]
        return parts if len(parts) == len(roles) + 1 else []

    if not (turns := around("user", "assistant", "user")):
        return None
    start, to_answer, to_question, cue = turns
    to_system, from_system, _ = around("system", "user") or (start, '{{ "\\n\\n" }}', "")
    return (
        "{{ if .System }}" + to_system + "{{ .System }}" + from_system + "{{ else }}" + start + "{{ end }}"
        "{{ $begun := false }}{{ $asking := false }}{{ range .Messages }}"
        '{{ if eq .Role "assistant" }}' + to_answer + "{{ .Content }}{{ $asking = false }}"
        '{{ else if ne .Role "system" }}{{ if $begun }}' + to_question + "{{ end }}"
        "{{ .Content }}{{ $begun = true }}{{ $asking = true }}"
        "{{ end }}{{ end }}{{ if $asking }}" + cue + "{{ end }}"
    )
