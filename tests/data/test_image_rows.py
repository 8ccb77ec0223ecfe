"""Images in every form that users have give the same example, and bad ones a message with the row."""

import base64
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pytest
from PIL import Image
from transformers import AutoTokenizer

from tests.data.test_columns import hinted
from tests.data.tiny import chat, shown
from tests.runtime.image_models import save_image_model, save_picture
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import IMAGE_FOLDERS
from trainready_runtime.core.settings import Settings
from trainready_runtime.data import image_sources
from trainready_runtime.data.image_rows import ImageOptions
from trainready_runtime.data.images import store_image_file
from trainready_runtime.train.rows import Reader

QA = {"question": "q", "answer": "a"}
A, B = "[a.png, 96x64: 7 tokens]", "[b.png, 64x96: 7 tokens]"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_image_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def load(load, model, tmp_path, monkeypatch):
    """Reads for a tiny SmolVLM at one tile an image. `a.png` and `b.png` lie beside the data."""
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    save_picture(tmp_path / "a.png", 0)
    save_picture(tmp_path / "b.png", 1, (64, 96))
    options = ImageOptions(model, tmp_path / "scratch/images", 16)
    return partial(load, tokenizer=AutoTokenizer.from_pretrained(model), images=options)


def asking(*parts, **fields):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "a"}], **fields}


def fingerprint(corpus):
    return corpus.report["fingerprint"]


def test_every_form_of_a_row_gives_the_same_example(load, tmp_path):
    data = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    uri = f"data:image/png;base64,{data}"
    parts = [
        {"type": "image", "image": "a.png"},
        {"type": "image", "path": str(tmp_path / "a.png")},
        {"type": "image", "url": (tmp_path / "a.png").as_uri()},
        {"type": "image", "base64": data},
        {"image": uri},
        {"type": "image_url", "image_url": {"url": uri, "detail": "high"}},
        {"type": "input_image", "image_url": uri},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        {"inlineData": {"mimeType": "image/png", "data": data}},
    ]
    rows = [
        *(asking(part, "q") for part in parts),
        asking({"type": "image", "text": None}, "q", images=["a.png"]),
        asking({"type": "image"}, "<image>\nq", image="a.png"),
        asking(parts[0], "q", image="a.png"),
        {"messages": [{"role": "user", "content": "q", "images": [data]}, *chat("q", "a")[1:]]},
        {"messages": chat("q", "a"), "images": ["a.png"]},
        {"messages": chat("<image>q", "a"), "Image": " ./a.png "},
        {"messages": chat("<image>\nq", "a"), "image_path": ".\\a.png"},
        {"messages": chat("q", "a"), "img": uri},
        {"messages": chat("q", "a"), "image": {"path": "a.png", "bytes": None}},
    ]
    corpus = load(rows)
    assert (shown(corpus)[0], corpus.notices) == (f"u:{A}q</s>a:«a</s>»", [])
    examples = [corpus[index].examples[0] for index in range(len(corpus))]
    assert len(examples) == len(rows)
    assert len({(example.tokens.tobytes(), example.images[0].digest) for example in examples}) == 1
    assert all(example.images[0].open() == examples[0].images[0].open() for example in examples)


def test_every_kind_of_source_gives_the_same_example(load, tmp_path):
    expected = fingerprint(load([QA | {"image": "a.png"}]))
    picture = (tmp_path / "a.png").read_bytes()
    for name in ("csv/train", "csv/test", "jsonl"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "1.png").write_bytes(picture)
    (tmp_path / "csv/train/metadata.csv").write_text("Pictures\nfile_name;question;answer\n1.png;q;a\n")
    (tmp_path / "csv/test/metadata.csv").write_text("file_name,question,answer\n1.png,held,out\n")
    (tmp_path / "jsonl/metadata.jsonl").write_text(json.dumps({"file_name": "1.png"} | QA))
    table = datasets.Dataset.from_list([QA | {"scan": {"bytes": picture, "path": None}}])
    table = table.cast_column("scan", datasets.Image())
    table.to_parquet(tmp_path / "d.parquet")
    table.save_to_disk(tmp_path / "saved")

    for source in ("csv", "jsonl", "d.parquet", "saved"):
        assert fingerprint(load(tmp_path / source)) == expected, source
    assert load(tmp_path / "jsonl").notices == []
    llava = {
        "image": "a.png",
        "conversations": [{"from": "human", "value": "<image>\nq"}, {"from": "gpt", "value": "a"}],
    }
    assert fingerprint(load(json.dumps([llava]), "d.json")) == expected
    assert (
        fingerprint(
            load(
                [
                    {
                        "prompt": asking({"type": "image", "image": "a.png"}, "q")["messages"][0]["content"],
                        "completion": "a",
                    }
                ]
            )
        )
        == expected
    )


