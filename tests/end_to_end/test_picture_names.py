"""The real SmolVLM learns made-up names for pictures, and gives them for pictures that it has not seen.

Each picture costs seconds in the vision tower, so it trains on one for each name.
"""

import csv
import shlex

import pytest
import torch
from peft import PeftModel
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.serve.conftest import served
from tests.serve.pictures import in_base64, saved
from tests.serve.test_clients import claude, gpt
from tests.support.llama import put_on_path
from tests.support.models import SMOL_VLM, real_model

pytestmark = [pytest.mark.slow, pytest.mark.linux]

QUESTION = "What is this colour called?"
LOOKS = {"Zorblat": ("ellipse", "red"), "Quimple": ("rectangle", "blue")}
# Where a figure is drawn, and on what. Both figures get the same, so that nothing else tells them apart.
TRAINING_SCENE = ((20, 20, 220, 220), "white")
UNSEEN_SCENE = ((130, 40, 290, 200), "lightgrey")


def picture_of(name, scene):
    (shape, colour), (box, background) = LOOKS[name], scene
    picture = Image.new("RGB", (320, 240), background)
    getattr(ImageDraw.Draw(picture), shape)(box, fill=colour)
    return picture


def write_training_folder(folder):
    folder.mkdir()
    rows = [("file_name", "question", "answer")]
    for name in LOOKS:
        rows.append((f"{len(rows)}.png", QUESTION, name))
        picture_of(name, TRAINING_SCENE).save(folder / rows[-1][0])
    with (folder / "metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def answers_in_peft(model, run, pictures):
    """Returns each greedy answer, and the lowest probability of any token in them."""
    processor = AutoProcessor.from_pretrained(run)
    base = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    tuned, answers, probabilities = PeftModel.from_pretrained(base, run), [], []
    for picture in pictures:
        parts = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]
        as_tensors = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}], add_generation_prompt=True, **as_tensors
        )
        generated = tuned.generate(
            **inputs, max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        tokens = generated.sequences[0, inputs.input_ids.shape[1] :]
        answers.append(processor.decode(tokens, skip_special_tokens=True).strip())
        probabilities += [float(logits.softmax(-1).max()) for logits in generated.logits]
    return answers, min(probabilities)


def answer_by_openai(server, picture):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{in_base64(saved(picture))}"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
    reply = gpt(server).chat.completions.create(model=server.model, messages=messages, max_tokens=8)
    return reply.choices[0].message.content.strip()


def answer_by_anthropic(server, picture):
    source = {"type": "base64", "media_type": "image/webp", "data": in_base64(saved(picture, "WEBP"))}
    parts = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    reply = claude(server).messages.create(
        model=server.model, messages=[{"role": "user", "content": parts}], max_tokens=8
    )
    return reply.content[0].text.strip()


def test_from_a_folder_of_pictures_to_a_served_name(installed):
    user, model = put_on_path(installed), real_model(SMOL_VLM)
    # Threads that spin while the other test worker holds their core would take minutes. conda-forge's
    # llama.cpp has no AVX, and its vision tower uses BLAS only when told to.
    user.env |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE", "MTMD_BACKEND_DEVICE": "BLAS"}
    write_training_folder(user.folder / "pictures")
    # Each step has both rows, so their order cannot matter. A CPU that emulates bf16 would be far slower.
    options = shlex.split(
        "--epochs 12 --batch-size 2 --lr 1e-3 --schedule constant --precision fp32 --seed 0"
        " --image-size 512"  # one tile, where the default has five
    )
    trained = user.json("train", "--model", model, "--data", "pictures", "--output", "run", *options)
    assert (trained["status"], trained["warnings"]) == ("finished", [])

    unseen = [picture_of(name, UNSEEN_SCENE) for name in LOOKS]
    answers, lowest_probability = answers_in_peft(model, user.folder / "run", unseen)
    assert answers == list(LOOKS) and lowest_probability > 0.8

    # `serve` exports the run as GGUF, with its projector.
    with served(user, "run", "--context", 1024, "--", "--temp", 0, "--threads", 1) as server:
        assert server.images and server.file.endswith(".gguf")
        assert [answer_by_openai(server, unseen[0]), answer_by_anthropic(server, unseen[1])] == list(LOOKS)
