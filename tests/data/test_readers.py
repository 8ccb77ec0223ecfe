import csv
import gzip
import io
import json
import random
from unittest import mock

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.data.tiny import learnt, shown
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import Settings
from trainready_runtime.data import json_rows
from trainready_runtime.data.columns import find_layout
from trainready_runtime.data.files import read_file
from trainready_runtime.data.reading import ReadOptions
from trainready_runtime.data.records import ROW_LIMIT
from trainready_runtime.data.tables import read_table

ROWS = [{"prompt": "é, q", "completion": "two\nlines"}, {"prompt": "NA", "completion": "007"}]
CSV = 'prompt,completion\n"é, q","two\nlines"\nNA,007\n'
TSV = 'prompt\tcompletion\né, q\t"two\nlines"\nNA\t007\n'
JSONL = "\n".join(map(json.dumps, ROWS))
GOOD = '{"prompt": "q", "completion": "a"}\n'
SAVED = {
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.CSV": CSV.replace("\n", "\r\n"),
    "excel.txt": TSV.replace("\n", "\r\n").encode("utf-16"),
    "tabs.csv": TSV,
    "semicolons.csv": "sep=;\n" + TSV.replace("\t", ";"),
    "titled.csv": 'Our data, as of May\n\n Prompt ,COMPLETION,\n,,\n"é, q","two\nlines",\n\nNA,007,\n',
    "title-like-a-column.csv": "Chat\n\n" + CSV,
    "indexed.csv": ',prompt,completion\n0,"é, q","two\nlines"\n1,NA,007\n',
    "joined.csv": CSV.replace("NA", "\ufeffprompt,completion\nNA"),
    "lines.json": JSONL.replace("}\n", "}\r\n\r\n{}\n"),
    "array.jsonl": json.dumps(ROWS, indent=2).encode("utf-16"),
    "pretty.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "notepad.jsonl.txt": JSONL,
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_tokens(load, name):
    assert shown(load(SAVED[name], name)) == shown(load(ROWS))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.csv", "Frage;Größe\nq;a\n"),
        ("d.csv", "foo,bar\n" + "q,a\n" * 20_000 + "é,a\n"),
        ("d.jsonl", GOOD + '{"prompt": "é", "completion": "a"}'),
        ("d.md", "é!"),
    ],
    ids=["header", "late", "json", "text"],
)
def test_another_encoding_is_refused_first_and_is_never_skipped(refused, name, text):
    said = refused(text.encode("cp1252"), name, skip_bad_rows=True)
    assert "is not valid UTF-8 | name its encoding, such as `--encoding cp1252`" in said
    assert "--skip-bad-rows" not in said


@pytest.mark.parametrize("encoding", ["cp1252", "gb18030", "mac_roman", "utf-16-le", "utf-32", "utf-8"])
def test_the_encoding_that_is_named_is_used(load, encoding):
    assert shown(load(CSV.encode(encoding), "d.csv", encoding=encoding)) == shown(load(ROWS))


def test_an_encoding_that_would_garble_utf8_is_refused(refused):
    assert refused(CSV, "d.csv", encoding="cp1252").startswith("d.csv is UTF-8, and `--encoding cp1252`")


def test_values_stay_as_typed(load):
    typed = ["1.50", "1e3", "42", "true", '{"a": [1]}']
    lines = [f'{{"prompt": "q", "completion": {value}}}' for value in [*typed, '"2024-01-02"']]
    assert learnt(load("\n".join(lines))) == [f"{value}<|e|>" for value in [*typed, "2024-01-02"]]
    assert learnt(load("prompt,completion\nq,None\nq,1.50\n", "d.csv")) == ["None<|e|>", "1.50<|e|>"]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "q", "completion": "a"', "the row is not valid JSON (Expecting ',' delimiter)"),
        (
            b'{"prompt": "\\ud83d", "completion": "a"}',
            "the text holds half of a Unicode character, such as a lone `\\ud83d`",
        ),
        (b'{"prompt": "q"}', "the row has no `completion`"),
        (b'{"prompt": "", "completion": "a"}', "the row has no prompt"),
        (b'{"prompt": "q", "prompt": "r"}', "the row is not valid JSON (the key 'prompt' is given twice)"),
        (b'"text"', "the row is not a JSON object"),
        (b'{"a": ' + b"[" * 64 + b"]" * 64 + b"}", "the row is nested more than 64 levels deep"),
        (b'{"a": ' + b"[" * 10**5, "the row is nested more than 64 levels deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_stops_the_run_or_is_counted(load, refused, line, problem):
    content = GOOD.encode() + b"\n" + line + b"\n" + GOOD.encode()
    assert refused(content).startswith(f"d.jsonl, line 3: {problem} | ")
    corpus = load(content, skip_bad_rows=True)
    assert (len(corpus), corpus.report["bad_rows"]) == (2, 1)
    assert f"(d.jsonl, line 3: {problem})" in corpus.notices[0]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("d.csv", CSV + "a,b,c\n", "d.csv, line 5: the row has 3 cells for 2 columns"),
        ("d.csv", CSV + 'a,"b\nc,d\n', "d.csv, line 5: a quote is left open or stray"),
        ("d.csv", CSV.encode("cp1252"), "d.csv, line 2: the text is not valid UTF-8"),
        ("d.csv", CSV.encode("utf-16-le"), "d.csv, line 1: the text holds a NUL"),
        (
            "d.csv",
            "Title\nfoo;bar\nx;text\n",
            "d.csv, line 2: the columns `foo`, `bar` match no known row format",
        ),
        ("d.csv", "prompt,answer,Answer\nq,a,b\n", "d.csv, line 1: there are two columns named `answer`"),
        ("d.csv", 'messages\n"[{""role"": ""x""}]"\n', "d.csv, line 2: message 1 has the role `x`"),
        ("d.json", f"[\n{GOOD},\n", "d.json, line 4: the file ends before its closing `]`"),
        ("d.json", '[{\n"a": 1,\n"b" 2}]', "d.json, line 3: the row is not valid JSON"),
        ("d.txt", b"one\ntwo\ncaf\xe9", "d.txt, line 3: the text is not valid UTF-8"),
        ("d.xlsx", b"PK", "d.xlsx cannot be read as a workbook"),
        ("d.csv", f"```csv\n{CSV}```", "d.csv, line 1: the data is inside a Markdown code fence"),
        ("d.docx", b"PK", "d.docx is not in a supported format"),
        ("d.tsv", 'prompt\tanswer\na\t"b\nc\t15"\n', "d.tsv, line 2: a quote joins 2 lines"),
        ("d.csv.gz", b"not gzip", "d.csv.gz cannot be read"),
    ],
)
def test_the_cause_and_the_line_are_named(refused, name, content, cause):
    assert refused(content, name).startswith(cause)


