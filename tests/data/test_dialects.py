"""Logs and public datasets in their own formats give the tokens of the same conversation in OpenAI's."""

import json
import re

import pytest

from tests.data.test_columns import QA, hinted
from tests.data.test_real_templates import tokenizer_for
from tests.data.tiny import chat, learnt, shown
from trainready_runtime.train.objectives.rewards import load_rewards

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Looks it up", "parameters": SCHEMA}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
ASKED, ANSWERED = chat("q", "a")
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "3"}
WITH_TOOLS = {"messages": [ASKED, CALLING, RESULT, ANSWERED], "tools": [FUNCTION]}
TAGGED_CALL = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
TAGGED_RESULT = "<tool_response>\n3\n</tool_response>"
COMPLETION = {"object": "chat.completion", "choices": [{"message": ANSWERED, "finish_reason": "stop"}]}
OUTPUT = [
    {"type": "reasoning", "summary": []},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
]


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]


@pytest.mark.parametrize("tokenizer", ["chatml", "llama3", "mistral"])
@pytest.mark.parametrize(
    "row",
    [
        {"conversations": sharegpt("human", "q", "gpt", TAGGED_CALL, "tool", TAGGED_RESULT, "gpt", "a")},
        {"messages": chat("q", TAGGED_CALL, TAGGED_RESULT, "a")},
        {"messages": [ASKED, CALLING, RESULT | {"content": TAGGED_RESULT}, ANSWERED]},
        {"messages": [*chat("q", json.dumps([CALL])), RESULT, ANSWERED]},
        WITH_TOOLS | {"tools": [{"type": "function", **FUNCTION}]},
        WITH_TOOLS | {"tools": [FUNCTION | {"parameters": SCHEMA["properties"]}]},
        WITH_TOOLS | {"tools": [{"name": "weather", "description": "Looks it up", "input_schema": SCHEMA}]},
    ],
)
def test_tools_calls_and_results_are_written_once_in_the_models_form(load, row, tokenizer):
    rows = [{"tools": [FUNCTION]} | row]
    assert shown(load(rows, tokenizer=tokenizer)) == shown(load([WITH_TOOLS], tokenizer=tokenizer))


@pytest.mark.parametrize("tokenizer", ["chatml", "llama3", "gemma"])
def test_a_system_turn_that_lists_the_tools_keeps_the_conversation_as_text(load, tokenizer):
    system = f"Call these in <tool_call> tags: <tools>{json.dumps(FUNCTION)}</tools>"
    turns = sharegpt("system", system, "human", "q", "gpt", TAGGED_CALL, "tool", TAGGED_RESULT, "gpt", "a")
    as_text = {"messages": chat("q", TAGGED_CALL, TAGGED_RESULT, "a", system=system)}
    corpus = load([{"conversations": turns, "tools": json.dumps([FUNCTION])}], tokenizer=tokenizer)
    assert shown(corpus) == shown(load([as_text], tokenizer=tokenizer))


@pytest.mark.parametrize(
    "answer", [f"<think>{TAGGED_CALL}</think>No.", "<tool_call>weather()</tool_call>", '[{"name": "Ann"}]']
)
def test_text_that_is_not_a_call_stays_text(load, answer):
    corpus = load([{"messages": chat("q", answer), "tools": [FUNCTION]}], tokenizer="llama3")
    assert learnt(corpus) == [f"{answer}<|e|>"]


@pytest.mark.parametrize("template", ["gemma4", "gemma4_v10"])
def test_results_without_ids_get_the_names_of_their_own_calls(load, template):
    calling = CALLING | {"tool_calls": [CALL, CALL | {"name": "time"}]}
    rows = [{"messages": [ASKED, calling, RESULT, RESULT, ANSWERED]}]
    example = shown(load(rows, tokenizer=tokenizer_for(template)))[-1]
    assert re.findall(r"response:(\w+)", example) == ["weather", "time"]


