import json

import pytest

from tests.data.tiny import chat, learnt, shown, tiny_tokenizer

QA = "<|s|>user\nq<|e|>\n<|s|>assistant\n«a<|e|>»\n"
ASKING = "<|s|>user\nq<|e|>\n<|s|>assistant\n"


@pytest.mark.parametrize(
    ("row", "shape"),
    [
        ({"instruction": "q", "input": "", "output": "a", "text": "a copy"}, "alpaca"),
        ({"prompt": "q", "completion": "a"}, "completion"),
        ({"Question": "q", "Answer": "a", "id": 1}, "completion"),
        ({"input": "q", "output": "a"}, "completion"),
        ({"prompt": chat("q"), "completion": chat("q", "a")[1:]}, "completion"),
        ({"messages": chat("q", "a"), "prompt": "q"}, "messages"),
        ({"messages": json.dumps(chat("q", "a"))}, "messages"),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, "messages"),
    ],
)
def test_shapes_are_known_by_their_columns(load, row, shape):
    corpus = load([row])
    assert (shown(corpus), corpus.report["shape"]) == ([QA], shape)


def test_system_history_and_input_reach_the_prompt(load):
    row = {"system": "S", "history": [["q0", "a0"]], "instruction": "q", "input": "i", "output": "a"}
    assert shown(load([row])) == shown(load([{"messages": chat("q0", "a0", "q\n\ni", "a", system="S")}]))


def test_flags_map_columns_and_choose_the_shape(load, refused):
    row = {"src": "q", "Target Text": "a", "text": "t", "messages": chat("x", "y")}
    assert shown(load([row], columns=("prompt=src", "output=target text"))) == [QA]
    assert shown(load([row], shape="text")) == ["<bos>«t<eos>»"]
    assert shown(load([row], columns=("text=src",))) == ["<bos>«q<eos>»"]
    assert refused([row], columns=("prompt=nope",)).startswith("d.jsonl, line 1: there is no column `nope`")
    assert refused([row], columns=("promt=src",)).startswith("`--columns promt=src` is not ROLE=NAME")


def test_truncated_and_skipped_rows_are_counted_and_named(load):
    rows = [("q", "a"), ("q", "abcdefgh"), ("q" * 9, "a"), ("q", " "), ("q", None), ("", ""), ("q", "abc")]
    corpus = load([{"prompt": prompt, "completion": answer} for prompt, answer in rows], max_length=24)
    assert learnt(corpus) == ["a<|e|>", "abcd", "abc<|e|>"]
    assert corpus.lengths.tolist() == [23, 24, 24]
    assert (corpus.too_long, corpus.longest_row) == (2, 31)
    assert corpus.report | {"fingerprint": ""} == {
        "shape": "completion", "template": "the model's", "rows": 6, "examples": 3, "tokens": 71,
        "trained_tokens": 10, "longest": 24, "truncated": 1, "nothing_to_learn": 3, "bad_rows": 0,
        "fingerprint": "",
    }  # fmt: skip
    assert corpus.notices == [
        "1 row was truncated at 24 tokens (d.jsonl, line 2); `--max-length` raises the limit",
        "1 row was left out, with no answer in the first 24 tokens (d.jsonl, line 3); "
        "`--max-length` raises the limit",
        "2 rows were left out, with no answer (d.jsonl, line 4; d.jsonl, line 5); "
        "check the data, or choose another column with `--columns`",
    ]


def test_the_fingerprint_covers_tokens_and_masks(load):
    messages = chat("q", "a", "q", "a")
    masked = [messages[0], messages[1] | {"weight": 0}, *messages[2:]]
    prints = [
        load([{"messages": m}]).report["fingerprint"] for m in (messages, messages, masked, chat("q", "b"))
    ]
    assert [prints.index(each) for each in prints] == [0, 0, 2, 3]


def test_no_usable_row_is_an_error(refused):
    assert refused("") == "d.jsonl has no row to train on | it is empty: check that it is the right file"
    assert refused([{"messages": chat("q")}]).startswith(
        "d.jsonl has no row to train on | 1 row was left out"
    )


