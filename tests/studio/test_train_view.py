"""The Train view in real Chromium. Tables and estimates come from the real runtime; most dry runs do not."""

import json
import shlex
import sys

import openpyxl
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.studio.hub_stand_in import Model, hub_with
from tests.studio.running import started
from tests.support.cli import User
from tests.train.conftest import install_stand_in
from trainready.core.home import Home
from trainready.env.store.state import active_generation

pytestmark = [pytest.mark.slow, pytest.mark.linux]

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
QUESTION, ANSWER = "Frage, lang = ja", "<img src=x onerror=alert(1)> Antwort"


def llama(hidden, layers):
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_hidden_layers": layers}
    return {"model_type": "llama", "num_attention_heads": hidden // 64, "vocab_size": 1000} | sizes


MODELS = {
    "org/small": Model(llama(256, 2), downloads=500),
    "org/medium": Model(llama(2048, 12), downloads=400),  # 3 GiB in fp32
    "org/locked": Model(llama(256, 2), downloads=300, task="image-text-to-text", gated=True),
    "org/huge": Model(llama(32768, 2), downloads=200),
    "org/encoder": Model({"model_type": "bert"}, downloads=900, task="fill-mask"),
}


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    """Its dry runs go through the stand-in runtime, unless they are of a model on the stand-in Hub."""
    user = install_stand_in(User.new(tmp_path_factory.mktemp("train-view")))
    python = active_generation(Home(user.home)).python
    real = f'for last; do :; done\ngrep -qs \'"org/\' -- "$last" && exec {shlex.quote(sys.executable)} "$@"\n'
    python.write_text(python.read_text().replace("#!/bin/sh\n", f"#!/bin/sh\n{real}"))
    (work := user.folder / "work").mkdir()
    (work / "odd.csv").write_text(f'Our questions\nid,"{QUESTION}",{ANSWER}\n1,Warum?,Darum.\n2,Wo?,Hier.\n')
    (work / "plain.csv").write_text("question,answer\nWhy?,Because.\n")
    with hub_with(MODELS) as address:
        variables = {"HF_ENDPOINT": address, "HF_HOME": str(user.folder / "hf"), "NO_PROXY": "127.0.0.1"}
        unset = dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"))
        with started(user, "work", **variables, **unset) as running:
            yield running


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def card(page, name):
    return page.get_by_role("region", name=name, exact=True)


def role_of(page, column):
    return page.get_by_label(f"Role of {column}", exact=True)


def expect_role(page, column, title):
    expect(role_of(page, column).locator("option:checked")).to_have_text(title)


def expect_command(page, arguments):
    command = page.locator(".code pre")
    expect(command).to_contain_text(f"trainready train --model owner/model {arguments}")


def error_beside(page, name):
    return page.locator(f"[name={name}]").locator("xpath=ancestor::div[1]").get_by_role("alert")


def assert_fits_the_phone(page):
    assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
def test_columns_are_chosen_on_the_table_and_reset_with_the_file(studio, browse, screen):
    page = browse(studio, "train", **screen)
    button(page, "odd.csv").click()
    expect(page.get_by_role("table").get_by_role("cell")).to_have_text(
        ["1", "Warum?", "Darum.", "2", "Wo?", "Hier."]
    )
    expect(card(page, "Data")).to_contain_text("name them with the role “Messages” or the roles “Prompt” and")
    page.get_by_role("cell", name="Darum.").click()
    expect(role_of(page, ANSWER)).to_be_focused()
    page.keyboard.press("Escape")
    role_of(page, ANSWER).select_option("prompt")
    role_of(page, QUESTION).select_option("prompt")  # this takes the role from the other column
    expect(role_of(page, ANSWER)).to_have_value("")
    role_of(page, ANSWER).select_option("completion")
    page.reload()
    expect_role(page, QUESTION, "Prompt")
    expect(card(page, "Data")).not_to_contain_text("name them")
    expect(page.locator("main img")).to_have_count(0)
    if screen:
        assert_fits_the_phone(page)
    else:
        page.get_by_label("Model name").fill("owner/model")
        prompt, completion = "prompt=frage_lang_=_ja", "'completion=<img_src=x_onerror=alert(1)>_antwort'"
        columns = f"--columns {prompt} --columns {completion}"
        expect_command(page, f"--data odd.csv --output runs/model-odd {columns}")

    button(page, "plain.csv").click()
    expect_role(page, "question", "Prompt (auto)")
    expect(button(page, "Reset the roles")).to_have_count(0)


def test_a_sheet_of_a_workbook_is_mixed_with_another_file(studio, browse):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Q, A")
    for row in (["Exported", "today"], ["Nr", "Kunde", "Team"], [7, "Hallo", "Guten Tag"]):
        sheet.append(row)
    book.save(studio.work / "book.xlsx")
    page = browse(studio, "train?model=owner/model&data=book.xlsx", **PHONE)
    card(page, "Data").get_by_role("combobox", name="Sheet").select_option("Q, A")
    role_of(page, "Kunde").select_option("prompt")
    role_of(page, "Team").select_option("completion")
    button(page, "Add plain.csv").click()
    expect_role(page, "answer", "Completion (auto)")
    page.get_by_label("Weight of source 1").fill("3")
    expect(card(page, "Data").get_by_role("alert")).to_contain_text("A source has no weight")
    page.get_by_label("Weight of source 2").fill("0,5")
    expect_command(
        page,
        "--data book.xlsx --data plain.csv --output runs/model-book --data-weights 3 --data-weights 0.5 "
        "--columns prompt=kunde --columns completion=team --subset 'Q, A'",
    )
    assert_fits_the_phone(page)
    button(page, "Remove source 1").click()
    expect(page.locator(".code pre")).to_have_text(
        "trainready train --model owner/model --data plain.csv --output runs/model-plain"
    )


def test_a_folder_of_pictures_is_uploaded_and_none_comes_from_outside(studio, browse):
    (folder := studio.user.folder / "my pets/cats").mkdir(parents=True)
    Image.new("RGB", (300, 150), "red").save(folder / "tom, 1.png")
    (folder.parent / "metadata.csv").write_text('file_name,question,answer\n"cats/tom, 1.png",Who?,Tom\n')
    (folder.parent / "notes.docx").write_text("x")
    page = browse(studio, "train?model=owner/model")
    page.get_by_label("Choose a folder").set_input_files(folder.parent)
    expect_role(page, "file_name", "Image (auto)")
    expect(page.get_by_role("img", name="Picture")).to_have_js_property("naturalHeight", 48)
    expect(card(page, "Data")).to_contain_text("1 file, such as my pets/notes.docx")
    expect(page.locator(".sample")).to_be_visible()
    uploaded = studio.user.home / "studio/uploads/my pets"
    assert (uploaded / "cats/tom, 1.png").read_bytes() == (folder / "tom, 1.png").read_bytes()
    allowed = json.loads((studio.work / "worker-0.json").read_text())["env"]["TRAINREADY_IMAGE_FOLDERS"]
    assert json.loads(allowed) == [str(studio.work), str(uploaded.parent)]

    # A lone file's pictures are watched too, though they are not in a folder that the form names.
    (studio.work / "lone.csv").write_text("image,question,answer\nlate.png,Who?,Tom\n")
    page.get_by_label("Data path").fill("lone.csv")
    expect(card(page, "Data")).to_contain_text("late.png does not exist")
    Image.new("RGB", (300, 75), "red").save(studio.work / "late.png")
    expect(page.get_by_role("img", name="Picture")).to_have_js_property("naturalHeight", 24)

    page.get_by_label("Data path").fill(str(uploaded))
    (uploaded / "metadata.csv").write_text(f'file_name,question,answer\n"{folder}/tom, 1.png",Who?,Tom\n')
    expect(card(page, "Data")).to_contain_text("leads outside the folders that studio was given")
    expect(page.get_by_role("img", name="Picture")).to_have_count(0)
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete my pets").click()
    expect(page.get_by_label("Data path")).to_have_value("")
    assert not uploaded.exists()


def test_several_files_are_uploaded_at_once_and_a_broken_upload_leaves_nothing(studio, browse):
    def file(name):
        return {"name": name, "mimeType": "text/plain", "buffer": b"text\nHi\n"}

    page = browse(studio, "train")
    page.route("**/api/upload?name=b.png*", lambda route: route.abort())
    page.get_by_label("Choose files").set_input_files([file("a.csv"), file("b.png")])
    expect(page.get_by_role("alert")).to_contain_text("b.png could not be uploaded")
    uploads = studio.user.home / "studio/uploads"
    assert not list(uploads.glob("*/a.csv"))
    page.get_by_label("Choose files").set_input_files([file("one.csv"), file("two.tsv")])
    expect(page.get_by_role("table")).to_have_count(2)
    expect(page.get_by_label("Data path 2")).to_have_value(str(uploads / "two.tsv"))


def test_a_table_is_dropped_together_with_its_folder_of_pictures(studio, browse):
    (folder := studio.user.folder / "dropped/photos").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(folder / "a.jpg")
    (table := folder.parent / "rows.csv").write_text("picture,caption\nphotos/a.jpg,Black\n")
    page = browse(studio, "train")
    expect(button(page, "plain.csv")).to_be_visible()
    box = page.locator(".drop").bounding_box()
    data = {"items": [], "files": [str(table), str(folder)], "dragOperationsMask": 1}
    devtools = page.context.new_cdp_session(page)  # a script's own drop cannot hold a folder
    for step in ("dragEnter", "dragOver", "drop"):
        event = {"type": step, "x": box["x"] + 20, "y": box["y"] + box["height"] / 2, "data": data}
        devtools.send("Input.dispatchDragEvent", event)
    expect(page.get_by_role("img", name="Picture")).to_have_js_property("naturalHeight", 8)
    expect_role(page, "caption", "Completion (auto)")


def test_the_examples_show_where_each_image_stands(studio, browse):
    def add_image(route):
        job = route.fetch().json()
        if job["result"]:
            (sample,) = job["result"]["samples"]
            sample["pieces"].insert(1, ["[tom.png, 300x150: 64 tokens]", False])
            sample["images"] = [{"marker": sample["pieces"][1][0]}]
        route.fulfill(json=job)

    page = browse(studio, "train?model=owner/model")
    page.route("**/api/job?*", add_image)
    page.get_by_label("Data path").fill("plain.csv")
    expect(page.locator(".sample .image-place")).to_have_text("[tom.png, 300x150: 64 tokens]")


def test_several_rewards_are_chosen_from_a_list(studio, browse):
    (studio.work / "my, rewards.py").write_text(
        'open("was run", "w")\n'
        'def polite(completions, **columns):\n    """Likes <b>please</b>."""\n'
        "def _private(completions): ...\n"
        "def helper(text): ...\n"
    )
    page = browse(studio, "train?model=owner/model&data=plain.csv&method=grpo", **PHONE)
    rewards = page.get_by_role("group", name="Rewards")
    expect(rewards.get_by_role("alert")).to_contain_text("“Method: grpo” needs a reward")
    built_in = ["exact", "contains", "number", "json", "think", "short"]
    expect(rewards.locator("li b")).to_have_text([*built_in, "my, rewards.py:polite"])
    for name in ("Likes <b>please</b>.", "JSON object", "shorter"):
        rewards.get_by_label(name).check()
    rewards.get_by_label("JSON object").uncheck()
    expect(page.locator(".code pre")).to_contain_text("--reward 'my, rewards.py:polite' --reward short")
    rewards.get_by_label("Another reward").fill("../other.py")
    expect(rewards.get_by_role("alert")).to_contain_text("leads outside")
    assert_fits_the_phone(page)
    assert not (studio.work / "was run").exists()

    page.locator("[name=method]").select_option("")
    expect(card(page, "Settings")).to_contain_text("because lora has no use for it: “Rewards”")


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
def test_each_error_stands_beside_its_field_and_names_no_flag(studio, browse, screen):
    page = browse(studio, "train", **screen)
    for name, text in {"epochs": "2", "max_steps": "100", "rank": "1.000", "learning_rate": "fast"}.items():
        page.locator(f"[name={name}]").fill(text)
    expect(error_beside(page, "learning_rate")).to_contain_text("“Learning rate” takes a number")
    expect(error_beside(page, "max_steps")).to_contain_text("“Epochs” and “Max steps” both set the length")
    expect(error_beside(page, "rank")).to_contain_text("Write 1000 or 1")
    expect(page.locator("[name=rank]")).to_have_accessible_description(
        error_beside(page, "rank").inner_text()
    )
    if screen:
        assert_fits_the_phone(page)
        return

    page.get_by_label("Model name").fill("owner/model")
    page.get_by_label("Data path").fill("plain.csv")
    page.locator("[name=method]").select_option("kto")
    page.get_by_text("More settings").click()
    for name, text in {"epochs": "", "rank": "", "learning_rate": "", "batch_size": "1"}.items():
        page.locator(f"[name={name}]").fill(text)
    expect(error_beside(page, "batch_size")).to_contain_text("Set “Batch size” to 2 or more")
    expect(button(page, "Start training")).to_be_disabled()
    assert "--" not in page.locator("main").inner_text()

    page.locator("[name=batch_size]").fill("")
    page.locator("[name=output]").fill("odd.csv")
    expect(error_beside(page, "output")).to_contain_text("odd.csv is a file")
    page.get_by_label("Data path").fill("gone.csv")
    expect(card(page, "Data").get_by_role("alert")).to_contain_text("gone.csv, which does not exist")


def test_the_server_refuses_what_the_form_would(studio):
    options = {"model": "owner/model", "data": "plain.csv", "epochs": "2", "max_steps": "9"}
    assert "both set the length" in studio.post("train", 400, options=options)["message"]


def test_the_hub_is_searched_the_planner_gives_the_badges_and_a_gated_model_says_so(studio, browse):
    page = browse(studio, "train?max_memory=3GiB")

    def search(text):
        page.get_by_label("Model name").fill(text)
        button(page, "Search the Hub").click()

    search("outage")
    expect(card(page, "Model").get_by_role("alert")).to_contain_text("403")
    search("nothing")
    expect(card(page, "Model")).to_contain_text("The Hub has no language model of that name")
    search("org")
    results = page.get_by_role("list", name="Models on the Hub")
    expect(results.locator("b")).to_have_text(["org/small", "org/medium", "org/locked", "org/huge"])
    expect(results.locator(".badge")).to_have_text(["LoRA fits", "QLoRA fits", "no estimate", "too large"])
    assert not list((studio.user.folder / "hf").glob("hub/models--*"))
    page.get_by_text("More settings").click()
    page.locator("[name=max_memory]").fill("100MiB")
    expect(results.locator(".badge").first).to_have_text("too large")

    results.get_by_role("button", name="300 downloads · gated").click()
    page.get_by_label("Data path").fill("plain.csv")
    error = card(page, "Model").get_by_role("alert")
    expect(error).to_contain_text("org/locked is gated")
    expect(error).to_contain_text("Accept its terms")
    expect(button(page, "Start training")).to_be_disabled()
