"""`chat --image` with what trainready itself converts: a run, its base model and a merged folder."""

import json

import pytest
from transformers import AutoTokenizer

from tests.export.conftest import exported, home  # noqa: F401
from tests.export.seeing import save_run, save_seeing
from tests.runtime.image_models import save_picture
from trainready_runtime.data.images import store_image_file
from trainready_runtime.data.processor import Processor

pytestmark = pytest.mark.slow


def test_a_picture_takes_as_many_tokens_as_in_training(exported, command, user):  # noqa: F811
    run = save_run(user.folder / "run", save_seeing(user.folder / "base", "qwen3_vl"), image_size=192)
    save_picture(user.folder / "wide.png", 0, (700, 300))
    tokenizer = AutoTokenizer.from_pretrained(run)
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Who?"}]}
    prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
    tokens = len(Processor(run, tokenizer).encode(prompt, [store_image_file(user.folder / "wide.png")]))

    words = ["Who?", "--image", "wide.png", "--temperature", 0, "--max-tokens", 1, "--json"]
    tuned = json.loads(command("chat", "run", "--compare", *words).out)
    merged = json.loads(command("chat", exported(run, "merged").output, *words).out)
    assert [reply["prompt_tokens"] for reply in (tuned, tuned["base"], merged)] == [tokens] * 3
