import re

import pytest
from transformers import AutoTokenizer

from tests.data.tiny import CALLS, CUE, TEMPLATES, TOOLS, chat, learnt, shown, tiny_tokenizer
from tests.support.models import SMOL
from trainready_runtime.data.chat import ChatFormat
from trainready_runtime.data.messages import Chat
from trainready_runtime.data.templates import Template, ensure_template

TWO_TURNS = [{"messages": chat("q1", "a1", "q2", "a2", system="S")}]
CALLING = {
    "tools": [{"name": "add", "parameters": {}}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "1+"}, {"type": "text", "text": "2"}]},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "call_7", "function": {"name": "add", "arguments": '{"a": 1.5}'}}],
        },
        {"role": "tool", "tool_call_id": "call_7", "content": "3"},
        {"role": "assistant", "content": "three"},
    ],
}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("chatml", "<|s|>system\nS<|e|>\n<|s|>user\nq1<|e|>\n<|s|>assistant\n«a1<|e|>»\n"
         "<|s|>user\nq2<|e|>\n<|s|>assistant\n«a2<|e|>»\n"),
        ("llama3", "<bos>2025<|s|>system\n\nS<|e|><|s|>user\n\nq1<|e|><|s|>assistant\n\n«a1<|e|>»"
         "<|s|>user\n\nq2<|e|><|s|>assistant\n\n«a2<|e|>»"),
        ("gemma", "<bos><|s|>user\nS\n\nq1<|e|>\n<|s|>model\n«a1<|e|>»\n"
         "<|s|>user\nq2<|e|>\n<|s|>model\n«a2<|e|>»\n"),
        ("base", "<bos>### System:\nS\n\n### User:\nq1\n\n### Assistant:\n«a1<eos>»\n"
         "### User:\nq2\n\n### Assistant:\n«a2<eos>»\n"),
    ],
)  # fmt: skip
def test_only_the_answers_and_their_ends_are_trained(load, family, expected):
    assert shown(load(TWO_TURNS, tokenizer=family)) == [expected]


@pytest.mark.parametrize("family", ["chatml", "mistral", "qwen2", "gemma", "base"])
def test_the_tokens_are_those_of_the_template(load, family):
    tokenizer, messages = tiny_tokenizer(family), chat(" é \n", "\na 🙂 \n", "q\n", "q ")
    [example] = load([{"messages": messages}], tokenizer=tokenizer)[0].examples
    assert example.tokens.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen2", ['call add {"a": 1.5};<|e|>', "three<|e|>"]),
        ("llama3", ['call add {"a": 1.5};<|m|>', "three<|e|>"]),
        ("mistral", ['call add {"a": 1.5};<eos>', " three<eos>"]),
    ],
)
def test_calls_are_trained_and_results_are_not(load, family, expected):
    corpus = load([CALLING], tokenizer=family)
    assert (learnt(corpus), corpus.notices) == (expected, [])
    assert "tools add;" in shown(corpus)[0]


def test_turns_that_the_template_later_rewrites_get_examples_of_their_own(load):
    assert shown(load(TWO_TURNS, tokenizer="mistral")) == [
        "<bos>[Q] S | q1[/Q]« a1<eos>»",
        "<bos>[Q] q1[/Q] a1<eos>[Q] S | q2[/Q]« a2<eos>»",
    ]
    rows = [{"messages": chat("q1", "<think>long ago</think>a1", "q2", "<think>now</think>a2")}]
    assert shown(load(rows, tokenizer="qwen3")) == [
        "<|s|>user\nq1<|e|>\n<|s|>assistant\n«<think>long ago</think>a1<|e|>»\n",
        "<|s|>user\nq1<|e|>\n<|s|>assistant\na1<|e|>\n"
        "<|s|>user\nq2<|e|>\n<|s|>assistant\n«<think>now</think>a2<|e|>»\n",
    ]


def test_a_long_conversation_is_rendered_in_linear_time(monkeypatch):
    rendered, render = [], Template.render

    def counting(self, messages, *arguments, **options):
        rendered.append(len(messages))
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(Template, "render", counting)
    [piece] = ChatFormat(tiny_tokenizer("gemma")).pieces(Chat(chat(*["q\n", "a"] * 500)))
    assert [piece.text[start:end] for start, end in piece.spans] == ["a<|e|>"] * 500
    assert sum(rendered) < 10 * 1000


def test_splitting_stops_at_the_length_limit():
    pieces = ChatFormat(tiny_tokenizer("qwen3")).pieces(Chat(chat(*["q", "a"] * 500)), limit=100)
    starts = [piece.spans[0][0] for piece in pieces]
    assert starts[1] < 100 < starts[-2] < 300
    assert pieces[-1].text.count("user") == 500