def test_a_function_call_turn_may_open_with_reasoning(load):
    turns = sharegpt("human", "q", "function_call", f"<think>hmm</think>\n{json.dumps(CALL)}")
    [answer] = learnt(load([{"conversations": turns}], tokenizer="qwen2"))
    assert answer == '<think>hmm</think>call weather {"city": "Oslo"};<|e|>'


def test_glaives_transcripts_are_read(load):
    row = {
        "system": f"SYSTEM: Use these -\n{json.dumps(FUNCTION, indent=4)}\n",
        "chat": "USER: q\n\n\nASSISTANT: <functioncall> "
        """{"name": "weather", "arguments": '{"city": "Oslo"}'} <|endoftext|>\n\n\n"""
        "FUNCTION RESPONSE: 3\n\n\nASSISTANT: a <|endoftext|>\n\n",
    }
    assert shown(load([row])) == shown(load([WITH_TOOLS | {"system": "Use these -"}]))


def test_transcripts_are_pairs_only_where_the_row_has_no_prompt(load):
    row = {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"}
    assert learnt(load([row], method="dpo")) == ["a<|e|>", "b<|e|>"]
    assert "Human: q" in learnt(load([row | {"prompt": "Write a dialogue"}], method="dpo"))[0]


@pytest.mark.parametrize(
    "row",
    [
        {"request": {"system": "S", "messages": [ASKED]}, "response": {"type": "message", **ANSWERED}},
        {"request": json.dumps({"messages": chat("q", system="S")}), "response": json.dumps(COMPLETION)},
        {"system": "S", "prompt": "q", "response": COMPLETION},
        {"messages": chat("q", system="S"), "choices": COMPLETION["choices"]},
        {"system": "S", "input": [ASKED], "output": OUTPUT, "reasoning": {"effort": "low"}},
        {"system": "S", "input": "q", "response": {"object": "response", "output": OUTPUT}},
        {"system": [{"text": "S"}], "messages": chat("q", "a"), "thinking": {"type": "enabled"}},
        {"systemPrompt": "S", **QA},
        {"conversations": sharegpt("system", "S", "user", "q", "bing", "a")},
        {"messages": [*chat("q", system="S"), ANSWERED | {"content": None, "refusal": "a"}]},
        {"messages": chat("q", [{"type": "refusal", "refusal": "a"}], system="S")},
        {"messages": chat("q", [{"type": "redacted_thinking", "data": "x"}, {"text": "a"}], system="S")},
        {
            "systemInstruction": {"role": "system", "parts": [{"text": "S"}]},
            "contents": [
                {"role": "user", "parts": [{"text": "q"}]},
                {"role": "model", "parts": [{"text": "a"}]},
            ],
        },
    ],
)
def test_a_log_trains_the_answer_and_not_its_envelope(load, row):
    assert shown(load([row])) == shown(load([{"messages": chat("q", "a", system="S")}]))


def test_the_reasoning_and_calls_of_a_response_are_trained(load):
    output = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hmm"}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": '{"city": "Oslo"}'},
    ]
    expected = {"messages": [ASKED, CALLING | {"reasoning": "hmm"}]}
    assert shown(load([{"input": "q", "output": output}])) == shown(load([expected]))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (QA | {"answer": {"choices": [{"message": ANSWERED, "finish_reason": "length"}]}}, "cut off"),
        (QA | {"answer": {"choices": COMPLETION["choices"] * 2}}, "2 `choices`"),
        (QA | {"answer": "<think>Let me see, first"}, "never closes it"),
        (QA | {"reasoning": {"steps": ["x"]}}, "holds an object with `steps`"),
        (QA | {"answer": [ANSWERED | {"mask": True}]}, "has `mask`"),
    ],
)
def test_an_answer_that_would_teach_the_wrong_thing_is_a_bad_row(load, refused, row, cause):
    assert cause in refused([QA, row])
    assert learnt(load([QA, row], skip_bad_rows=True)) == ["a<|e|>"]


