"""Properties that hold for every chat template in TRL's wheel, judged by transformers' own rendering."""

import json
import random
import re
from importlib.metadata import distribution
from itertools import count, groupby

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

from trainready_runtime.data import templates
from trainready_runtime.data.chat import ChatFormat
from trainready_runtime.data.messages import build_chat, turns
from trainready_runtime.data.records import BadRow
from trainready_runtime.data.tokens import encode

FOLDER = distribution("trl").locate_file("trl/chat_templates")
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
PARAMETERS = {
    "type": "object",
    "properties": {"q": {"type": "string", "description": "Q"}},
    "required": ["q"],
}
TOOLS = [
    {"type": "function", "function": {"name": "lookup", "description": "Finds.", "parameters": PARAMETERS}}
]
CONTROL = r"<[|｜][^<>\s'\"]+>|<\w+\|>|<\w+_of_\w+>|</?think>|</?assistant>|</?tool_call>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
# Where each family's generation config stops, after an answer and after a call. The first match counts.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    "gemma4_v[26]": ["<turn|>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "muse": ["<|eot|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "olmo3_instruct.*_training": ["<|im_end|>"],
    "llava|mistral|olmo": ["<eos>"],
    "": ["<|im_end|>"],
}


def tokenizer_for(name):
    """One token a byte and a control token, with merges that can cross the end of a prompt."""
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    merges = [("Ċ", "Ċ"), ("Ġ", "w"), (">", "w")]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    control = sorted({"<bos>", "<eos>", *re.findall(CONTROL, source)})
    core.add_special_tokens([AddedToken(token, normalized=False) for token in control])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", chat_template=source
    )


@pytest.fixture(autouse=True)
def one_date(monkeypatch):
    class Clock:
        now = staticmethod(lambda: templates._FIXED_DATE)

    monkeypatch.setattr(chat_template_utils, "datetime", Clock)


def conversation(seed, *, reasoning, tools, exchanges=3):
    """Every text is a word that occurs once, so that it can be looked for."""
    chance, numbers = random.Random(seed), count()

    def word():
        return f"w{next(numbers)}x"

    def answer(**fields):
        message = {"role": "assistant", "content": word(), **fields}
        if reasoning and (not messages[1:] or chance.random() < 0.8):
            message["reasoning_content"] = word()
        if chance.random() < 0.2 and messages[2:]:
            message["weight"] = 0
        return message

    messages = [{"role": "system", "content": word()}] if chance.random() < 0.5 else []
    for exchange in range(exchanges):
        messages.append({"role": "user", "content": word() + chance.choice(["", "\n", " é"])})
        for _ in range(chance.choice([0, 1, 2]) if exchange else 1) if tools else ():
            calls = [
                {"id": f"call{next(numbers):05}", "type": "function"}
                | {"function": {"name": "lookup", "arguments": {"q": word()}}}
                for _ in range(2 if tools == "parallel" else 1)
            ]
            messages.append(answer(tool_calls=calls, content=word() if tools == "with text" else ""))
            messages += [
                {"role": "tool", "name": "lookup", "tool_call_id": call["id"], "content": word()}
                for call in calls
            ]
        messages.append(answer())
    messages[-1].pop("weight", None)
    return messages


def words_of(value):
    return re.findall(r"w\d+x", json.dumps(value))


def trained_turns(tokenizer, messages, tools, options=()):
    """Each trained stretch: the tokens before it, and its text."""
    chat = build_chat(turns(messages, "user"), {"system": None, "tools": tools})
    chat_format = ChatFormat(tokenizer, options)
    found = []
    for example in encode(tokenizer, chat_format.pieces(chat)):
        start = 0
        for trained, run in groupby(example.trained):
            end = start + len(list(run))
            if trained:
                found.append((example.tokens[:start].tolist(), tokenizer.decode(example.tokens[start:end])))
            start = end
    return found, chat_format.ends


def inexpressible(name, reasoning, tools):
    """Whether the template raises on such a turn, or drops a part of it."""
    if re.fullmatch("llama3_[12](_training)?", name):
        return tools in ("parallel", "with text")
    if name.startswith("gptoss"):
        return tools == "parallel" or (tools == "with text" and reasoning)
    return name.startswith("muse_glimmer") and tools == "with text"


def check(name, messages, tools, tokenizer):
    found, ends = trained_turns(tokenizer, messages, tools)
    stops = next(stops for family, stops in STOPS.items() if re.match(family, name))
    assert set(ends) - {"<eos>"} == set(stops) - {"<eos>"}
    wanted = [i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0]
    assert len(found) == len(wanted)
    for index, (before, text) in zip(wanted, found, strict=True):
        # With the template as it is saved, and nothing else that a client would have to know.
        prompt = tokenizer.apply_chat_template(
            messages[:index], tools=tools, add_generation_prompt=True, return_dict=False
        )
        assert tokenizer.decode(before) == tokenizer.decode(prompt)
        assert before == prompt
        inputs = [message for message in messages[:index] if message["role"] != "assistant"]
        assert set(words_of(inputs)) <= set(words_of(tokenizer.decode(prompt)))
        assert sorted(words_of(text)) == sorted(words_of(messages[index]))
        assert text.endswith(stops[-1] if "tool_calls" in messages[index] else stops[0])
        assert sum(map(text.count, ends)) == 1
        turn = tokenizer.decode(before[-4:]) + text
        assert turn.count("<think>") <= turn.count("</think>") <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_answer_is_trained_after_its_prompt_and_up_to_its_stop(name):
    tokenizer = tokenizer_for(name)
    source = tokenizer.chat_template
    for reasoning in (False, True):
        for tools in (None, "single", "parallel", "with text"):
            tokenizer.chat_template = source
            messages = conversation(f"{name} {reasoning} {tools}", reasoning=reasoning, tools=tools)
            if inexpressible(name, reasoning, tools):
                with pytest.raises(BadRow, match="call"):
                    trained_turns(tokenizer, messages, TOOLS)
            else:
                check(name, messages, TOOLS if tools else None, tokenizer)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_8", "llama3_2", "gemma", "glm4moe", "gptoss"])
@pytest.mark.parametrize("tools", [None, "single"])
def test_long_conversations_follow_the_same_rule(name, tools):
    messages = conversation(name, reasoning=False, tools=tools, exchanges=20)
    check(name, messages, TOOLS if tools else None, tokenizer_for(name))


def test_results_without_ids_get_them_where_the_template_insists():
    messages = conversation(1, reasoning=False, tools="single", exchanges=1)
    for message in messages:
        if message["role"] == "tool":
            del message["tool_call_id"], message["name"]
        for call in message.get("tool_calls", []):
            del call["id"]
    found, _ = trained_turns(tokenizer_for("muse_spark"), messages, TOOLS)
    assert words_of(found[-1][1]) == words_of(messages[-1])