def test_rows_may_have_no_image_or_several(load):
    corpus = load(
        "images,question,answer\n"
        ",plain,a\n"
        "a.png;b.png,both,a\n"
        "\"['b.png' 'a.png']\",Is <image> like <image>?,a\n"
        '"[""b.png""]",,a\n',
        "d.csv",
    )
    assert shown(corpus) == [
        "u:plain</s>a:«a</s>»",
        f"u:{A}{B}both</s>a:«a</s>»",
        f"u:Is {B} like {A}?</s>a:«a</s>»",
        f"u:{B}</s>a:«a</s>»",
    ]
    assert [corpus.report[key] for key in ("images", "image_tokens", "image_size")] == [5, 35, 16]
    assert corpus.image_counts.tolist() == [0, 2, 2, 1]
    assert "images" not in corpus.samples(1)[0]
    assert corpus.samples(2)[1]["images"][1] == {
        "name": "b.png", "width": 64, "height": 96, "start": 9, "tokens": 7, "marker": B
    }  # fmt: skip
    numbered = load([QA | {"image_10": "a.png", "image_2": "b.png", "image_3": None}])
    assert shown(numbered) == [f"u:{B}{A}q</s>a:«a</s>»"]


@pytest.mark.parametrize("column", ["text", "caption", "label", "answer"])
def test_an_image_alone_is_the_prompt_of_its_caption(load, refused, column):
    corpus = load(f"file_name,{column}\na.png,A fox\n", "metadata.csv")
    assert (shown(corpus), corpus.report["shape"]) == ([f"u:{A}</s>a:«A fox</s>»"], "captions")
    assert "line 3: the row has no image" in refused(f"file_name,{column}\na.png,x\n,y\n", "metadata.csv")


def test_a_question_is_not_taken_for_a_caption(load, refused):
    rows = [{"image": "a.png", "text": "q", "answer": "a"}]
    assert shown(load(rows, columns=hinted(refused(rows))[0])) == [f"u:{A}q</s>a:«a</s>»"]
    assert "match no known row format" in refused([{"image": "a.png", "frage": "q", "answer": "a"}])


def test_captions_mix_with_a_source_whose_columns_are_named(load, tmp_path):
    (tmp_path / "text.csv").write_text("src,tgt\nq,a\n")
    (tmp_path / "images.csv").write_text("image,caption\na.png,c\n")
    corpus = load((tmp_path / "text.csv", tmp_path / "images.csv"), columns=("prompt=src", "completion=tgt"))
    assert shown(corpus) == ["u:q</s>a:«a</s>»", f"u:{A}</s>a:«c</s>»"]


def test_a_text_corpus_with_file_names_stays_raw_text(load):
    corpus = load("file_name,text\nnotes.txt,Once\n", "metadata.csv")
    assert (corpus.report["shape"], corpus.processor, "images" in corpus.report) == ("text", None, False)
    wrapped = json.dumps({"name": "n", "description": "d", "data": [QA, QA]})
    assert len(load(wrapped, "d.json")) == 2