@pytest.mark.parametrize(("name", "start"), [("d.json", '[\n{"text": "'), ("d.csv", "text\n")])
def test_a_row_past_the_limit_is_refused(refused, name, start):
    assert refused(start + "x" * (ROW_LIMIT + 9), name).startswith(f"{name}, line 2: the row is longer than")


cells = st.text(st.characters(codec="utf-8", exclude_characters="\r\0") | st.sampled_from('\n",;\t []{}\\'))
tables = st.lists(st.fixed_dictionaries({"prompt": cells, "completion": cells}), max_size=5)


@seed(0)
@settings(max_examples=60)
@given(tables, st.booleans(), st.sampled_from([None, 2]), st.integers(1, 40))
def test_json_is_read_back_with_its_lines_wherever_the_buffer_ends(rows, array, indent, block):
    parts = [json.dumps(row | {"n": [-1.5e9, True]}, indent=indent) for row in rows]
    text = "[" + ",\n".join(parts) + "]" if array else "\n".join(parts)
    with mock.patch.object(json_rows, "_BLOCK", block):
        records = list(json_rows.read_json(io.StringIO(text), "d"))
    height = 8 if indent else 1
    assert records == [(f"d, line {1 + i * height}", json.loads(part)) for i, part in enumerate(parts)]


@seed(0)
@settings(max_examples=60)
@given(tables, st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n"]))
def test_tables_are_read_back_with_their_lines(rows, separator, newline):
    file, expected = io.StringIO(), []
    writer = csv.DictWriter(file, ["prompt", "completion"], delimiter=separator, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        expected.append((f"d, line {len(file.getvalue().split(chr(10)))}", row))
        writer.writerow(row)
    saved = io.StringIO(file.getvalue().replace("\n", newline), newline=None)
    reading = ReadOptions(lambda names: len(find_layout(names, Settings()).required), pytest.fail)
    try:
        assert list(read_table(saved, "d", ",", reading)) == expected
    except Failure as failure:  # such a file is also TSV with no quoting, and other rows
        assert separator == "\t"
        assert "each look like a row" in failure.cause


@pytest.mark.parametrize("name", SAVED)
def test_a_damaged_file_gives_rows_or_a_clear_error(tmp_path, name):
    draw = random.Random(name)
    whole = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    reading = ReadOptions(lambda names: len(find_layout(names, Settings()).required), lambda _: None)
    blames = set()
    for _ in range(100):
        at = draw.randrange(len(whole))
        noise = bytes(draw.choices(b'"[]{},;\t\r\n\\\0\xff:1', k=draw.randrange(3)))
        (tmp_path / name).write_bytes(whole[:at] + noise + whole[at + draw.choice([0, 1, 9, 999]) :])
        try:
            list(read_file(tmp_path / name, name, reading))
        except Failure as failure:
            blames.add(failure.blame)
    assert blames == {"input"}


def test_rows_wrapped_in_one_object_are_read(load, refused):
    assert shown(load(json.dumps({"version": 2, "data": ROWS}, indent=2), "d.json")) == shown(load(ROWS))
    said = refused([{"data": [*ROWS, 7]}])
    assert said.startswith("d.jsonl, line 1, row 3 of `data`: the row is not a JSON")
    assert "the columns `a`, `b` match no known row format" in refused([{"data": [{"a": "q", "b": "r"}]}])
    assert "several lists: `train`, `test` | save each" in refused([{"train": ROWS, "test": ROWS}])
    assert "the columns `turns` match no known row format" in refused([{"turns": [{"text": "a"}]}] * 2)
