"""Reasoning with real chat templates: how it is trained, and how GRPO's rewards see past it."""

import pytest

from tests.data.test_real_templates import tokenizer_for
from tests.data.tiny import chat, learnt, shown
from trainready_runtime.data.replies import ReplyReader
from trainready_runtime.data.tokens import token_ids
from trainready_runtime.data.traits import thinking_is_off
from trainready_runtime.train.objectives.rewards import load_rewards

SPELLINGS = [{"content": "A", key: "R"} for key in ("reasoning_content", "reasoning", "thinking")]
SPELLINGS.append({"content": "<think>\nR\n</think>\n\nA"})
REASONED = {"messages": [*chat("q"), {"role": "assistant", **SPELLINGS[0]}]}
PLAIN = {"messages": chat("q", "A")}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("smollm2", "<think>\nR\n</think>\n\nA<|im_end|>"),
        ("qwen3", "<think>\nR\n</think>\n\nA<|im_end|>"),
        ("qwen3_5_nothink", "R\n</think>\n\nA<|im_end|>"),
        ("deepseek_r1_distill", "R\n</think>\n\nA<｜end▁of▁sentence｜>"),  # noqa: RUF001
        ("gemma4", "<|channel>thought\nR\n<channel|>A<turn|>"),
        ("glm5_2", "R</think>A<|user|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>",
        ),
    ],
)
def test_every_spelling_is_trained_in_the_models_own_form(load, name, expected):
    rows = [{"messages": [*chat("q"), {"role": "assistant", **fields}]} for fields in SPELLINGS]
    assert learnt(load(rows, tokenizer=tokenizer_for(name))) == [expected] * len(rows)


@pytest.mark.parametrize(
    ("rows", "off"), [([PLAIN, REASONED, REASONED], False), ([REASONED, PLAIN, PLAIN], True)]
)
def test_reasoning_turns_thinking_on_and_most_rows_set_the_default(load, rows, off):
    tokenizer = tokenizer_for("qwen3_5_nothink")
    corpus = load(rows, tokenizer=tokenizer)
    assert {text.partition("assistant\n")[2] for text in shown(corpus)} == {
        "<think>\n«R\n</think>\n\nA<|im_end|>»\n",
        "<think>\n\n</think>\n\n«A<|im_end|>»\n",
    }
    assert "`enable_thinking=true`" in corpus.notices[0]
    assert thinking_is_off(tokenizer) == off


def test_an_effort_that_does_not_turn_thinking_off_is_left_alone(load):
    tokenizer = tokenizer_for("glm5_2")
    source = tokenizer.chat_template
    assert (load([REASONED], tokenizer=tokenizer).notices, tokenizer.chat_template) == ([], source)


def test_thinking_that_the_user_turns_off_is_left_out_with_a_notice(load):
    tokenizer = tokenizer_for("qwen3")
    corpus = load([REASONED], tokenizer=tokenizer, template_option=("enable_thinking=false",))
    assert shown(corpus)[0].endswith("<think>\n\n</think>\n\n«A<|im_end|>»\n")
    assert corpus.notices[0].startswith("the reasoning of 1 row was left out")
    further = load([REASONED], tokenizer=tokenizer, template_option=("enable_thinking=true",))
    assert learnt(further) == ["<think>\nR\n</think>\n\nA<|im_end|>"]


def test_both_sides_of_a_pair_and_a_grpo_prompt_have_the_prompt_of_inference(load):
    row = {"prompt": chat("q1", "a1", "q2"), "chosen": REASONED["messages"][1:], "rejected": "B"}
    prompt = tokenizer_for("qwen3_5_nothink").apply_chat_template(
        row["prompt"], add_generation_prompt=True, tokenize=False, enable_thinking=True
    )
    assert shown(load([row], tokenizer=tokenizer_for("qwen3_5_nothink"), method="dpo")) == [
        prompt + "«R\n</think>\n\nA<|im_end|>»\n",
        prompt + "«\n</think>\n\nB<|im_end|>»\n",
    ]
    options = {"method": "grpo", "max_new_tokens": 9, "template_option": ("enable_thinking=true",)}
    assert shown(
        load([{"prompt": row["prompt"]}], tokenizer=tokenizer_for("qwen3_5_nothink"), **options)
    ) == [prompt]


@pytest.mark.parametrize(
    ("name", "generated", "right", "thinks"),
    [
        ("qwen3", "<think>\n7 or 9\n</think>\n\n42<|im_end|>", 1, 1),
        ("qwen3", "<think>\n\n</think>\n\n42<|im_end|>", 1, 0),
        ("qwen3", "<think>42</think>7<|im_end|>", 0, 1),
        ("qwen3_5_think", "7 or 9\n</think>\n\n42<|im_end|>", 1, 1),
        ("qwen3_5_think", "42", 0, 0),  # cut off while it still reasons
        ("gemma4", "<|channel>thought\n7\n<channel|>42<turn|>", 1, 1),
        (
            "gptoss",
            "<|channel|>analysis<|message|>7<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>",
            1,
            1,
        ),
        ("gptoss", "<|channel|>final<|message|>42<|return|>", 1, 0),
        ("smollm2", "42<|im_end|>", 1, 0),
    ],
)
def test_built_in_rewards_judge_the_answer_without_its_reasoning(name, generated, right, thinks):
    tokenizer = tokenizer_for(name)
    prompt = tokenizer.apply_chat_template(chat("q"), add_generation_prompt=True, return_dict=False)
    reply = ReplyReader(tokenizer).read(prompt, token_ids(tokenizer, generated))
    rewards = load_rewards(["exact", "contains", "number", "think"])
    scores = [reward.scores([{"answer": 42}], [generated], [reply]) for reward in rewards]
    assert scores == [[right]] * 3 + [[thinks]]
