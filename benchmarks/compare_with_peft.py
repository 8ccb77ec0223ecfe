"""Trains a finished LoRA run again in plain transformers and PEFT, from its start and on its batches.

python -m benchmarks.compare_with_peft RUN
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainready_kernels.chunked_loss import IGNORED_LABEL
from trainready_runtime.core.devices import DTYPE_NAMES
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.corpus import prepare
from trainready_runtime.models.lora import add_adapters, trained_parameters
from trainready_runtime.train.schedule import Schedule, hold_out

TOLERANCE = 0.01


def accumulate_gradients(model: Any, examples: list[Any], dtype: torch.dtype) -> float:
    """Runs each example forward and backward, and returns the mean loss of the trained tokens."""
    trained_tokens = sum(int(example.trained.sum()) for example in examples)
    total = 0.0
    for example in examples:
        tokens = torch.tensor(example.tokens, device=model.device)[None]
        trained = torch.tensor(example.trained, device=model.device)[None]
        labels = tokens.masked_fill(~trained, IGNORED_LABEL)
        with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
            loss = model(input_ids=tokens, labels=labels, num_items_in_batch=trained_tokens).loss
        loss.backward()
        total += loss.item()
    return total


def compare(run: Path, scratch: Path) -> float:
    """Returns the largest relative difference between the run's loss and PEFT's, over all steps."""
    record = json.loads((run / "run.json").read_bytes())
    settings, plan = Settings.from_json(record["settings"]), record["plan"]
    dtype = next(dtype for dtype, name in DTYPE_NAMES.items() if name == plan["precision"])
    device = torch.accelerator.current_accelerator() or torch.device("cpu")
    tokenizer: Any = AutoTokenizer.from_pretrained(run)
    corpus = prepare(settings.data, tokenizer, settings, plan["max_length"], scratch, print)
    rows = hold_out(settings, len(corpus))[0]
    base = AutoModelForCausalLM.from_pretrained(settings.model, dtype=dtype)
    model = add_adapters(base, settings).to(device)
    parameters = list(trained_parameters(model).values())
    optimizer = torch.optim.AdamW(parameters, weight_decay=settings.weight_decay)

    worst = 0.0
    for ours in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        batch = Schedule(settings, len(rows), model.config.hidden_size).indexes(ours["step"])
        examples = [corpus[index].examples[0] for index in rows[batch]]
        total = accumulate_gradients(model, examples, dtype)
        torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm or torch.inf)
        optimizer.param_groups[0]["lr"] = ours["learning_rate"]
        optimizer.step()
        optimizer.zero_grad()
        worst = max(worst, abs(ours["loss"] / total - 1))
        print(f"step {ours['step']}: ours {ours['loss']:.4f}, theirs {total:.4f}", flush=True)
    return worst


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        difference = compare(Path(sys.argv[1]), Path(folder))
    print(f"The losses differ by at most {difference:.2%}.")
    sys.exit(difference > TOLERANCE)
