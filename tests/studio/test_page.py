"""The page in real Chromium. Its runs go through the stand-in runtime."""

import re

import pytest
from playwright.sync_api import expect

from tests.serve.tiny import write_model
from tests.studio.running import started, until
from tests.train.conftest import trainer  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.linux]

MARKUP = "<img src=x onerror=alert(1)>"
ANSWER = f"""{MARKUP} **bold** [bad](javascript:alert(1)) [good](http://127.0.0.1:9/) ![seen](http://127.0.0.1:9/a.png)

```python
return "</pre><script>alert(1)</script>"
```"""
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


def assert_fits_and_holds_no_markup(page):
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator("main img, main script")).to_have_count(0)


def test_a_models_words_stay_text(studio, browse):
    write_model(studio.work / f"{MARKUP}.gguf", says=ANSWER)
    page = browse(studio, "chat", **PHONE)
    expect(page.get_by_label("Model", exact=True)).to_have_text(f"{MARKUP}.gguf")
    page.get_by_label("Message").press_sequentially(f"{MARKUP}!")
    for key in ("Backspace", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".speed")).to_have_text(
        re.compile(r"read \d+ tokens at .* wrote 2 tokens at [\d,]+/s")
    )
    page.reload()
    answer = page.locator(".markdown")
    expect(answer).to_contain_text(f"{MARKUP} bold [bad](javascript:alert(1)) good image: seen")
    expect(answer.locator("strong")).to_have_text("bold")
    expect(answer.locator("pre")).to_have_text('return "</pre><script>alert(1)</script>"')
    expect(answer.locator(".token-keyword")).to_have_text("return")
    expect(page.locator(".question")).to_have_text(MARKUP)
    expect(page.get_by_label("Saved conversations")).to_contain_text(MARKUP)
    assert [link.get_attribute("href")[:16] for link in answer.locator("a").all()] == ["http://127.0.0.1"] * 2
    assert_fits_and_holds_no_markup(page)


def test_names_and_data_stay_text_from_the_form_to_the_history(trainer, browse):  # noqa: F811
    (trainer.folder / f"{MARKUP}.jsonl").write_text("{}\n")
    with started(trainer, FAULT="slow", HF_HOME=str(trainer.folder / "hf")) as studio:
        page = browse(studio, "train", **PHONE)
        expect(page.get_by_role("button", name="Start training")).to_be_disabled()
        page.get_by_label("Model name").fill("owner/model")
        page.get_by_role("button", name=MARKUP).click()
        page.locator("[name=output]").fill(MARKUP)
        page.get_by_text("More settings").click()
        page.locator("[name=dropout]").press_sequentially("many")
        page.get_by_text("More settings").click()
        expect(page.get_by_role("region", name="Before you start")).to_contain_text("“Dropout” takes")
        page.get_by_role("button", name="Set “Dropout”").click()
        page.keyboard.press("Control+A")
        page.keyboard.type("0,05")
        expect(page.get_by_role("region", name="Before you start")).to_contain_text("--dropout 0.05")
        expect(page.locator(".sample pre")).to_have_text("<s>Ask\n\\u{1b}[2JAnswer</s>")
        expect(page.locator(".sample mark")).to_have_text("Answer</s>")
        assert_fits_and_holds_no_markup(page)

        page.get_by_role("button", name="Start training").click()
        expect(page.get_by_label("Progress")).to_contain_text("1 of 3")
        expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
        page.get_by_role("button", name="Stop", exact=True).click()
        expect(page.get_by_text("Resume continues from its checkpoint of step 1.")).to_be_visible()
        page.get_by_role("button", name="Resume").click()
        page.get_by_role("img", name="Loss from 6 to 2").press("ArrowLeft")
        expect(page.get_by_role("figure", name="Loss").locator("figcaption")).to_have_text("Lossstep 23")
        assert_fits_and_holds_no_markup(page)

        page.get_by_role("link", name="Runs", exact=True).click()
        expect(page.get_by_role("img", name=f"{MARKUP} from 6 to 2")).to_be_visible()
        assert_fits_and_holds_no_markup(page)
    page.get_by_role("link", name="Chat", exact=True).click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


def test_a_dropped_file_is_uploaded_and_chosen(studio, browse):
    page = browse(studio, "train")
    transfer = page.evaluate_handle("new DataTransfer()")
    transfer.evaluate("(transfer) => transfer.items.add(new File(['a,b'], 'dropped.csv'))")
    page.locator(".drop").dispatch_event("drop", {"dataTransfer": transfer})
    expect(page.get_by_role("button", name="dropped.csv uploaded")).to_have_attribute("aria-pressed", "true")
    assert (studio.user.home / "studio/uploads/dropped.csv").read_text() == "a,b"


def test_a_bare_machine_is_offered_a_repair_whose_failure_is_shown(user, browse):
    with started(user, PIP_NO_INDEX="1", UV_PYTHON_DOWNLOADS="never") as studio:
        page = browse(studio, "machine", color_scheme="dark", **PHONE)
        expect(page).to_have_url(f"{studio.url}/#/machine")
        expect(page.get_by_role("region", name="Evidence")).to_contain_text(
            "Nothing is ready to train in yet"
        )
        expect(page.get_by_role("region", name="CPU")).to_contain_text(re.compile(r"GiB of [\d.]+ GiB"))
        plan = studio.get("plan")
        expect(page.get_by_role("region", name="Plan")).to_contain_text(plan["reason"][1:].replace("`", ""))
        expect(page.get_by_role("region", name="Doctor")).to_contain_text("not-installed")
        assert_fits_and_holds_no_markup(page)
        with page.expect_response("**/api/chore"):
            page.get_by_role("button", name="Repair").click()
        page.get_by_role("link", name="Runs", exact=True).click()  # it fails while another view is open
        until(lambda: not studio.get("environment")["chore"]["running"])
        page.get_by_role("link", name="Machine", exact=True).click()
        expect(
            page.get_by_role("region", name="Work on the environment").get_by_role("alert")
        ).to_be_visible()
        assert studio.get("environment")["chore"]["command"] == "trainready doctor --fix --yes"


def test_without_the_token_it_says_what_to_open_and_the_keyboard_reaches_the_views(studio, browse):
    page = browse(studio, "machine", token=False)
    expect(page.get_by_role("alert")).to_contain_text("Open the address that trainready studio printed")
    for key in ["Tab"] * 4 + ["Enter"]:
        page.keyboard.press(key)
    expect(page.get_by_role("heading", level=1)).to_have_text("Runs")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    for _ in ("light", "dark"):
        page.get_by_role("button", name="Theme").press("Enter")
    page.reload()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
