"""Runs in stages, with the options resolved and `run.json` written as the manager does it."""

import json
from dataclasses import asdict

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.runtime.jobs import sums
from trainready.train.request import make_request

PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no idea"} for row in sums(8)]


def train_stage(place, output, model, *, rows=None, stop_after=None, **options):
    """Trains `model` on `rows`, and returns the run's events."""
    data = place.data(rows or sums(8), f"{output}.jsonl")
    given = {"model": str(model), "data": data, "output": str(place.folder / output), "precision": "fp32"}
    request = make_request(given | {"max_steps": 2, "learning_rate": 1e-2, "warmup": 0.0} | options)
    settings = asdict(request.settings)
    run = place.train(stop_after=stop_after, resume=request.mode.resume, **settings)
    record = {"format": 1, "status": "interrupted" if stop_after else "finished", "attempt": "ours"}
    record |= {"step": stop_after or settings["max_steps"], "settings": settings}
    record |= {"plan": run.of_kind("planned")[0]["plan"]}
    record |= dict.fromkeys(["created", "started", "command", "version"], "")
    (place.folder / output / "run.json").write_text(json.dumps(record))
    return run


def plain_model(folder):
    """Loads a model or an adapter with transformers and PEFT alone."""
    if not (folder / "adapter_config.json").is_file():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), folder)


@torch.no_grad()
def plain_losses(folder, rows, column="completion"):
    """Returns each answer's summed loss and its number of tokens, under the tiny model's template."""
    model, tokenizer = plain_model(folder), AutoTokenizer.from_pretrained(folder)
    losses, counts = [], []
    for row in rows:
        prompt, answer = tokenizer.encode(f"u:{row['prompt']}</s>a:"), tokenizer.encode(f"{row[column]}</s>")
        labels = torch.tensor([[-100] * len(prompt) + answer])
        losses.append(model(torch.tensor([prompt + answer]), labels=labels).loss * len(answer))
        counts.append(len(answer))
    return torch.stack(losses), torch.tensor(counts)


def plain_loss(folder, rows, column="completion"):
    losses, counts = plain_losses(folder, rows, column)
    return float(losses.sum() / counts.sum())
