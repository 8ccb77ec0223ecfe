"""Training runs on a tiny model: in this process, or in child processes as the manager starts them."""

import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.runtime.running import DEVICE, Run
from trainready_runtime.core.events import Events
from trainready_runtime.core.settings import Settings
from trainready_runtime.jobs.train import EventCallbacks
from trainready_runtime.train.distributed import World
from trainready_runtime.train.run import train
from trainready_runtime.train.setup import Hardware

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def save_tiny_model(folder, kind="llama", **changes):
    """Saves a random model with a tokenizer that has one token for each byte."""
    vocabulary = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    bytewise = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="</s>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": 257, "bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": True}
    config = AutoConfig.for_model(kind, **sizes | tokens | {"initializer_range": 0.1} | changes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return folder


def sums(count):
    """Yields rows that ask for the sum of a few digits."""
    rng = random.Random(0)
    for _ in range(count):
        numbers = [rng.randrange(10) for _ in range(rng.randrange(2, 9))]
        yield {"prompt": "+".join(map(str, numbers)), "completion": f"{'so ' * len(numbers)}{sum(numbers)}"}


class Listener(Events):
    """Collects events, as they would be after a trip through JSON."""

    def __init__(self, on_event):
        self.events, self.on_event = [], on_event

    def send(self, event):
        self.events.append(json.loads(json.dumps(event, allow_nan=False)))
        self.on_event(event)


@dataclass
class Place:
    """A temporary folder and a model to train in it."""

    folder: Path
    model: Path

    def data(self, rows, name="data.jsonl"):
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(self.folder / name)

    def job(self, output="out", *, resume=False, dry_run=False, disabled=(), **settings):
        defaults = {
            "model": str(self.model),
            "max_steps": 6,
            "learning_rate": 3e-3,
            "precision": "fp32",
            "rank": 4,
        }
        if "data" not in settings:
            defaults["data"] = self.data(sums(21))
        scratch = tempfile.mkdtemp(dir=self.folder)
        return {
            "format": 1,
            "device": DEVICE,
            "unified_memory": False,
            "disabled": dict(disabled),
            "settings": asdict(Settings(output=str(self.folder / output), **defaults | settings)),
            "dry_run": dry_run,
            "resume": resume,
            "attempt": "ours",
            "scratch": scratch,
            "stop_file": f"{scratch}/stop",
        }

    def train(self, output="out", *, stop_after=None, **options):
        """Trains in this process, so a failure is raised. Returns the events that a job would send."""
        job = self.job(output, **options)
        listener = Listener(lambda event: None)
        run = self.last = Run(0, listener.events, "")  # `last` is for a run that fails

        class Stopping(EventCallbacks):
            def should_stop(self):
                return run.of_kind("trained")[-1]["metrics"]["step"] == stop_after

        train(
            Settings.from_json(job["settings"]),
            Stopping(listener),
            hardware=Hardware(World.join(DEVICE), disabled=job["disabled"]),
            resume=job["resume"],
            dry_run=job["dry_run"],
            scratch=Path(job["scratch"]),
        )
        return run

    def train_in_processes(self, count, output="out", *, passes=True, **options):
        job = self.job(output, **options)
        (self.folder / output).mkdir(exist_ok=True)
        (self.folder / output / "run.json").write_text('{"attempt": "ours", "created": "today"}')
        file = Path(job["scratch"], "job.json")
        file.write_text(json.dumps(job))
        command = [sys.executable]
        if count > 1:
            command += ["-m", "trainready_runtime.jobs.local_torchrun", f"--nproc-per-node={count}"]
        command += ["-m", "trainready_runtime", "train", file]
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=300, check=False)
        run = Run(done.returncode, list(map(json.loads, done.stdout.splitlines())), done.stderr)
        assert {event["passed"] for event in run.of_kind("finished")} == {passes}, (run.events, run.stderr)
        return run

    def metrics(self, output="out"):
        return list(map(json.loads, (self.folder / output / "metrics.jsonl").read_text().splitlines()))

    def losses(self, output="out"):
        return [line["loss"] for line in self.metrics(output)]
