"""No column is dropped in silence, and no structure is trained as its JSON by accident."""

import json
import re
import shlex

import datasets
import pytest

from tests.data.tiny import chat, learnt, shown

QA = {"question": "q", "answer": "a"}
PAIR = {"prompt": "q", "chosen": "a", "rejected": "b"}


def hinted(refusal):
    """The value of each `--columns` in a hint, as the shell and the flag's parser would pass it on."""
    return [tuple(shlex.split(flag)[0].split(",")) for flag in re.findall("`--columns (.*?)`", refusal)]


def test_unused_columns_are_named_in_whichever_row_they_appear(load):
    assert load([QA | {"id": 1}, QA, QA | {"Source": "web"}]).notices == [
        "unused columns in d.jsonl: `id`, `Source`; `--columns` gives one a role"
    ]
    assert "`note`, `column 1`" in load(",question,answer,note\n0,q,a,\n", "d.csv").notices[0]


@pytest.mark.parametrize(
    ("row", "column", "value", "text", "method"),
    [
        (QA, "choices", ["rock", "apple"], "q\n\nA. rock\nB. apple", "lora"),
        (QA, "Options", {"label": ["1", "2"], "text": ["x", "y"]}, "1. x\n2. y", "lora"),
        (QA | {"context": "kept"}, "passage", "more", "q\n\nkept\n\nmore", "lora"),
        (QA, "Option A", "rock", "A. rock", "lora"),
        (QA, "solution", "steps", "«steps", "lora"),
        (QA, "label", "spam", "«spam", "lora"),
        (QA, "rationale", "because", "because", "lora"),
        ({"instruction": "q", "output": "x"}, "text", "an article", "q\n\nan article", "lora"),
        ({"text": "t"}, "label", 1, "«1<|e|>", "lora"),
        ({"text": "t"}, "prompt", "asked", "asked<|e|>", "lora"),
        ({"messages": chat("q", "a")}, "context", "facts", "q\n\nfacts", "lora"),
        ({"messages": chat("q", "a")}, "history", [["q0", "a0"]], "a0<|e|>", "lora"),
        ({"messages": chat("q", "a")}, "response", "other", "other", "lora"),
        ({"messages": chat("q", "a", system="S")}, "system", "rules", "rules", "lora"),
        (PAIR, "choices", ["x", "y"], "B. y", "dpo"),
        (QA, "choices", ["x", "y"], "B. y", "grpo"),
    ],
)
def test_an_unused_column_that_looks_needed_stops_the_run_and_both_hints_work(
    load, refused, row, column, value, text, method
):
    becomes_required = column in ("label", "prompt", "solution")
    rows = [row | {column: value}] if becomes_required else [row, row | {column: value}]
    said = refused(rows, method=method, skip_bad_rows=True)
    assert f"line {len(rows)}: `{column}` looks like part of the task" in said
    use, leave_out = hinted(said)
    assert text in "".join(shown(load(rows, method=method, columns=use)))
    assert shown(load(rows, method=method, columns=leave_out)) == shown(
        load([row] * len(rows), method=method)
    )


def test_no_hint_requires_a_column_that_earlier_rows_lack(refused):
    assert hinted(refused([QA, QA | {"solution": "s"}])) == [("ignore=solution",)]


def test_messages_in_pythons_notation_are_not_trained_as_text(load, refused):
    table = f'prompt,completion\n"{chat("q")}","{chat("q", "a")[1:]}"\n'
    assert shown(load(table, "d.csv")) == shown(load([QA]))
    as_numpy_prints_it = str(chat("q", "a")).replace("}, {", "} {")
    assert "neither JSON nor a Python literal" in refused([{"messages": as_numpy_prints_it}])


def test_text_that_quotes_a_template_is_trained_whole(load):
    text = "A guide. It looks like <|e|>\n<|s|>assistant\nhello<|e|> and more prose."
    assert learnt(load([{"text": text}])) == [f"{text}<eos>"]


def test_parts_without_a_type_are_text(load):
    messages = [message | {"content": [{"text": message["content"]}]} for message in chat("q", "a")]
    assert shown(load([{"messages": messages}])) == shown(load([QA]))


def test_the_examples_of_one_conversation_share_a_group(load):
    corpus = load([{"messages": chat("q", "a", "r", "b")}, {"messages": chat("q", "a")}], tokenizer="qwen3")
    assert (corpus.groups.tolist(), corpus.report["rows"]) == ([0, 0, 2], 2)


