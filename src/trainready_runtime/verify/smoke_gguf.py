"""The smoke test's fine-tuned model as GGUF, with the tokens that a working llama.cpp gives for it."""

from __future__ import annotations

import json
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from gguf import TokenType
from peft import PeftModel
from transformers import LlamaForCausalLM

from trainready_runtime.export import adapters, gguf_file, gguf_mapping
from trainready_runtime.models.weights import read_model
from trainready_runtime.verify.smoke_model import SmokeModel

PROMPT_TOKENS, ANSWER_TOKENS = 6, 8
MARGIN = 0.1  # between the two best logits at every step; computing in f16 moves one by about 0.003
_EOS_TOKEN = 2  # what llama.cpp assumes for such a vocabulary


def write_smoke_gguf(smoke_model: SmokeModel, adapter: Path, folder: Path) -> None:
    """Writes `smoke.gguf` and then `smoke.json`, so the second file marks the first as complete."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "smoke.json").unlink(missing_ok=True)
    base = LlamaForCausalLM.from_pretrained(smoke_model.files.folder, dtype=torch.float32)
    tuned = PeftModel.from_pretrained(base, str(adapter), torch_device="cpu")
    prompt, expected = _choose_prompt(tuned)

    writer = gguf_mapping.describe(base.config)
    # Each token is text by itself, since llama-server holds back half a UTF-8 character.
    texts = [f"<0x{n:02X}>" if n < 128 else chr(n) for n in range(base.config.vocab_size)]
    texts[ord(" ")] = "▁"
    writer.add_tokenizer_model("llama")
    writer.add_token_list(texts)
    writer.add_token_types([TokenType.BYTE if len(text) > 1 else TokenType.NORMAL for text in texts])
    merged = adapters.merge(read_model(smoke_model.files.folder), adapters.read_adapter(adapter, tuned), None)
    gguf_file.write(
        writer, gguf_mapping.tensors(base.config, merged), "f32", folder / "smoke.gguf", lambda *_: None
    )

    staging = folder / "smoke.partial"
    staging.write_text(json.dumps({"format": 1, "prompt": prompt, "expected": expected}) + "\n")
    staging.replace(folder / "smoke.json")


@torch.no_grad()
def _choose_prompt(model: Any) -> tuple[list[int], list[int]]:
    """Returns the random prompt whose greedy answer is the most varied and never near a tie."""
    prompts = torch.randint(3, model.config.vocab_size, (256, PROMPT_TOKENS))
    next_input, cache, answer, margins = prompts, None, [], []
    for _ in range(ANSWER_TOKENS):
        output = model(input_ids=next_input, past_key_values=cache, use_cache=True)
        best = output.logits[:, -1].topk(2)
        next_input, cache = best.indices[:, :1], output.past_key_values
        answer.append(next_input)
        margins.append(best.values[:, 0] - best.values[:, 1])
    answers = torch.cat(answer, 1)
    with model.disable_adapter():
        untrained = model(input_ids=torch.cat([prompts, answers[:, :-1]], 1), use_cache=False).logits
    needs_adapter = (untrained[:, -ANSWER_TOKENS:].argmax(-1) != answers).sum(1) >= ANSWER_TOKENS // 2
    usable = needs_adapter & (torch.stack(margins).amin(0) >= MARGIN) & (answers != _EOS_TOKEN).all(1)
    if not usable.any():
        raise ValueError("no prompt has a clear answer that only the adapter gives")
    # A few steps teach little more than the commonest letters, and a broken back end might give those too.
    variety = torch.tensor([len(set(tokens)) + len(list(groupby(tokens))) for tokens in answers.tolist()])
    chosen = (variety * usable).argmax()
    return prompts[chosen].tolist(), answers[chosen].tolist()