def test_preference_rows_keep_their_images(load):
    pair = {"image": "a.png", "prompt": "q", "chosen": "yes", "rejected": "no"}
    for method in ("dpo", "orpo"):
        assert shown(load([pair], method=method)) == [f"u:{A}q</s>a:«yes</s>»", f"u:{A}q</s>a:«no</s>»"]
    whole = {"images": ["b.png"], "chosen": chat("<image>q", "yes"), "rejected": chat("<image>q", "no")}
    assert shown(load([whole], method="dpo"))[1] == f"u:{B}q</s>a:«no</s>»"
    rows = [
        QA | {"image": name, "label": label} for name, label in [("a.png", 1), ("b.png", 0), ("a.png", 0)]
    ]
    assert load(rows, method="kto").prompt_groups().tolist() == [0, 1, 0]


def test_a_row_is_never_cut_inside_an_image(load, refused):
    row = {"messages": chat("<image>q", "a", "<image>r", "bbbb"), "images": ["a.png", "b.png"]}
    whole = load([row])[0].examples[0]
    (_, first_end), (start, end) = whole.image_spans
    for limit in (start, start + 1, end - 1, end + 1):
        corpus = load([row], max_length=limit)
        assert shown(corpus) == [f"u:{A}q</s>a:«a</s>»"]
    assert "a lower `--image-size`" in corpus.notices[0]
    assert shown(load([row], max_length=len(whole) - 2))[0].endswith(f"{B}r</s>a:«bbb»")
    assert "no answer in the first" in refused([row], max_length=first_end - 1)
    assert (len(whole.cut(end - 1)), len(whole.cut(end - 1).images)) == (start, 1)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (QA | {"image": "gone.png"}, "the image `gone.png` does not exist in"),
        (QA | {"image": "x" * 5000}, "does not exist in"),
        (QA | {"image": "a\0.png"}, "does not exist in"),
        (QA | {"image": "."}, "does not exist in"),
        (QA | {"image": "d.jsonl"}, "the image `d.jsonl` is not an image"),
        (QA | {"image": "data:image/png;base64,A"}, "not valid base64"),
        (QA | {"image": "s3://bucket/a.png"}, "not a file or an HTTP URL"),
        (QA | {"image": {"width": 3}}, "not a path, a URL, a data URI or bytes"),
        (QA | {"image": "clip.mp4"}, "audio and video cannot be trained on"),
        (QA | {"image": "a.png", "question": "<image> or <image>"}, "places of 2 images, and the row has 1"),
        (QA | {"image": None, "question": "<image>\nq"}, "place of 1 image, and the row has no image"),
        (QA | {"image": "a.png", "answer": "an <image> tag"}, "the model reserves that token"),
        ({"question": [{"type": "image"}], "answer": "a"}, "place of 1 image, and the row has no image"),
        ({"question": [{"type": "video", "source": "v"}], "answer": "a"}, "audio and video cannot be"),
        ({"question": [{"type": "image", "image": "a.png"}], "answer": "a", "image": "b.png"}, "do not show"),
    ],
)
def test_a_bad_image_is_a_bad_row(load, refused, row, problem):
    rows = [QA | {"image": "a.png"}, row]
    said = refused(rows)
    assert said.startswith("d.jsonl, line 2: ")
    assert problem in said
    corpus = load(rows, skip_bad_rows=True)
    assert (len(corpus), corpus.report["bad_rows"]) == (1, 1)


def test_the_image_token_is_never_trained_as_text(load, refused):
    for rows in ([QA | {"question": "<image>\nq"}], [{"text": "an <image> tag"}]):
        assert "the text has `<image>` where there is no image" in refused(rows)
    assert "d.txt: the text has `<image>`" in refused("an <image> tag", "d.txt", skip_bad_rows=True)
    assert "trained without its image" in refused([QA | {"question": "Picture 1: <img>a.png</img>\nq"}])
    for_text_model = load([QA | {"question": "<image>"}], tokenizer="chatml", images=None)
    assert "trained with `<image>` as plain text" in for_text_model.notices[0]


