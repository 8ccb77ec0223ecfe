"""Stands in for the runtime. It keeps to the protocol and trains nothing; `FAULT` names what goes wrong."""

import json
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "src"))
from trainready_runtime.core import run_files
from trainready_runtime.train import checkpoints

JOB = json.loads(Path(sys.argv[-1]).read_text())
SETTINGS, FAULT, RANK = JOB["settings"], os.environ.get("FAULT"), os.environ.get("LOCAL_RANK", "0")
OUTPUT, STEPS = Path(SETTINGS["output"]), SETTINGS["max_steps"] or 3
DATA = {"shape": "alpaca", "template": "built-in", "rows": 25, "examples": 24, "tokens": 1200, "longest": 90}
PLAN = {
    "model_revision": None, "model_type": "llama", "path": "fast", "path_reason": "our kernels",
    "device_name": "CPU", "precision": "fp32", "four_bit": False, "parameters": 135000,
    "quantized_parameters": 0, "model_class": "AutoModelForCausalLM", "trained_token_rows": [],
    "trained_modules": ["self_attn.q_proj"], "frozen_modules": [],
    "trained_parameters": 4000, "validation_examples": 0, "max_length": 90, "steps": STEPS,
    "epochs": STEPS / 3, "learning_rate": 0.0002, "processes": SETTINGS["processes"], "parallel": "ddp",
    "micro_batch_tokens": 2048, "memory_strategy": "nothing is computed twice", "free_memory_bytes": 2**33,
    "memory": {"weights": 2**30, "activations": 2**29},
    "data": DATA | {"trained_tokens": 300, "truncated": 2, "nothing_to_learn": 1, "bad_rows": 0},
}  # fmt: skip
PIECES = [["<s>Ask\n\x1b[2J", False], ["Answer</s>", True]]
SAMPLE = {"where": "data.jsonl, line 1", "label": "", "tokens": 9, "trained_tokens": 2, "pieces": PIECES}
if SETTINGS["image_size"]:
    PLAN["data"] |= {"images": 20, "image_tokens": 1280, "image_size": 512}
    SAMPLE |= {"images": [{"marker": "[a.png]"}], "pieces": [["[a.png]", False], *PIECES]}


def send(event, **fields):
    os.write(1, json.dumps({"format": 1, "event": event, **fields}).encode() + b"\n")


def finish(blame=None, cause="", hint=""):
    send("finished", passed=not blame, blame=blame, cause=cause, hint=hint)
    sys.exit(bool(blame))


def wait_until(condition):
    while not condition():
        send("alive")
        time.sleep(0.01)


def has_folder():
    record = OUTPUT / "run.json"
    return record.exists() and json.loads(record.read_text())["attempt"] == JOB["attempt"]


def save(step, final=False):
    def fill(draft):
        (draft / "adapter_model.safetensors").write_text(f"{SETTINGS['seed']} {step}")

    checkpoint = checkpoints.Checkpoint(step, "", None, 1, 1.0, "fp32")
    checkpoints.write(OUTPUT, checkpoint, fill)
    if final:
        checkpoints.publish(OUTPUT, fill)
    folder = checkpoint.folder(OUTPUT)
    send("saved", step=step, folder=str(folder), final=final)


def diverge(saved_step, *flags):
    send("set_back", saved_step=saved_step, cure=[*flags, "--learning-rate", "1e-04"])
    finish("machine", "the loss is nan", "the rate is too high")


def train():
    first = max(run_files.saved_steps(OUTPUT), default=0) * JOB["resume"]
    send("training", after_step=first)
    for step in range(first + 1, STEPS + 1):
        loss = 6 * step if FAULT == "rising" else 6 / step
        metrics = {"step": step, "loss": loss, "tokens_per_second": 1500.0, "peak_memory_bytes": 2**30}
        if step == first + 1:
            if FAULT == "bad reward":
                finish("input", "the reward failed", "mend it")
            if FAULT == "bad first update":
                diverge(0)
            wait_until(lambda: FAULT != "slow first step")
            send("claiming")
            wait_until(has_folder)
        with (OUTPUT / "metrics.jsonl").open("a") as file:
            print(json.dumps(metrics), file=file)
        send("trained", metrics=metrics)
        if step == 1 and FAULT in ("slow", "stuck"):
            wait_until(lambda: FAULT == "slow" and Path(JOB["stop_file"]).exists())
            save(step)
            finish()
        if step == 2 and FAULT == "SIGKILL":
            save(step)
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 2 and FAULT == "nan":
            diverge(0)
        if step == 2 and FAULT == "nan in the only checkpoint":
            save(step)
            diverge(step, "--overwrite")
        if step == 2 and FAULT == "late":  # as when another process fails first
            send("finished", passed=False, blame="machine", cause="no memory", hint="pass `--method qlora`")
            save(step)
            finish("machine", "another process or machine stopped")
    save(STEPS, final=True)


Path(f"worker-{RANK}.json").write_text(json.dumps({"job": JOB, "env": dict(os.environ), "pid": os.getpid()}))
if RANK != "0":
    time.sleep(600)
# As real workers do, it meets the others before it trains.
workers = [Path(f"worker-{rank}.json") for rank in range(int(os.environ.get("LOCAL_WORLD_SIZE", "1")))]
wait_until(lambda: all(each.exists() and each.stat().st_size for each in workers))
print("a library's chatter", file=sys.stderr, flush=True)
send("progress", message="reading the data")
if FAULT == "bad row":
    finish("input", "data.jsonl, line 3 is not JSON", "mend that line")
wait_until(lambda: FAULT != "loading")
send("notice", message="2 rows were cut")
PLAN["free_memory_bytes"] = SETTINGS["max_memory"] or PLAN["free_memory_bytes"]
send("planned", plan=PLAN, samples=[SAMPLE])
if not JOB["dry_run"] and not SETTINGS["node_rank"]:
    if FAULT == "no memory":
        finish("machine", "out of memory", "pass `--method qlora`")
    train()
finish()
