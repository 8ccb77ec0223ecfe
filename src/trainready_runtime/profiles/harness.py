"""Checks EleutherAI's lm-evaluation-harness on a local task, so that nothing is downloaded."""

from __future__ import annotations

import json
from importlib import import_module
from pathlib import Path

import torch

from trainready_runtime.profiles.judging import WORDS, require_close, tiny_model

PROMPT_WORDS, ANSWER_WORDS = 4, 2
TOLERANCE = 1e-2  # a GPU may round fp32 matmuls to TF32


def lm_eval(device: torch.device) -> str:
    """Scores one answer with the harness, and compares its perplexity with that of transformers."""
    model = tiny_model(Path("model"))
    prompt, answer = WORDS[:PROMPT_WORDS], WORDS[PROMPT_WORDS : PROMPT_WORDS + ANSWER_WORDS]
    results = import_module("lm_eval").simple_evaluate(
        model="hf",
        model_args={"pretrained": "model", "dtype": "float32"},
        device=str(device),
        tasks=["check"],
        task_manager=import_module("lm_eval.tasks").TaskManager(
            include_path=str(_write_task(" ".join(prompt), " ".join(answer))), include_defaults=False
        ),
        bootstrap_iters=0,
    )
    found = torch.tensor(results["results"]["check"]["perplexity,none"])

    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained("model")
    tokens = torch.tensor([tokenizer.convert_tokens_to_ids([*prompt, *answer])])
    labels = tokens.clone()
    labels[:, :PROMPT_WORDS] = -100
    with torch.no_grad():
        expected = (model(tokens, labels=labels).loss * ANSWER_WORDS).exp()  # the harness sums over an answer
    return require_close("its perplexity on a local task", found, expected, TOLERANCE)


def _write_task(prompt: str, answer: str) -> Path:
    """Writes a task of one row, and returns its folder."""
    folder = Path("tasks").absolute()
    folder.mkdir()
    rows = folder / "rows.jsonl"
    rows.write_text(json.dumps({"prompt": prompt, "answer": f" {answer}"}))
    task = {
        "task": "check",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(rows)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "prompt",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    (folder / "check.yaml").write_text(json.dumps(task))  # JSON is YAML
    return folder
