import json
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.data.tiny import chat, learnt

ROWS = [{"prompt": "q", "completion": "007"}, {"prompt": "q", "completion": "2024-01-02"}]
LEARNT = ["007<|e|>", "2024-01-02<|e|>"]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def parquet(path, rows):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def test_parquet_rows_are_named_by_number(load, refused, tmp_path):
    assert learnt(load(parquet(tmp_path / "d[1].PARQUET", ROWS))) == LEARNT
    bad = parquet(tmp_path / "d.parquet", [*ROWS, {"prompt": None, "completion": "a"}])
    assert refused(bad).startswith("d.parquet, row 3: the row has no prompt")
    assert refused(b"no parquet", "e.parquet").startswith("e.parquet cannot be read")


def test_arrow_adds_no_arguments_to_a_call(load, tmp_path):
    calls = [[{"function": {"name": "f", "arguments": {key: 1}}}] for key in "ab"]
    rows = [{"messages": [*chat("q"), {"role": "assistant", "tool_calls": call}]} for call in calls]
    corpus = load(parquet(tmp_path / "d.parquet", rows), tokenizer="qwen2")
    assert learnt(corpus) == ['call f {"a": 1};<|e|>', 'call f {"b": 1};<|e|>']


def test_a_folder_is_read_by_split_and_keeps_its_text(load, refused, tmp_path):
    (folder := tmp_path / "set").mkdir()
    (folder / "train.csv").write_text("prompt,completion\nq,007\nq,1.50\n")
    (folder / "test.csv").write_text("prompt,completion\nq,NA\n")
    assert learnt(load(folder)) == ["007<|e|>", "1.50<|e|>"]
    assert load(folder, split="test").samples(1)[0]["where"] == "set/test.csv, line 2"
    assert refused(folder, split="dev") == "`set` has no split `dev` | give `--split` one of: train, test"


def test_a_folder_with_subsets_needs_one_named(load, refused, tmp_path):
    folder = parquet(tmp_path / "set/one.parquet", ROWS).parent
    parquet(folder / "two.parquet", ROWS[::-1])
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.parquet\n" for name in ("one", "two"))
    (folder / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    assert refused(folder).endswith("give `--subset` one of: 'one', 'two'")
    assert learnt(load(folder, subset="two", split="train[:1]")) == LEARNT[1:]


def test_a_saved_dataset_is_read(load, tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert learnt(load(tmp_path / "saved")) == LEARNT


def test_a_missing_file_is_not_looked_up_on_the_hub(refused):
    assert refused(Path("train.jsonl")).startswith("`train.jsonl` does not exist")


@pytest.mark.slow
def test_hub_datasets_and_their_errors(tmp_path):
    parquet(tmp_path / "arrow/train.parquet", ROWS[:1])
    (tmp_path / "lines").mkdir()
    (tmp_path / "lines/train.jsonl").write_text(json.dumps(ROWS[1]))
    for name in ("named", "folder"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (7, 5)).save(tmp_path / name / "a.png")
    named = [json.dumps({"image": path}) for path in ("./a.png", "gone.png", "../folder/a.png")]
    (tmp_path / "named/train.jsonl").write_text("\n".join(named))
    (tmp_path / "folder/metadata.csv").write_text("file_name,caption\na.png,c\n")
    names = ["org/arrow", "org/lines", "org/named", "org/folder", "org/gated", "org/missing"]
    command = [sys.executable, Path(__file__).with_name("hub_stand_in.py"), tmp_path, *names]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert list(map(json.loads, output.splitlines())) == [
        [["org/arrow, row 1", ROWS[0]]],
        [["org/lines/train.jsonl, line 1", ROWS[1]]],
        [
            7,
            *(
                f"the image `{path}` is not among the dataset's files"
                for path in ("gone.png", "../folder/a.png")
            ),
        ],
        [7],
        "`org/gated` is gated",
        "`org/missing` is not a file or folder, and the Hub does not have it or refuses it",
    ]


def test_a_parquet_column_of_json_is_decoded(load, tmp_path):
    features = datasets.Features(prompt=datasets.List(datasets.Json()), completion=datasets.Value("string"))
    rows = [{"prompt": chat("q0", "a0", "q"), "completion": "a"}]
    datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / "d.parquet")
    assert learnt(load(tmp_path / "d.parquet")) == ["a0<|e|>", "a<|e|>"]
