"""From a data file to a chat, with nothing simulated."""

import filecmp
import re

import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from playwright.sync_api import expect

from tests.studio.running import started
from tests.support.cli import REPOSITORY
from tests.support.llama import put_on_path
from tests.support.models import SMOL, real_model

pytestmark = [pytest.mark.slow, pytest.mark.linux]

NOTE_EACH_CURVE = """() => {
  window.drawn = new Set();
  const note = (curve) => curve && drawn.add(curve.getAttribute("aria-label"));
  new MutationObserver(() => note(document.querySelector("[aria-label^='Loss from']")))
    .observe(document, { subtree: true, childList: true, attributes: true });
}"""


def test_upload_train_watch_export_and_chat(installed, browse):
    data = REPOSITORY / "examples/chats.jsonl"
    (installed.folder / "work").mkdir()
    model = real_model(SMOL)
    folders = ["work"] if model == SMOL else ["work", HF_HUB_CACHE]  # its files are links into the cache
    with started(put_on_path(installed), *folders) as studio:
        page = browse(studio, "train")

        def unless_it_fails(locator):
            locator.or_(page.get_by_role("alert")).first.wait_for()
            assert page.get_by_role("alert").all_inner_texts() == []
            return locator

        page.get_by_text("More settings").click()
        # A CPU that only emulates bf16 would take several times as long.
        page.locator("[name=precision]").select_option("fp32")
        for name, value in {"max_steps": "10", "batch_size": "4", "learning_rate": "1e-3"}.items():
            page.locator(f"[name={name}]").fill(value)
        page.get_by_label("Model name").fill(model)
        page.get_by_label("Choose files").set_input_files(data)
        page.evaluate(NOTE_EACH_CURVE)
        page.get_by_role("button", name="Start training").click()

        export = unless_it_fails(page.get_by_role("button", name="Export", exact=True))
        drawn = [list(map(float, re.findall(r"\d[\d.e-]*", label))) for label in page.evaluate("[...drawn]")]
        (first, on_the_way), (_, last) = drawn[0], drawn[-1]
        assert last < min(on_the_way, first / 10)
        for title in ("Gradient norm", "Learning rate", "Tokens per second", "Memory"):
            expect(page.get_by_role("figure", name=title)).to_be_visible()

        export.click()
        unless_it_fails(page.get_by_text("Exporting…"))
        unless_it_fails(page.get_by_role("link", name="Chat with this file"))
        page.get_by_role("button", name="Rename").click()
        page.keyboard.type("trees\n")
        unless_it_fails(page.get_by_role("heading", name="trees"))
        file = studio.work / "exports/trees-q8_0.gguf"
        with page.expect_download() as download:
            page.get_by_role("button", name="Download", exact=True).click()
        assert filecmp.cmp(download.value.path(), file, shallow=False)
        assert 'FROM "./trees-q8_0.gguf"' in file.with_suffix(".Modelfile").read_text()

        page.get_by_role("link", name="Chat with this file").click()
        expect(page.get_by_label("Model", exact=True)).to_have_value(str(file))
        page.get_by_text("Options").click()
        page.get_by_label("System prompt").fill("Hi")
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Message").press_sequentially("a tall tree")
        page.keyboard.press("Enter")
        unless_it_fails(page.get_by_text(re.compile(r"wrote \d+ tokens at")))
        assert page.locator(".markdown").inner_text() == "tree = tall!"

        page.goto(f"{studio.url}/#/run?path=runs/trees")
        page.get_by_role("button", name="Delete", exact=True).click()
        unless_it_fails(page.get_by_role("button", name="Delete the run")).click()
        unless_it_fails(page.get_by_text("No runs yet"))
        assert [path for path in studio.work.rglob("*") if not path.is_dir()] == []
        assert studio.get("chats")["chats"] == []
