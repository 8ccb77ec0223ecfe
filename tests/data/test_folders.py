"""Folders, several sources, and splits."""

import json
import random

import datasets
import pytest

from tests.data.tiny import chat, learnt
from trainready_runtime.data.splits import splits_by_name


def qa(*answers):
    return "".join(json.dumps({"prompt": "q", "completion": answer}) + "\n" for answer in answers)


def answers(corpus):
    return [text.removesuffix("<|e|>").removesuffix("<eos>") for text in learnt(corpus)]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.fixture
def folder(tmp_path):
    def folder(files, name="set"):
        for file, text in files.items():
            (tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / file).write_text(text)
        return tmp_path / name

    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["billing.txt", "holidays.txt", "returns.txt", "staff-training.txt"],
        ["eye-test.txt", "staff-training.txt"],
        ["billing/a.md", "testing/b.md", "training/c.md"],
        ["README.md", "a.md", "b.md"],
        ["a.txt", "b.md", "c.md"],
        ["A.TXT", "b.txt", "deep/down/c.Md"],
    ],
)
def test_every_document_of_a_folder_is_trained(load, folder, names):
    corpus = load(folder({name: f"in {name}" for name in names}))
    assert (answers(corpus), corpus.notices) == ([f"in {name}" for name in names], [])


def test_each_file_has_its_own_format_and_shape(load, folder):
    files = {
        "feb.jsonl": qa("a"),
        "jan.JSON": json.dumps([{"messages": chat("q", "b")}]),
        "mar.csv": "instruction,output\nq,c\n",
        "notes.txt": "d",
    }
    corpus = load(folder(files))
    assert answers(corpus) == list("abcd")
    assert (corpus.report["rows"], corpus.report["shape"]) == (4, "completion + messages + alpaca + text")


def test_skipped_files_are_named(load, refused, folder):
    others = [".old.jsonl", "README.md", "guide.pdf", "run/train.log", "run/run.json", ".git/x.txt"]
    corpus = load(folder({"a.jsonl": qa("a")} | dict.fromkeys(others, "x")))
    assert answers(corpus) == ["a"]
    assert corpus.notices == ["in `set`, skipped as not data: `.old.jsonl`, `README.md`, `guide.pdf`, `run/`"]
    assert refused(folder({"a.pdf": "x"}, "pdfs")).startswith(
        "`pdfs` has no data file: it holds only `a.pdf`"
    )


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("train.csv Test.CSV dev.jsonl.gz", ["train", "test", "validation"]),
        ("shop_train.jsonl shop_val.jsonl", ["train", "validation"]),
        ("train/a.csv train/b.csv test/a.csv", ["train", "test"]),
        ("data/train_sft-00000-of-00001.parquet data/x-00000-of-00001-ab.parquet", ["train_sft", "x"]),
        ("train.csv test.csv stats.json", ["train", "test"]),
        ("train.csv more.csv", []),
        ("staff-training.csv eye-test.csv", []),
        ("faq.csv test.csv", []),
    ],
)
def test_names_make_splits_only_where_that_is_clear(names, splits):
    assert list(splits_by_name(names.split(), documents=False)) == splits


def test_the_chosen_split_is_reported(load, folder):
    path = folder({"train.jsonl": qa("a"), "test.csv": "prompt,completion\nq,b\n", "more.jsonl": qa("c")})
    assert load(path).notices == [
        "in `set`, skipped as in no split: `more.jsonl`",
        "`set` is a dataset with splits: `train` was read, and not `test`; `--split` chooses otherwise",
    ]
    assert answers(load(path, split="test+train")) == ["b", "a"]
    assert answers(load(path, as_validation=True)) == ["b"]


def test_a_single_file_named_like_a_split_counts_only_when_it_is_asked_for(load, folder):
    path = folder({"faq.jsonl": qa("a"), "none.csv": "prompt,completion\n", "test.jsonl": qa("b")})
    corpus = load(path)
    assert (answers(corpus), corpus.notices) == (["a", "b"], ["set/none.csv holds no rows"])
    assert answers(load(path, split="test")) == ["b"]
    assert answers(load(folder({"test 1.txt": "a", "test 2.txt": "b"}, "exams"))) == ["a", "b"]


