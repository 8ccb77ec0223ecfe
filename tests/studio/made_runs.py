"""Writes runs, exports and chats as the commands leave them, which is much quicker than running those."""

import json
import secrets

from tests.stored.test_format_1 import CONVERSATION, HOME, STORED
from trainready.core import receipts
from trainready.core.home import Home
from trainready.studio.jobs import record_finished
from trainready.train import index
from trainready_runtime.core import ownership, stages
from trainready_runtime.train import checkpoints

RECORD = json.loads((STORED / "lora-run/run.json").read_text())


def write_logs(path, losses=(3, 2, 1), status="finished", after=None, **settings):
    """Writes `run.json` and the metrics, which is all that the list of runs reads."""
    path.mkdir(parents=True)
    earlier = stages.stages_of(after) if after else []
    record = RECORD | {
        "status": status,
        "step": len(losses),
        "attempt": secrets.token_hex(8),
        "settings": RECORD["settings"] | {"model": "owner/model", "output": str(path)} | settings,
        "plan": RECORD["plan"] | {"steps": len(losses), "stages": earlier},
    }
    (path / "run.json").write_text(json.dumps(record))
    lines = (json.dumps({"step": step, "loss": loss}) for step, loss in enumerate(losses, 1))
    (path / "metrics.jsonl").write_text("".join(f"{line}\n" for line in lines))
    return record


def write_run(studio, name, *, has_checkpoint=True, **options):
    """Writes a whole run, and returns its folder once studio lists it."""
    path = studio.user.folder / name
    record = write_logs(path, **options)
    ownership.record(path, ["metrics.jsonl"])

    def fill(folder):
        (folder / "adapter_model.safetensors").write_text("weights")
        config = {"peft_type": "LORA", "base_model_name_or_path": "owner/model", "r": 2, "lora_alpha": 4}
        (folder / "adapter_config.json").write_text(json.dumps(config))

    if has_checkpoint:
        earlier = record["plan"]["stages"]
        checkpoints.write(path, checkpoints.Checkpoint(3, "", None, 1, 1.0, "fp32", stages=earlier), fill)
    if record["status"] == "finished":
        checkpoints.publish(path, fill)
    index.write(Home(studio.user.home), index.Entry(str(path)))
    return path


def write_gguf_export(studio, run, content=b"GGUF", folder="exports"):
    """Writes a GGUF file with a projector and a Modelfile."""
    output = studio.user.folder / folder / f"{run.name}-q8_0.gguf"
    projector = output.with_name(f"mmproj-{output.name}")
    modelfile = f'FROM "./{output.name}"\nFROM "./{projector.name}"\n'.encode()
    files = {output: content, projector: b"projector", output.with_suffix(".Modelfile"): modelfile}
    output.parent.mkdir(exist_ok=True)
    for path, each in files.items():
        path.write_bytes(each)
    receipts.write(receipts.beside(output), [path.name for path in files])
    return _with_job(studio, run, output, "gguf")


def write_folder_export(studio, run):
    output = studio.user.folder / f"exports/{run.name}-merged"
    (output / "templates").mkdir(parents=True)
    (output / "model.safetensors").write_bytes(secrets.token_bytes(3 * 2**20))
    (output / "templates/tööl.jinja").write_text("{{ tools }}")
    receipts.write(output / receipts.IN_FOLDER, ownership.files_in(output))
    return _with_job(studio, run, output, "merged")


def _with_job(studio, run, output, kind):
    check = {"loaded_by": "llama.cpp", "same_tokens": 8, "positions": 8}
    result = {"output": str(output), "kind": kind, "bytes": 1, "check": check, "warnings": []}
    argv, attempt = ["export", str(run), "--output", str(output)], stages.run_record(run)["attempt"]
    record_finished(Home(studio.user.home), "export", argv, str(run), attempt, result=result)
    return output


def write_chat(studio, model):
    """Writes a conversation with a model, and returns its file."""
    chat = json.loads((HOME.studio / f"conversations/{CONVERSATION}.json").read_text())
    chat["id"], chat["setup"]["model"] = secrets.token_hex(8), str(model)
    file = studio.user.home / f"studio/conversations/{chat['id']}.json"
    file.write_text(json.dumps(chat))
    return file