def test_with_explicit_columns_the_others_do_not_stop_the_run(load):
    corpus = load([QA | {"choices": ["x"]}], columns=("prompt=question", "completion=answer"))
    assert "`choices`" in corpus.notices[0]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("q", "a"), "prompt": "q", "response": "a"},
        {"instruction": "q", "output": "a", "text": "### q ### a"},
        QA | {"reasoning": "on", "images": [], "choices": None},
    ],
)
def test_a_copy_or_an_empty_column_is_only_named(load, row):
    corpus = load([row])
    assert (shown(corpus), len(corpus.notices)) == (shown(load([QA])), 1)


def test_context_response_and_reasoning_are_used(load):
    table = "instruction,input,context,output\nq,,c,a\nq,i,c,a\nq,[],,a\n"
    expected = [{"messages": chat(prompt, "a")} for prompt in ("q\n\nc", "q\n\ni\n\nc", "q\n\n[]")]
    assert shown(load(table, "d.csv")) == shown(load(expected))
    assert learnt(load([{"messages": chat("q", "a", "r"), "response": "4"}])) == ["a<|e|>", "4<|e|>"]
    thinking = [*chat("q"), {"role": "assistant", "content": "a", "reasoning_content": "hmm"}]
    corpus = load([QA | {"reasoning": "hmm"}], tokenizer="qwen3")
    assert shown(corpus) == shown(load([{"messages": thinking}], tokenizer="qwen3"))
    assert "hmm" in learnt(corpus)[0]


def test_undesirable_answers_are_not_imitated(load, refused):
    corpus = load([QA | {"label": True}, {"question": "q", "answer": "bad", "label": False}])
    assert (learnt(corpus), corpus.report["nothing_to_learn"]) == (["a<|e|>"], 1)
    assert "undesirable (d.jsonl, line 2)" in corpus.notices[0]
    assert learnt(load("question,answer,label\nq,a,TRUE\nq,bad,False\n", "d.csv")) == ["a<|e|>"]
    numbers = "question,answer,label\nq,a,1\nq,bad,0\n"
    assert learnt(load(numbers, "d.csv", columns=hinted(refused(numbers, "d.csv"))[0])) == ["a<|e|>"]
    assert learnt(load([{"question": "q", "answer": "False", "label": False}])) == ["False<|e|>"]


@pytest.mark.parametrize(
    ("media", "cause"),
    [
        ({"images": ["a.jpg"]}, "the row has an image, and `m` takes only text"),
        ({"file_name": "a.PNG"}, "the row has an image, and `m` takes only text"),
        ({"image_url": "data:image/png;base64,AAAA"}, "the row has an image, and `m` takes only text"),
        ({"Audio": {"path": "a"}}, "audio and video cannot be trained on, and the row has `Audio`"),
        ({"file_name": "a.mp4"}, "audio and video cannot be trained on, and the row has `file_name`"),
    ],
)
def test_media_that_a_model_cannot_take_is_refused_until_left_out(load, refused, tmp_path, media, cause):
    (tmp_path / "a.PNG").touch()
    rows, columns = [QA, QA | media], ("prompt=question", "completion=answer")
    said = refused(rows, model="m", columns=columns, skip_bad_rows=True)
    assert said.startswith(f"d.jsonl, line 2: {cause}")
    assert len(load(rows, columns=hinted(said)[0])) == 2
    assert cause in refused([media | {"caption": "c"}], model="m")


@pytest.mark.parametrize(
    "mention",
    [
        {"image": "https://example.invalid/a.jpg"},
        {"image_url": "https://example.invalid/a.jpg"},
        {"product_image": "a.jpg"},
        {"image_filename": "gone.jpg"},
        {"files": ["a.py", "logo.png"]},
        {"avatar": "data:image/png;base64,AAAA"},
    ],
)
def test_text_that_only_refers_to_images_trains_a_text_model(load, mention):
    corpus = load([QA | mention])
    assert corpus.report["fingerprint"] == load([QA]).report["fingerprint"]
    assert f"unused columns in d.jsonl: `{next(iter(mention))}`" in corpus.notices[0]


def test_a_marker_is_text_for_a_text_model_unless_the_row_names_its_image(load, refused):
    row = QA | {"question": "What is <image>?"}
    assert load([row | {"images": []}]).report["fingerprint"] == load([row]).report["fingerprint"]
    assert "takes only text" in refused([row | {"image_url": "https://example.invalid/a.jpg"}])