@pytest.mark.parametrize(
    ("adds_bos", "expected"),
    [(True, ["<bos>«abc»", "<bos>«def»", "<bos>«g<eos>»"]), (False, ["<eos>«abc»", "c«def»", "f«g<eos>»"])],
)
def test_long_raw_text_is_split_and_each_token_trained_once(load, adds_bos, expected):
    tokenizer = tiny_tokenizer("base", adds_bos=adds_bos)
    corpus = load("abcdefg\r\n\r\n", "d.txt", tokenizer, max_length=4)
    assert (shown(corpus), corpus.report["template"], tokenizer.chat_template) == (expected, "none", None)


def test_raw_text_gets_one_bos_and_one_eos(load):
    assert shown(load([{"text": "<bos>a<eos>"}, {"text": "b"}])) == ["<bos>«a<eos>»", "<bos>«b<eos>»"]


def test_nothing_is_lost_between_the_blocks_of_a_text(load):
    text = "word,  é\n" * 9000 + "x" * 70000
    assert "".join(learnt(load(text, "d.txt", max_length=50000))) == text + "<eos>"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": chat("q0", "a0", "q"), "chosen": "good", "rejected": "bad"},
        {"prompt": "q", "chosen": chat("q0", "a0", "q", "good"), "rejected": chat("q0", "a0", "q", "bad")},
        {
            "conversations": chat("q0", "a0", "q"),
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
    ],
)
def test_pairs_train_only_the_last_answer(load, row):
    corpus = load([row], method="dpo")
    assert learnt(corpus) == ["good<|e|>", "bad<|e|>"]
    assert all("a0<|e|>" in text for text in shown(corpus))
    assert [sample["label"] for sample in corpus.samples(1)] == ["chosen", "rejected"]
    assert corpus.lengths.tolist() == [sum(map(len, corpus[0].examples))]


def test_pairs_without_a_difference_are_left_out(load, refused):
    rows = [{"prompt": "q", "chosen": "a", "rejected": rejected} for rejected in ("b", "a", "")]
    assert load(rows, method="dpo").report["nothing_to_learn"] == 2
    assert refused(rows).endswith("for preference pairs, add `--method dpo`")
    assert "differ before" in refused([{"chosen": chat("x", "a"), "rejected": chat("y", "b")}], method="dpo")


@pytest.mark.parametrize(
    ("row", "added"),
    [
        ({"prompt": "q", "Level": 1.5}, {}),
        ({"question": "q", "answer": 4}, {"prompt": "q"}),
        ({"instruction": "q", "output": "a"}, {"prompt": "q", "answer": "a"}),
        ({"messages": chat("q", "a")}, {"prompt": chat("q"), "answer": "a"}),
        ({"prompt": chat("q"), "completion": "a", "answer": "mine"}, {}),
    ],
)
def test_grpo_gets_the_prompt_and_the_columns(load, row, added):
    corpus = load([row], method="grpo")
    assert (shown(corpus), corpus[0].fields) == ([ASKING], row | added)


def test_grpo_leaves_room_for_the_answer(load, refused):
    corpus = load([{"prompt": "q"}, {"prompt": "qq"}], method="grpo", max_length=30, max_new_tokens=10)
    assert (shown(corpus), corpus.report["nothing_to_learn"]) == ([ASKING], 1)
    assert "a prompt of more than 20 tokens (d.jsonl, line 2)" in corpus.notices[0]
    assert refused([{"prompt": "q"}], method="grpo", max_length=256).startswith("answers of 256 tokens")


def test_a_stored_run_on_raw_text_resumes_with_its_own_tokens(load):
    tokenizer = tiny_tokenizer("base", adds_bos=False)
    corpus = load("abc", "d.txt", tokenizer, resumed="0c65636cd369facb")  # as commit 3647d8c computed it
    assert shown(corpus) == ["a«bc<eos>»"]
