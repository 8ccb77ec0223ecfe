"""`trainready train`, and on to a served answer, in a real environment."""

import json
import re
import shlex
import signal
import time
from itertools import product, takewhile

import pytest
import torch
from openai import OpenAI
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.runtime.jobs import Place, save_tiny_model, sums
from tests.support.llama import publish_as_prebuilt, put_on_path
from tests.support.models import SMOL, real_model

pytestmark = [pytest.mark.slow, pytest.mark.linux]

THINGS = [
    "cat", "dog", "fox", "owl", "bee", "cow", "pig", "hen", "ant", "bat",
    "cup", "hat", "pen", "box", "car", "bus", "map", "key", "bed", "toy",
]  # fmt: skip
LOOKS = ["red", "blue", "green", "black", "white", "small", "big", "old", "new", "wet"]


@pytest.fixture(autouse=True)
def one_thread(installed):
    """Here and in the command alike, since sums round by how they are divided."""
    installed.env["OMP_NUM_THREADS"] = "1"
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def test_a_killed_run_resumes_with_the_losses_of_an_unbroken_one(installed):
    place, out = (
        Place(installed.folder, save_tiny_model(installed.folder / "model")),
        installed.folder / "out",
    )
    place.train("unbroken", max_steps=120)
    flags = shlex.split("--output out --max-steps 120 --lr 3e-3 --precision fp32 --rank 4 --save-every 7")
    with installed.start("train", "--model", place.model, "--data", place.data(sums(21)), *flags) as command:
        while command.poll() is None and not (out / "checkpoints/step-000014").exists():
            time.sleep(0.005)
        command.kill()
        assert command.wait() == -signal.SIGKILL, command.stderr.read()
    assert json.loads((out / "run.json").read_text())["status"] == "running"
    done = installed.run("train", "--output", "out", "--resume")
    assert 14 <= int(re.search(r"Resuming after step (\d+)", done.stderr)[1]) < 120
    assert place.losses() == place.losses("unbroken")
    assert json.loads((out / "run.json").read_text())["status"] == "finished"
    assert json.loads((out / "evidence.json").read_text())["passed"]
    assert "<polyline" in (out / "loss.svg").read_text()


def question(look, thing):
    return [{"role": "system", "content": "Hi"}, {"role": "user", "content": f"a {look} {thing}"}]


def answers(model, tokenizer, pairs):
    prompts = tokenizer.apply_chat_template(
        [question(*pair) for pair in pairs], add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    drawn = model.generate(**prompts, max_new_tokens=10, do_sample=False)
    return tokenizer.batch_decode(drawn[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)


def served_answers(user, model, pairs):
    with user.start("serve", model, "--port", "0", "--json") as server:
        try:
            lines = takewhile(lambda line: line != "}\n", server.stdout)
            address = json.loads("".join(lines) + "}")
            ask = OpenAI(base_url=f"{address['url']}/v1", api_key=address["api_key"]).chat.completions.create
            replies = [ask(model="any", messages=question(*pair), temperature=0) for pair in pairs]
            return [reply.choices[0].message.content for reply in replies]
        finally:
            server.terminate()


def test_a_real_model_learns_a_form_and_answers_in_it_through_llama_cpp(installed):
    pairs, held = list(product(LOOKS, THINGS)), [("tall", "tree"), ("cold", "lake"), ("long", "road")]
    rows = (
        {"messages": [*question(look, thing), {"role": "assistant", "content": f"{thing} = {look}!"}]}
        for look, thing in pairs
    )
    model = real_model(SMOL)
    data = Place(installed.folder, model).data(rows)
    # A CPU that only emulates bf16 would take several times as long.
    flags = ["--output", "out", "--max-steps", "30", "--batch-size", "2", "--precision", "fp32"]
    installed.run("train", "--model", model, "--data", data, *flags)
    tokenizer = AutoTokenizer.from_pretrained(installed.folder / "out")
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    assert not any(" = " in answer for answer in answers(base, tokenizer, held))
    tuned = PeftModel.from_pretrained(base, installed.folder / "out")
    taught = [f"{thing} = {look}!" for look, thing in held]
    assert answers(tuned, tokenizer, held) == taught

    exported = put_on_path(installed).json("export", "out")
    assert (exported["type"], exported["check"]["loaded_by"], exported["warnings"]) == (
        "q8_0",
        "llama.cpp",
        [],
    )
    assert served_answers(installed, exported["output"], held) == taught

    publish_as_prebuilt(installed)
    assert installed.json("install", "--llama-cpp", "auto")["llama_cpp"]["origin"] == "prebuilt"
    assert served_answers(installed, exported["output"], held) == taught
