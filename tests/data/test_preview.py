"""The first rows that studio shows, and the roles that it says their columns have."""

import json

import pytest

from trainready_runtime.core.settings import Settings
from trainready_runtime.data.preview import preview


@pytest.fixture
def shown(tmp_path):
    def show(name, content, *, one_of_many=False, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return preview(str(tmp_path / name), Settings(**options), tmp_path, one_of_many=one_of_many)

    return show


def roles(table):
    return {column["name"]: column["role"] for column in table["columns"]}


def texts(table):
    return [[cell["text"] for cell in row] for row in table["rows"]]


@pytest.mark.parametrize(
    "content",
    [
        "Frage,Antwort\n007,b\nc,d\n",
        "\ufeffFrage;Antwort\r\n007;b\r\nc;d\r\n",
        "Unsere Fragen\n\nFrage;Antwort\n007;b\nc;d\n",
        "Stand, März, 2026\nFrage\tAntwort\n007\tb\nc\td\n",
        'Frage,Antwort\n007,b\nc,"d\nand, with, more, commas"\n',
    ],
)
def test_a_header_of_unknown_names_is_found_and_training_then_reads_the_same_rows(shown, content):
    unknown = shown("a.csv", content)
    assert roles(unknown) == {"Frage": None, "Antwort": None}
    assert "match no known row format" in unknown["problem"]["message"]
    known = shown("a.csv", content, columns=("prompt=frage", "completion=antwort"))
    assert (roles(known), known["problem"]) == ({"Frage": "prompt", "Antwort": "completion"}, None)
    assert texts(known) == texts(unknown)
    assert texts(known)[0] == ["007", "b"]


def test_a_single_unknown_column_is_shown(shown):
    table = shown("a.csv", "Satz\neins\nzwei; drei\nvier\n")
    assert (roles(table), texts(table)) == ({"Satz": None}, [["eins"], ["zwei; drei"], ["vier"]])


def test_detected_roles_are_those_of_training(shown):
    table = shown("a.csv", "id,Instruction,Input,Output\n1,a,b,c\n")
    assert roles(table) == {"id": None, "Instruction": "prompt", "Input": "input", "Output": "completion"}
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    assert roles(shown("a.jsonl", json.dumps({"verlauf": chat}))) == {"verlauf": "messages"}


def test_a_sheet_or_a_split_that_is_meant_for_another_source_does_not_apply(shown):
    options = {"subset": "Sheet2", "split": "test"}
    assert "cannot apply" in shown("a.csv", "text\na\n", **options)["problem"]["message"]
    assert texts(shown("a.csv", "text\na\n", one_of_many=True, **options)) == [["a"]]


@pytest.mark.parametrize(
    ("name", "content", "problem", "rows"),
    [
        ("a.csv", "text\né\n".encode("cp1252"), "not valid UTF-8", []),
        ("a.xlsx", "text", "cannot be read as a workbook", []),
        ("a.jsonl", "", "has no rows", []),
        ("a.jsonl", '{"text": "a"}\n{"text"\n{"text": "b"}\n', "line 2", [["a"], ["b"]]),
        ("a.csv", "image,question,answer\ngone.png,a,b\n", "`gone.png`", [["gone.png", "a", "b"]]),
    ],
)
def test_a_fault_is_named_beside_whatever_could_be_read(shown, name, content, problem, rows):
    table = shown(name, content)
    assert problem in table["problem"]["message"]
    assert texts(table) == rows


def test_raw_text_has_no_columns(shown):
    table = shown("a.md", "word " * 1000)
    assert (table["columns"], texts(table)) == ([], [["word " * 200 + "…"]])