def test_images_in_other_columns_are_not_dropped_silently(load, refused):
    for rows in ([QA | {"scan": "a.png"}], [QA | {"image": "b.png", "mask_image": "a.png"}]):
        use, ignore = hinted(refused(rows))
        assert A in shown(load(rows, columns=use))[0]
        assert A not in shown(load(rows, columns=ignore))[0]
    corpus = load([QA | {"image": "a.png", "image_url": "http://example.invalid/a.png"}])
    assert "unused columns in d.jsonl: `image_url`" in corpus.notices[0]


def test_the_name_of_a_file_that_is_not_there_is_no_image(load, refused):
    for column in ("source", "source_file_name"):
        assert fingerprint(load([QA | {column: "scan.tif"}])) == fingerprint(load([QA]))
    rows = [QA | {"image_url": "https://example.invalid/a.png"}]
    assert fingerprint(load(rows, columns=hinted(refused(rows))[0])) == fingerprint(load([QA]))


def test_a_path_may_be_written_as_on_windows_or_macos(load, refused, tmp_path):
    (tmp_path / "Photos").mkdir()
    save_picture(tmp_path / "Photos/Cafe\u0301.PNG", 0)
    names = ["photos\\caf\u00e9.png", '"Photos\\Cafe\u0301.PNG"', f"file://localhost{tmp_path}/A.png"]
    expected = fingerprint(load([QA | {"image": "a.png"}] * len(names)))
    assert fingerprint(load([QA | {"image": name} for name in names])) == expected

    save_picture(tmp_path / "Photos/c.png", 1)
    for name in ("c.png", "C:\\Users\\me\\Photos\\c.png", "/home/me/Photos/c.png"):
        assert "write `Photos/c.png`" in refused([QA | {"image": name}])
    save_picture(tmp_path / "Photos/C.png", 2)
    assert "does not exist" in refused([QA | {"image": "Photos/c.PNG"}])  # it could be either


def test_each_image_is_checked_once_and_ahead_of_its_row(load, refused, tmp_path, monkeypatch):
    checked = []

    def store(path):
        checked.append((path.name, threading.current_thread() is threading.main_thread()))
        return store_image_file(path)

    monkeypatch.setattr(image_sources, "store_image_file", store)
    names = [Path(save_picture(tmp_path / f"{seed}.png", seed)).name for seed in range(12)]
    rows = [{"messages": chat("q", "a"), "image": name} for name in names[:6] for _ in range(2)]
    rows += [asking({"type": "image", "image": name}, "q") for name in names[6:] for _ in range(2)]
    corpus = load(rows)
    assert [corpus[row].examples[0].images[0].name for row in range(0, 24, 2)] == names
    assert fingerprint(load(rows)) == fingerprint(corpus)
    assert sorted(checked) == sorted((name, name == "0.png") for name in names)
    gone = [{"messages": chat("q", "a"), "image": name} for name in ("first.png", "second.png")]
    assert refused(rows + gone).startswith("d.jsonl, line 25: the image `first.png`")


def test_the_cauldrons_rows_are_conversations(load):
    texts = [{"user": "q", "assistant": "a", "source": "s"}, {"user": "r", "assistant": "b", "source": "s"}]
    corpus = load([{"images": ["a.png"], "texts": texts}, {"images": [], "texts": texts[:1]}])
    assert shown(corpus) == [f"u:{A}q</s>a:«a</s>»u:r</s>a:«b</s>»", "u:q</s>a:«a</s>»"]


def test_a_folders_metadata_displaces_other_data_only_if_it_names_images(load, tmp_path):
    folder = tmp_path / "set"
    folder.mkdir()
    save_picture(folder / "a.png", 0)
    (folder / "a.txt").write_text("A fox")
    assert "without the images beside them" in load(folder).notices[0]
    (folder / "metadata.jsonl").write_text(json.dumps(QA))
    assert load(folder).report["rows"] == 2
    (folder / "metadata.jsonl").write_text(json.dumps(QA | {"file_name": "a.png"}))
    assert shown(load(folder)) == [f"u:{A}q</s>a:«a</s>»"]