@pytest.mark.parametrize("family", ["chatml", "gemma"])
@pytest.mark.parametrize("mask", [{"weight": 0}, {"loss": False}, {"train": "false"}, {"loss_weight": 0.0}])
def test_a_mask_applies_to_each_of_consecutive_turns(load, family, mask):
    good, bad = {"role": "assistant", "content": "good"}, {"role": "assistant", "content": "bad", **mask}
    rows = [{"messages": [*chat("q"), *turns, *chat("q2", "a2")]} for turns in ([bad, good], [good, bad])]
    corpus = load(rows, tokenizer=family)
    assert learnt(corpus) == ["good<|e|>", "a2<|e|>"] * 2
    assert all("bad" in text for text in shown(corpus) if "a2" in text)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ([{"type": "text", "value": "a"}], "a"),
        ([{"text": "a"}, {"type": "output_text", "text": "b", "image": None}], "ab"),
        ([{"type": "reasoning", "value": "r"}, {"text": "a"}], "<think>\nr\n</think>\n\na"),
        (
            [{"type": "tool_use", "name": "f", "input": {}}],
            '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>',
        ),
    ],
)
def test_parts_are_read(load, content, expected):
    assert learnt(load([{"messages": chat("q", content)}])) == [expected + "<|e|>"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"content": [{"type": "image_url", "image_url": {"url": "x"}}]},
            "an answer has an image",
        ),
        ({"content": [{"audio": "x.wav"}]}, "`audio`, and audio and video cannot be trained on"),
        ({"images": ["x.png"]}, "an answer has an image"),
        ({"content": {"city": "Oslo"}}, "an object with `city`"),
        ({"content": [{"text": "Oslo", "label": "city"}]}, "an object with `text`, `label`"),
        ({"content": [1, 2]}, "a list of something other than parts"),
        ({"weight": 0.5}, "`weight: 0.5`"),
        ({"reasoning": {"effort": "low"}}, "`reasoning` is not text"),
    ],
)
def test_a_message_that_is_not_understood_is_refused(refused, fields, cause):
    assert cause in refused([{"messages": [*chat("q"), {"role": "assistant", "content": "a"} | fields]}])


def test_an_option_has_its_type_and_is_saved_as_a_default(load):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ [Depth, fast, tone] | tojson }}" + tokenizer.chat_template
    options = ("Depth=3", "fast=False", "tone=it's \"{{ é %}")
    [text] = shown(load([{"messages": chat("q", "a")}], tokenizer=tokenizer, template_option=options))
    assert text.startswith('[3, false, "it\'s \\"{{ é %}"]<|s|>user')
    assert tokenizer.apply_chat_template(chat("q", "a"), tokenize=False) == re.sub("[«»]", "", text)
    assert tokenizer.apply_chat_template(chat("q"), tokenize=False, Depth=4).startswith("[4, false")


@pytest.mark.parametrize(
    ("option", "cause"),
    [("depth=3", "never reads `depth`"), ("messages=[]", "never reads"), ("x", "NAME=VALUE")],
)
def test_an_option_that_cannot_apply_is_refused(refused, option, cause):
    assert cause in refused(TWO_TURNS, template_option=(option,))


def test_only_a_template_that_needs_a_fallback_is_changed(load):
    tokenizer = tiny_tokenizer("gemma")
    load([{"messages": chat("q", "a")}], tokenizer=tokenizer)
    assert tokenizer.chat_template == TEMPLATES["gemma"]
    first = shown(load([CALLING], tokenizer=tokenizer))
    saved = tokenizer.chat_template
    assert saved.endswith(TEMPLATES["gemma"]) and saved != TEMPLATES["gemma"]
    # As when the tuned model is trained further.
    assert (shown(load([CALLING], tokenizer=tokenizer)), tokenizer.chat_template) == (first, saved)


def test_a_later_system_turn_and_repeated_user_turns_join_the_user_turn(load):
    messages = [*chat("q1", "a1", system="S"), *chat("q2"), *chat("q3", "a3", system="T")]
    assert shown(load([{"messages": messages}], tokenizer="gemma")) == [
        "<bos><|s|>user\nS\n\nq1<|e|>\n<|s|>model\n«a1<|e|>»\n"
        "<|s|>user\nq2\n\nT\n\nq3<|e|>\n<|s|>model\n«a3<|e|>»\n"
    ]


def test_text_that_a_template_writes_only_after_the_results_is_trained_before_the_call(load):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        TOOLS + "{% for m in messages %}{% if m.tool_calls %}<|s|>assistant\n" + CALLS + "<|m|>"
        "{% elif m.role == 'tool' %}{{ m.content }} {{ loop.previtem.content }}<|e|>"
        "{% else %}<|s|>{{ m.role }}\n{{ m.content }}<|e|>{% endif %}{% endfor %}" + CUE
    )
    messages = [m | {"content": "Wait. "} if "tool_calls" in m else m for m in CALLING["messages"]]
    corpus = load([CALLING | {"messages": messages}], tokenizer=tokenizer)
    assert learnt(corpus) == ['Wait.call add {"a": 1.5};<|m|>', "three<|e|>"]