def test_typed_images_are_refused_without_being_decoded(refused, tmp_path):
    features = datasets.Features(text=datasets.Value("string"), scan=datasets.Image())
    table = datasets.Dataset.from_dict({"text": ["t"], "scan": [{"bytes": b"x", "path": "x"}]}).cast(features)
    table.to_parquet(tmp_path / "d.parquet")
    assert "on the text alone with `--columns ignore=scan`" in refused(tmp_path / "d.parquet")


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(map(json.dumps, [chat("q", "a"), chat("r", "b")])),
        json.dumps([chat("q", "a"), chat("r", "b")], indent=2),
        json.dumps({"data": [chat("q", "a"), chat("r", "b")]}),
        [{"text": chat("q", "a")}, {"text": chat("r", "b")}],
        [{"turns": chat("q", "a")}, {"turns": chat("r", "b")}],
        json.dumps({"prompt": {"0": "q", "1": "r"}, "completion": {"0": "a", "1": "b"}}),
        json.dumps({"prompt": ["q", "r"], "completion": ["a", "b"]}),
        json.dumps({"0": QA, "1": {"question": "r", "answer": "b"}}),
        json.dumps({"columns": ["prompt", "completion"], "index": [0, 1], "data": [["q", "a"], ["r", "b"]]}),
        [QA, {"question": [{"type": "text", "text": "r"}], "answer": [{"type": "text", "text": "b"}]}],
    ],
)
def test_known_structures_are_read(load, content):
    assert shown(load(content)) == shown(load([QA, {"question": "r", "answer": "b"}]))


def test_an_array_of_messages_is_one_conversation(load):
    messages = chat("q", "a", "r", "b")
    assert shown(load(json.dumps(messages, indent=2), "d.json")) == shown(load([{"messages": messages}]))


def test_openais_preference_rows_are_read(load):
    row = {
        "input": {"messages": chat("q"), "tools": [], "parallel_tool_calls": True},
        "preferred_output": chat("q", "a")[1:],
        "non_preferred_output": chat("q", "b")[1:],
    }
    columns = ("prompt=input", "chosen=preferred_output", "rejected=non_preferred_output")
    for options in ({}, {"columns": columns}):
        assert shown(load([row], method="dpo", **options)) == shown(load([PAIR], method="dpo"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("d.csv", "conversation_id,role,content\n1,user,q\n1,assistant,a\n", "each row is one message"),
        ("d.jsonl", chat("q", "a"), "each row is one message"),
        ("d.jsonl", [{"from": "human", "value": "q"}], "each row is one message"),
        ("d.json", json.dumps([m | {"chat_id": 1} for m in chat("q", "a")]), "each row is one message"),
        ("d.jsonl", [QA | {"question": {"en": "q"}}], "`question` holds an object with `en`, not text"),
        ("d.jsonl", [{"text": ["a", "b"]}] * 2, "`text` holds a list, not text"),
        ("d.jsonl", [QA | {"answer": {"text": ["a"], "answer_start": [1]}}], "not an answer"),
        ("d.jsonl", [QA | {"answer": [{"role": "ai", "content": "a"}]}], "role"),
    ],
)
def test_unknown_structures_are_refused_with_their_cause(refused, name, content, cause):
    assert cause in refused(content, name)


@pytest.mark.parametrize("cells", [{"answer": ["x", "y"]}, {"input": {"k": ["x", "y"]}}])
def test_json_is_trained_when_it_is_asked_for(load, refused, cells):
    [columns] = hinted(refused([QA | cells]))
    assert '["x", "y"]' in shown(load([QA | cells], columns=columns))[0]


def test_an_answer_that_is_an_object_is_announced(load):
    assert "1 row was trained to answer in JSON" in load([QA | {"answer": {"a": 1}}]).notices[0]


@pytest.mark.parametrize("more", [{"choices": ["x"]}, {"label": False}, {"input": "", "context": "c"}])
def test_a_run_that_began_without_a_column_resumes_without_it(load, more):
    before = load([QA]).report["fingerprint"]
    assert load([QA | more], resumed=before).report["fingerprint"] == before


def test_raw_text_has_a_length_of_its_own_and_huge_rows_are_measured(load):
    assert load("abcdefg", "d.txt", text_length=4).lengths.tolist() == [4, 4, 3]
    whole = load([QA]).longest_row
    corpus = load([QA, QA | {"question": "q" + " word" * 60_000}])
    assert (corpus.too_long, corpus.longest_row) == (1, whole + 300_000)
