"""The README's commands, as a new user types them."""

import json
import os
import re
import shlex
import shutil
import sys
from itertools import takewhile
from pathlib import Path

import pytest
import torch
from openai import OpenAI
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from uv import find_uv_bin

from tests.support import prepared
from tests.support.bytecode import lending_bytecode
from tests.support.cli import REPOSITORY, User
from tests.support.llama import real_llama
from tests.support.models import SMOL, real_model

pytestmark = [pytest.mark.slow, pytest.mark.linux]

# What a machine needs to reach its package registry and the Hub.
NETWORK = re.compile(r"HF_HUB_\w+|HF_ENDPOINT|SSL_CERT_\w+|\w+_CA_BUNDLE|(HTTPS?|NO)_PROXY", re.IGNORECASE)


def readme_commands():
    """Returns the arguments of each command in "From your data to an answer", by the command's name."""
    section = (REPOSITORY / "README.md").read_text("utf-8").partition("## From your data to an answer")[2]
    block = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    commands = [shlex.split(line, comments=True) for line in block.splitlines()]
    return {argv[1]: argv[1:] for argv in commands}


@pytest.fixture
def newcomer(tmp_path, real_wheels):
    """An empty HOME and no pip settings. Only torch comes from a folder, in place of its vendor's index."""
    for name in ("home", "work", "tools", "torch", "mirror"):
        (tmp_path / name).mkdir()
    (tmp_path / "tools/uv").symlink_to(find_uv_bin())
    (tmp_path / "tools/python3").symlink_to(Path(sys.executable).resolve())
    (wheel,) = real_wheels.glob("torch-*.whl")
    (tmp_path / "torch" / wheel.name).symlink_to(wheel)
    env = {name: value for name, value in os.environ.items() if NETWORK.fullmatch(name)}
    env |= {
        "HOME": str(tmp_path / "home"),
        "PATH": f"{tmp_path}/home/.local/bin:{tmp_path}/tools:{real_llama().folder}:/usr/bin:/bin",
        "XDG_CONFIG_DIRS": str(tmp_path / "none"),
        "PIP_FIND_LINKS": str(tmp_path / "torch"),
        "TRAINREADY_MIRROR": str(tmp_path / "mirror"),
        "UV_CACHE_DIR": str(prepared.CACHE),
        # Threads that spin while the other test worker holds their core would take minutes.
        "OMP_NUM_THREADS": "1",
        "OMP_WAIT_POLICY": "PASSIVE",
    }
    return User(tmp_path / "work", env, ["trainready"])


def answer_in_transformers(model, run, question):
    """Returns the greedy answer to the question, with the tokenizer that the run saved."""
    tokenizer = AutoTokenizer.from_pretrained(run)
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    tokens = model.generate(**prompt, max_new_tokens=10, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_from_an_empty_home_to_a_served_answer(newcomer):
    commands = readme_commands()
    with lending_bytecode(prepared.SITE, Path(newcomer.env["HOME"], ".local/share/trainready")):
        newcomer.run(REPOSITORY / "install.sh", "--yes", "--backend", "cpu", command=["sh"])
    assert {finding["severity"] for finding in newcomer.json("doctor")["findings"]} <= {"info"}

    shutil.copytree(REPOSITORY / "examples", newcomer.folder / "examples")
    train = [real_model(SMOL) if word == SMOL else word for word in commands["train"]]
    # A CPU that only emulates bf16 would take several times as long.
    trained = newcomer.json(*train, "--max-steps", 30, "--batch-size", 2, "--precision", "fp32")
    assert (trained["status"], trained["warnings"]) == ("finished", [])

    run = newcomer.folder / train[train.index("--output") + 1]
    base = AutoModelForCausalLM.from_pretrained(real_model(SMOL), dtype=torch.float32)
    assert " = " not in answer_in_transformers(base, run, "a long road")
    assert answer_in_transformers(PeftModel.from_pretrained(base, run), run, "a long road") == "road = long!"

    compared = newcomer.run(*commands["chat"], "a tall tree", "--temperature", 0, "--max-tokens", 12)
    assert compared.stdout.count("tree = tall!") == 1

    exported = newcomer.json(*commands["export"])
    assert (exported["check"]["loaded_by"], exported["warnings"]) == ("llama.cpp", [])

    with newcomer.start(*commands["serve"], "--port", 0, "--json") as server:
        try:
            address = json.loads("".join(takewhile(lambda line: line != "}\n", server.stdout)) + "}")
            client = OpenAI(base_url=f"{address['url']}/v1", api_key=address["api_key"])
            question = {"role": "user", "content": "a cold lake"}
            reply = client.chat.completions.create(model="any", messages=[question], temperature=0)
        finally:
            server.terminate()
    assert reply.choices[0].message.content == "lake = cold!"