def test_flags_that_cannot_apply_are_errors(load, refused, folder):
    flat, divided = (
        folder({"a.jsonl": qa("a")}),
        folder({"train.jsonl": qa("b"), "dev.jsonl": qa("c")}, "two"),
    )
    for source in (flat, flat / "a.jsonl"):
        assert refused(source, split="test").startswith("`--split test` cannot apply")
        assert refused(source, subset="en").startswith("`--subset en` cannot apply")
        assert answers(load(source, split="test", as_validation=True)) == ["a"]
    assert "neither a split nor a slice" in refused(flat, split="train[1]")
    assert refused(flat, split="train[5:]").endswith("check that `--split train[5:]` selects any")
    both = load((divided, flat), split="validation")
    assert answers(both) == ["c", "a"]
    assert "`set` has no splits, so all of it was read" in both.notices


def test_slices_take_the_rows_that_datasets_takes_and_keep_their_text(load, folder):
    cells = [f"{number:03}" for number in range(23)]
    path = folder({"a.csv": "prompt,completion\n" + "".join(f"q,{cell}\n" for cell in cells[:9])})
    (path / "b.jsonl").write_text(qa(*cells[9:]))
    draw = random.Random(0)
    for _ in range(12):
        unit, scale = draw.choice([("", 1), ("%", 4)])
        start, stop = draw.choice([0, 3, -20]) * scale, draw.choice([12, 25, -2]) * scale
        split = f"train[{start}{unit}:{stop}{unit}]"
        [bounds] = datasets.ReadInstruction.from_spec(split).to_absolute({"train": len(cells)})
        assert answers(load(path, split=split)) == cells[bounds.from_ : bounds.to], split
    assert answers(load(path / "a.csv", split="train[:2]")) == ["000", "001"]


def test_a_slice_of_a_dataset_with_a_card_keeps_its_text(load, folder):
    card = "---\nconfigs:\n- config_name: default\n  data_files: a.csv\n---\n"
    path = folder({"README.md": card, "a.csv": "prompt,completion\nq,007\nq,1.50\nq,3\n"})
    assert answers(load(path, split="train[:2]")) == ["007", "1.50"]


def test_sources_are_read_in_order_and_columns_apply_where_they_exist(load, refused, folder):
    one = folder({"d.csv": "src,tgt\nq,a\n"}, "one") / "d.csv"
    two = folder({"d.csv": "prompt,completion\nq,b\n"}, "two") / "d.csv"
    corpus = load((two, one), columns=("prompt=src", "completion=tgt"))
    assert answers(corpus) == ["b", "a"]
    assert [sample["where"] for sample in corpus.samples(2)] == [f"{two}, line 2", f"{one}, line 2"]
    assert refused((two, two), columns=("prompt=src",)).startswith("no row has the column `src`")


def test_class_labels_are_trained_as_their_names(load, tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "ok"]))
    rows = datasets.Dataset.from_dict({"text": list("abc"), "label": [1, 0, -1]}, features)
    rows.save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "set/d.parquet")
    for name in ("saved", "set", "set/d.parquet"):
        corpus = load(tmp_path / name, columns=("prompt=text", "completion=label"))
        assert (answers(corpus), corpus.report["nothing_to_learn"]) == (["ok", "no"], 1)


def test_a_run_that_began_on_part_of_a_folder_resumes_on_that_part(load, folder):
    path = folder({"billing.txt": "a", "staff-training.txt": "b"})
    before = load(path / "staff-training.txt").report["fingerprint"]
    resumed = load(path, resumed=before)
    assert (answers(resumed), resumed.report["fingerprint"]) == (["b"], before)
    assert "by the rules of the release that began this run" in resumed.notices[0]
    today = load(path, resumed=load(path).report["fingerprint"])
    assert (answers(today), today.notices) == (["a", "b"], [])
