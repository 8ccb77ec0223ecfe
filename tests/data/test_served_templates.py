"""The real llama.cpp renders a saved template as it was trained, and parses what the model was taught."""

import json

import httpx
import pytest

from tests.data.test_real_templates import TOOLS, conversation, tokenizer_for, trained_turns
from tests.serve.conftest import served, serving_user
from tests.serve.test_clients import claude, gpt
from tests.serve.tiny import write_model

pytestmark = pytest.mark.slow

ASKED = [{"role": "user", "content": "Weather?"}]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("smollm2", ()),  # knows neither tools nor reasoning
        ("gemma", ()),  # nor a system role, and its roles must alternate
        ("smolvlm", ()),  # reads content only as parts
        ("qwen2_5", ()),  # knows tools, but no reasoning
        ("qwen3", ("enable_thinking=false",)),
    ],
)
def test_the_server_prompts_as_in_training_and_clients_get_structured_calls(tmp_path, name, options):
    tokenizer = tokenizer_for(name)
    tokenizer.bos_token, tokenizer.eos_token = "<s>", "<|im_end|>"  # those of the served model
    messages = conversation(3, reasoning=not options, tools="parallel")
    messages = [{key: value for key, value in m.items() if key != "weight"} for m in messages]
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": "Be brief."})
    found, ends = trained_turns(tokenizer, messages, TOOLS, options)
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    first = messages[answers[0]]
    taught = found[0][1].removesuffix(ends[0])

    user = serving_user(tmp_path)
    write_model(user.folder / "m.gguf", says=taught, template=tokenizer.chat_template)
    with served(user, "m.gguf") as server:
        login = {"Authorization": f"Bearer {server.api_key}"}
        for index, (before, _) in zip(answers, found, strict=True):
            request = {"messages": messages[:index], "tools": TOOLS}
            reply = httpx.post(f"{server.url}/apply-template", json=request, headers=login, trust_env=False)
            assert reply.json()["prompt"].removeprefix("<s>") == tokenizer.decode(before).removeprefix("<s>")

        wanted = [call["function"] for call in first["tool_calls"]]
        completion = gpt(server).chat.completions.create(model=server.model, messages=ASKED, tools=TOOLS)
        said = completion.choices[0].message
        calls = [
            {"name": c.function.name, "arguments": json.loads(c.function.arguments)} for c in said.tool_calls
        ]
        assert (calls, (said.content or "").strip()) == (wanted, "")
        assert getattr(said, "reasoning_content", "").strip() == first.get("reasoning_content", "")

        tools = [{"name": "lookup", "input_schema": TOOLS[0]["function"]["parameters"]}]
        message = claude(server).messages.create(
            model=server.model, messages=ASKED, tools=tools, max_tokens=9
        )
        used = [{"name": b.name, "arguments": b.input} for b in message.content if b.type == "tool_use"]
        assert (used, message.stop_reason) == (wanted, "tool_use")


def test_a_model_whose_thinking_is_off_by_default_is_served_so(tmp_path):
    tokenizer, user = tokenizer_for("qwen3_5_nothink"), serving_user(tmp_path)
    # As an export marks it.
    write_model(
        user.folder / "m.gguf", template="{# trainready.thinking_is_off #}\n" + tokenizer.chat_template
    )
    with served(user, "m.gguf") as server:
        login = {"Authorization": f"Bearer {server.api_key}"}
        for options in ({}, {"enable_thinking": True}):
            request = {"messages": ASKED, "chat_template_kwargs": options}
            reply = httpx.post(f"{server.url}/apply-template", json=request, headers=login, trust_env=False)
            expected = tokenizer.apply_chat_template(
                ASKED, add_generation_prompt=True, tokenize=False, **options
            )
            assert reply.json()["prompt"] == expected
