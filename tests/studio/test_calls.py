"""The repair of tool calls: it finds the plain meaning, and never makes one up."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from trainready.studio.calls import ParsedCall, in_text

SEARCH = {"properties": {"query": {"type": "string"}, "count": {"type": "integer"}}, "required": ["query"]}
SCHEMAS = {"web_search": SEARCH, "now": {}}


def tagged(text):
    return f"<tool_call>{text}</tool_call>"


def call(query, count, name="web_search", key="arguments"):
    return json.dumps({"name": name, key: {"query": query, "count": count}}, ensure_ascii=False)


FLAWS = {
    "no tags": call,
    "no closing tag": lambda *values: f"<tool_call>{call(*values)}",
    "a fence": lambda *values: f"```json\n{call(*values)}\n```",
    "a list of one": lambda *values: tagged(f"[{call(*values)}]"),
    "a brace too few": lambda *values: tagged(call(*values)[:-1]),
    "a brace too many": lambda *values: tagged(call(*values) + "}"),
    "a comma too many": lambda *values: tagged(call(*values)[:-2] + ",}}"),
    "Python's quotes": lambda *values: tagged(repr(json.loads(call(*values)))),
    "bare keys": lambda query, count: tagged(
        f'{{name: "web_search", arguments: {{query: {json.dumps(query)}, count: {count}}}}}'
    ),
    "a Python call": lambda query, count: f"web_search(query={query!r}, count={count})",
    "another case": lambda *values: tagged(call(*values, name="WebSearch")),
    "another key": lambda *values: tagged(call(*values, key="parameters")),
    "a quoted number": lambda query, count: tagged(call(query, str(count))),
    "flat arguments": lambda query, count: json.dumps({"tool": "web_search", "query": query, "count": count}),
}
code = st.text("ab1é日 \n\t\\\"'{}[],:`/#")
anything = st.tuples(code, st.text(), code).map("".join)
counts = st.integers(-999, 999)


@given(anything, counts)
def test_a_sound_call_is_taken_as_it_is(query, count):
    wanted = ParsedCall("web_search", {"query": query, "count": count}, repaired=False)
    assert in_text(f"Looking. {tagged(call(query, count))}", SCHEMAS) == ("Looking.", [wanted])


@given(code, counts)
def test_a_flawed_call_is_repaired_and_marked(query, count):
    wanted = ParsedCall("web_search", {"query": query, "count": count}, repaired=True)
    for flaw, written in FLAWS.items():
        assert in_text(written(query, count), SCHEMAS) == ("", [wanted]), flaw


@given(anything, counts)
@example("\f", 0)
def test_a_repair_is_exact_or_the_text_stays(query, count):
    wanted = ParsedCall("web_search", {"query": query, "count": count}, repaired=True)
    for flaw, written in FLAWS.items():
        text = written(query, count)
        assert in_text(text, SCHEMAS) in [("", [wanted]), (text, [])], flaw


@given(anything, counts, st.data())
def test_a_call_that_breaks_off_within_its_arguments_stays_text(query, count, data):
    whole = f"<tool_call>{call(query, count)}"
    text = whole[: data.draw(st.integers(0, len(whole) - 2))]
    assert in_text(text, SCHEMAS) == (text, [])


@pytest.mark.parametrize(
    "text",
    [
        tagged(call("cats", 1, name="search")),
        tagged('{"name": "web_search", "arguments": {"count": 1}}'),
        tagged('{"name": "web_search", "arguments": {"query": "a"}, "count": 1}'),
        tagged('{"name": "web_search", "arguments": {"query": "a", "query": "b",}}'),
        tagged('{"name": "web_search", "arguments": {"query": "a", "count": NaN}}'),
        json.dumps({"name": "now", "description": "The time", "parameters": {}}),
        f"You could write {call('cats', 1)} to search.",
        "web_search('cats')",
        "web_search(query=open('file').read())",
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_an_ambiguous_call_stays_text(text):
    assert in_text(text, SCHEMAS) == (text, [])