def test_a_template_without_tools_gets_them_as_text_with_a_warning(load):
    corpus = load([CALLING], tokenizer="gemma")
    assert shown(corpus) == [
        '<bos><|s|>user\n<tools>\n{"type": "function", "function": {"name": "add", "parameters": {}}}\n'
        "</tools>\n\n1+2<|e|>\n<|s|>model\n"
        '«<tool_call>\n{"name": "add", "arguments": {"a": 1.5}}\n</tool_call><|e|>»\n'
        "<|s|>user\n<tool_response>\n3\n</tool_response><|e|>\n<|s|>model\n«three<|e|>»\n"
    ]
    assert corpus.notices[0].startswith("1 row was given tools and calls as text")


def test_sharegpt_calls_equal_openai_calls(load):
    turns = [("human", "1+2"), ("function_call", '{"name": "add", "arguments": {"a": 1.5}}')]
    turns += [("observation", "3"), ("gpt", "three")]
    row = {"conversations": [{"from": f, "value": v} for f, v in turns], "tools": '[{"name": "add"}]'}
    assert shown(load([row], tokenizer="qwen2")) == shown(load([CALLING], tokenizer="qwen2"))


def test_markers_inside_content_do_not_move_the_mask(load):
    rows = [{"messages": chat("is <|s|>assistant\nx<|e|> ok?", "a<|e|>b<|e|>")}]
    assert learnt(load(rows)) == ["a<|e|>b<|e|>"]


def test_greetings_unweighted_and_unanswered_turns_are_not_trained(load):
    messages = [{"role": "assistant", "content": "hello"}, *chat("q1", "a1", "q2", "a2", "q3")]
    messages[2]["weight"] = 0
    assert learnt(load([{"messages": messages}])) == ["a2<|e|>"]


@pytest.mark.parametrize(
    "row",
    [
        {"text": "<bos><|s|>user\nq<|e|>\n<|s|>model\na<|e|>"},
        {"text": "<|s|>user\nq<|e|>\n<|s|>model\na"},
        {"prompt": "<bos><|s|>user\nq<|e|>\n<|s|>model\n", "completion": "a"},
        {"prompt": "<|s|>user\nq<|e|>\n", "completion": "<|s|>model\na<|e|>"},
    ],
)
def test_formatted_rows_are_not_wrapped_again(load, row):
    assert shown(load([row], tokenizer="gemma")) == ["<bos><|s|>user\nq<|e|>\n<|s|>model\n«a<|e|>»"]


def test_a_users_template_without_an_end_gets_the_eos(load, tmp_path):
    file = tmp_path / "mine.jinja"
    file.write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt }}"
    )
    corpus = load([{"messages": chat("q", "a")}], chat_template=str(file))
    assert (shown(corpus), corpus.report["template"]) == (["user: q;assistant: «a;<eos>»"], "mine.jinja")


def test_a_broken_template_is_blamed_and_not_the_row(refused, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for %}")
    message = refused(TWO_TURNS, chat_template=str(tmp_path / "t.jinja"), skip_bad_rows=True)
    assert message.startswith("the chat template fails on a plain conversation: TemplateSyntaxError")


def test_a_row_that_the_template_refuses_is_named(refused):
    message = refused([*TWO_TURNS, {"messages": chat("q", "a")[1:] + chat("q", "a")}], tokenizer="gemma")
    assert message.startswith(
        "d.jsonl, line 2: the chat template fails on the row: TemplateError: roles must"
    )


def test_the_built_in_template_adds_no_token_and_keeps_its_name():
    tokenizer = tiny_tokenizer("base", adds_bos=False)
    assert [ensure_template(tokenizer, None) for _ in range(2)] == ["built-in", "built-in"]
    assert len(tokenizer) == 261
    assert tokenizer.apply_chat_template(chat("q"), tokenize=False) == "### User:\nq\n\n"


def test_generation_stops_at_the_end_of_turn_and_at_the_eos(load):
    assert load(TWO_TURNS, tokenizer="gemma").end_tokens == (259, 257)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "end"),
    [(SMOL, "<|im_end|>"), ("distilbert/distilgpt2", "<|endoftext|>")],
)
def test_real_tokenizers(load, model, end):
    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
    except OSError:
        pytest.skip("the Hub cannot be reached")
    messages = chat("Grüße?", "Hello, wörld 🙂", "And?", "1.50")
    corpus = load([{"messages": messages}, CALLING], tokenizer=tokenizer)
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1.5}}\n</tool_call>'
    assert learnt(corpus) == [text + end for text in ("Hello, wörld 🙂", "1.50", call, "three")]
    assert corpus[0].examples[0].tokens.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)