def test_a_folder_of_images_asks_for_a_table(load, refused, tmp_path):
    assert "add a `metadata.csv`" in refused(tmp_path)
    assert "add a `metadata.csv`" in refused(tmp_path / "a.png")


def test_urls_are_fetched_only_when_allowed(load, refused, tmp_path):
    requests = []

    class Files(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

        def log_error(self, *_):
            pass

    (tmp_path / "é 1.png").write_bytes((tmp_path / "a.png").read_bytes())
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        rows = [QA | {"image": f"{url}/é 1.png?key=secret"}] * 2
        said = refused(rows, skip_bad_rows=True)
        assert ("--fetch-images" in said, "secret" in said, requests) == (True, False, [])
        assert fingerprint(load(rows, fetch_images=True)) == fingerprint(load([QA | {"image": "a.png"}] * 2))
        assert len(requests) == 1
        assert "HTTP 404" in refused([QA | {"image": f"{url}/gone.png"}], fetch_images=True)
        server.shutdown()


def test_studio_keeps_images_to_its_folders(load, refused, tmp_path, monkeypatch):
    (tmp_path / "given").mkdir()
    save_picture(tmp_path / "given/c.png", 2)
    monkeypatch.setenv(IMAGE_FOLDERS, json.dumps([str(tmp_path / "given")]))
    assert len(load([QA | {"image": "c.png"}], "given/d.jsonl")) == 1
    for name in ("../a.png", "../gone.png"):
        assert "leads outside the folders" in refused([QA | {"image": name}], "given/d.jsonl")


def test_a_changed_image_is_noticed(load, model, tmp_path):
    rows = [QA | {"image": "a.png"}]
    corpus = load(rows)
    assert fingerprint(load(rows, images=ImageOptions(model, tmp_path, 8))) != fingerprint(corpus)
    save_picture(tmp_path / "a.png", 5)
    assert fingerprint(load(rows)) != fingerprint(corpus)
    with pytest.raises(Failure, match=r"a\.png has changed since the data was read"):
        corpus[0].examples[0].images[0].open()


def test_a_template_for_text_gives_way_to_one_that_shows_images(load, refused, model, tmp_path):
    rows = [QA, QA | {"image": "a.png"}]

    for_text = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    (tmp_path / "text.jinja").write_text(for_text)
    assert "leaves out an image" in refused(rows, chat_template=str(tmp_path / "text.jinja"))

    older = AutoTokenizer.from_pretrained(model)
    older.chat_template = for_text
    assert shown(load(rows, tokenizer=older)) == ["u:q</s>a:«a</s>»", f"u:{A}q</s>a:«a</s>»"]

    base = save_image_model(tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    corpus = load(
        rows, tokenizer=AutoTokenizer.from_pretrained(base), images=ImageOptions(base, tmp_path, 16)
    )
    assert shown(corpus)[1] == f"### User:\n{A}q\n\n### Assistant:\n«a</s>»\n"
    assert corpus.report["template"] == "built-in"


def read(model, folder, rows, **options):
    (folder / "d.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = Settings(data=str(folder / "d.jsonl"), **options)
    return Reader(
        settings, AutoTokenizer.from_pretrained(model), folder / "scratch", print, None, model
    ).read(512)


def test_small_images_get_several_tiles_by_default(model, tmp_path):
    """llama.cpp would show the model a single tile twice."""
    Image.new("RGB", (3, 3)).save(tmp_path / "a.png")
    assert read(model, tmp_path, [QA | {"image": "a.png"}]).processor.image_size == 64


def test_options_that_do_not_suit_the_data_are_named(model, tmp_path):
    with pytest.raises(Failure, match="line 2: `--method grpo` cannot train on images"):
        read(model, tmp_path, [QA, QA | {"image": save_picture(tmp_path / "a.png", 0)}], method="grpo")
    with pytest.raises(Failure, match="`--train-vision` needs images"):
        read(model, tmp_path, [QA], train_vision=True)
    assert "the data has no images" in read(model, tmp_path, [QA], image_size=64).training.corpus.notices[0]