@pytest.mark.parametrize("mask", [{"loss_mask": 0}, {"trainable": False}, {"masked": True}, {"label": False}])
def test_other_trainers_mask_fields_are_respected(load, mask):
    corpus = load([{"messages": [ASKED, ANSWERED | mask, *chat("r", "b")]}])
    assert (learnt(corpus), corpus.notices) == (["b<|e|>"], [])


def test_unused_fields_of_messages_are_named(load):
    messages = [ASKED | {"context": "c", "extra": None}, ANSWERED | {"label": "greeting"}]
    assert load([{"messages": messages}]).notices == ["unused fields of messages: `context`, `label`"]


@pytest.mark.parametrize(
    ("choices", "answer", "trained"),
    [
        (["x", "y"], 1, "B"),
        (["x", "y"], "0", "A"),
        (["1", "7"], 1, "B"),
        (["1", "7"], "1", "1"),
        ([5, 7], 7, "7"),
    ],
)
def test_a_position_among_lettered_choices_is_trained_as_its_letter(load, choices, answer, trained):
    corpus = load([QA | {"choices": choices, "answer": answer}], columns=("input=choices",))
    assert learnt(corpus) == [f"{trained}<|e|>"]
    assert any("0 is A" in notice for notice in corpus.notices) == trained.isalpha()


def test_grpo_is_given_the_letter_beside_the_position(load):
    rows = [QA | {"choices": ["x", "y", "z"], "answer": 2}]
    fields = load(rows, columns=("input=choices",), method="grpo", max_new_tokens=8)[0].fields
    assert (fields["answer"], fields["answer_letter"]) == (2, "C")
    (exact,) = load_rewards(["exact"])
    assert exact.scores([fields] * 2, ["C", "2"]) == [1, 0]


def test_positions_that_count_from_one_stop_the_run(refused):
    rows = [QA | {"choices": ["x", "y"], "answer": answer} for answer in (1, 2)]
    said = refused(rows, columns=("input=choices",), skip_bad_rows=True)
    assert "line 2: the answer 2 is not a position" in said


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"text": "q", "sentiment": "a", "source": "web"}], QA),
        ([{"id": 1, "text": "q", "category": "a"}], QA),
        ([{"dialogue": "q", "summary": "a"}], QA),
        ([QA | {"weight": 1}, QA | {"weight": 0}], QA),
        ([{"messages": chat("q", "a"), "instructions": "S"}], QA | {"system": "S"}),
        ([QA | {"thinking_trajectories": ["hmm"]}], QA | {"reasoning": "hmm"}),
        ([QA | {"create_table": "T"}], QA | {"input": "T"}),
    ],
)
def test_the_hint_for_a_column_of_the_task_gives_the_intended_row(load, refused, rows, expected):
    use, leave_out = hinted(refused(rows))
    assert shown(load(rows, columns=use)) == shown(load([expected]))
    assert leave_out[0].startswith("ignore=")


def test_a_corpus_that_is_tagged_by_topic_is_raw_text(load):
    assert learnt(load([{"text": "t", "category": "news", "url": "u"}])) == ["t<eos>"]


def test_a_named_completion_replaces_the_conversations_last_answer(load, refused):
    rows = [{"messages": chat("q", "a", "r", "b"), "solution": "s"}]
    assert learnt(load(rows, columns=hinted(refused(rows))[0])) == ["a<|e|>", "s<|e|>"]


def test_an_end_token_inside_an_answer_is_announced(load):
    [notice] = load([QA | {"answer": "a<|e|>"}, QA | {"answer": "a<|e|>b"}]).notices
    assert notice.startswith("1 row was trained with an end token inside an answer") and "line 2" in notice


@pytest.mark.parametrize("more", [{"systemPrompt": "S"}, {"choices": ["x"], "weight": 0}])
def test_a_run_of_the_first_release_resumes_with_its_own_tokens(load, more):
    before = load([QA]).report["fingerprint"]
    assert load([QA | more], resumed=before).report["fingerprint"] == before
