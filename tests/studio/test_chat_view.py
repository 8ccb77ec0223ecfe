"""The Chat view in Chromium, with a real llama.cpp."""

import io
import shutil
from pathlib import Path

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from tests.serve.tiny import TEMPLATE, write_model, write_projector
from tests.stored.test_format_1 import copy_into
from tests.studio.saved_chats import save, turn
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.export import cache

pytestmark = [pytest.mark.slow, pytest.mark.linux]

STORED = Path(__file__).parents[1] / "stored/format-1/home/studio/conversations/4746870db2ae13b6.json"
ANSWER = "**Hello**\n\n```sh\nls\n```"
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 760}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def hello(studio):
    return write_model(studio.work / "hello.gguf", says=ANSWER, context=8192)


@pytest.fixture
def folder(studio, hello):
    """The folder of saved conversations, emptied."""
    folder = studio.user.home / "studio/conversations"
    for file in folder.iterdir():
        file.unlink()
    return folder


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def send(page, text):
    """Sends a message, and returns its turn once that has been answered."""
    page.get_by_label("Message").fill(text)
    press(page, "Send")
    sent = page.locator(".turn", has_text=text)
    expect(sent.get_by_role("button", name="Regenerate")).to_be_enabled()
    return sent


def attach(page, name, content, kind=""):
    page.locator("input[type=file]").set_input_files({"name": name, "mimeType": kind, "buffer": content})


def test_editing_and_regenerating_keep_every_version(studio, folder, browse):
    name = save(folder, turn("One", "First"), turn("Two", "Second"))
    page = browse(studio, f"chat?id={name}")
    first = page.locator(".turn").first
    press(first.locator(".asked"), "Edit")
    page.keyboard.press("End")
    page.keyboard.type(" more")
    page.reload()
    expect(page.get_by_label("Edited question")).to_have_value("One more")
    page.get_by_label("Edited question").press("Enter")
    expect(page.locator(".question")).to_have_text(["One more"])
    expect(page.locator(".markdown strong")).to_have_text("Hello")
    press(page, "Regenerate")
    expect(page.locator(".version")).to_have_text("3 / 3")

    press(page.locator(".answer"), "Edit")
    expect(page.get_by_label("Edited answer")).to_have_value(ANSWER)
    page.get_by_label("Edited answer").fill("Mine")
    press(page, "Save")
    expect(page.locator(".answer")).to_contain_text("MineEdited")
    for number in (3, 2, 1):
        press(page, "Previous version")
        expect(page.locator(".version")).to_have_text(f"{number} / 4")
    expect(page.locator(".markdown")).to_have_text(["First", "Second"])

    # What another tab does appears by itself.
    revision = studio.get("chat", id=name)["revision"]
    studio.post("chat/version", id=name, place={"turn": 0, "revision": revision}, version=3)
    expect(page.locator(".markdown")).to_have_text(["Mine"])


def test_copying_works_with_and_without_the_clipboard_api_and_raw_text_is_shown(studio, folder, browse):
    page = browse(studio, f"chat?id={save(folder, turn('Ask <b>', ANSWER))}")
    message = page.get_by_label("Message")

    def assert_copies(holder, text):
        press(page.locator(holder), "Copy")
        expect(page.locator(holder).get_by_role("button", name="Copied")).to_be_visible()
        message.clear()
        message.press("Control+V")
        expect(message).to_have_value(text)

    assert_copies(".asked", "Ask <b>")
    # Over plain HTTP, a browser offers the API only to localhost.
    assert page.evaluate("delete Navigator.prototype.clipboard; navigator.clipboard") is None
    assert_copies(".answer > .actions", ANSWER)
    assert_copies(".code", "ls")
    press(page, "Raw text")
    expect(page.locator(".markdown")).to_have_count(0)
    assert page.locator(".raw").text_content() == ANSWER


def test_a_stored_chat_opens_whole_and_its_system_prompt_is_seen_and_not_carried_over(studio, folder, browse):
    shutil.copy(STORED, folder)
    page = browse(studio, f"chat?id={STORED.stem}", **PHONE)
    expect(page.locator(".turn")).to_contain_text("Grüß dichhello.ggufHello.read 54 tokens at 675/s")
    expect(page.get_by_role("button", name="System prompt: Be brief.")).to_be_in_viewport()
    expect(send(page, "Again").locator(".system")).to_have_text("System prompt: Be brief.")

    press(page, "Options")
    page.get_by_label("Max tokens").fill("1.000")
    expect(page.locator(".field", has_text="Max tokens")).to_contain_text("digits only")
    page.get_by_label("Message").fill("Fresh")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Message")).to_have_value("Fresh\n")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("Max tokens must be a whole number")
    page.get_by_role("link", name="New chat").click()
    expect(page.get_by_text("Ask your model something")).to_be_visible()
    send(page, "Fresh")
    setup = studio.get("chat", id=page.url.rpartition("=")[2])["setup"]
    assert (setup["system"], setup["max_tokens"], Path(setup["model"]).name) == ("", None, "hello.gguf")


def test_a_new_chat_has_no_options_of_an_abandoned_one(studio, folder, browse):
    save(folder, turn("Old"))
    page = browse(studio, "chat")
    page.get_by_label("Python").check()
    page.get_by_role("link", name="Old").click()
    expect(page.locator(".question")).to_have_text("Old")
    page.get_by_role("link", name="New chat").click()
    expect(page.get_by_text("Ask your model something")).to_be_visible()
    expect(page.get_by_label("Python")).not_to_be_checked()

    # Only this view has been loaded. Another one that fails to load says so.
    page.route("**/runs/view.js", lambda route: route.abort(), times=1)
    page.get_by_role("link", name="Runs", exact=True).click()
    expect(page.get_by_role("alert")).to_contain_text("could not be loaded")
    press(page, "Try again")
    expect(page.get_by_role("heading", level=1)).to_have_text("Runs")


def test_an_answer_that_is_stopped_or_cut_off_is_marked(studio, folder, browse):
    model = write_model(studio.work / "endless.gguf", says="la ", endless=True, context=2**16)
    name = save(folder, turn("Killed", "Half", finish="interrupted"), turn("Whole"), model=str(model))
    page = browse(studio, f"chat?id={name}")
    press(page, "Options")
    page.get_by_label("Context length").fill("256")
    send(page, "Fill it")
    page.get_by_label("Context length").fill(str(2**16))
    page.get_by_label("Max tokens").fill("3")
    send(page, "Three")
    page.get_by_label("Max tokens").clear()
    page.get_by_label("Message").fill("Go on")
    press(page, "Send")
    expect(page.locator(".turn", has_text="Go on").locator(".markdown")).to_contain_text("la")
    press(page, "Stop")
    marks = [
        "Cut off It was interrupted",
        "Cut off The context is full",
        "Cut off It reached the limit of 3 tokens",
        "Stopped This answer is incomplete",
    ]
    expect(page.locator(".ending")).to_contain_text(marks)
    page.reload()
    expect(page.locator(".ending")).to_contain_text(marks)
    expect(page.locator(".ending")).to_have_count(4)


def test_a_chat_whose_model_is_gone_says_so_and_goes_on_with_another(studio, folder, hello, browse):
    page = browse(studio, f"chat?id={save(folder, turn('Old'), model='gone.gguf')}")
    expect(page.get_by_text("model has been deleted or moved")).to_be_visible()
    page.get_by_label("Model", exact=True).select_option(str(hello))

    # A message that cannot be sent is kept, and the reason is shown once, until the server is back.
    page.route("**/api/**", lambda route: route.abort())
    page.get_by_label("Message").fill("Newer")
    press(page, "Send")
    expect(page.get_by_role("button", name="Try again")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.unroute_all()
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.get_by_label("Message")).to_have_value("Newer")
    expect(send(page, "Newer")).to_contain_text("Hello")
    expect(page.get_by_text("model has been deleted or moved")).to_have_count(0)


def test_a_text_file_is_attached_and_a_refused_one_leaves_its_reason(studio, folder, hello, browse):
    page = browse(studio, f"chat?model={hello}", **PHONE)
    for name, content, cause in [
        ("report.pdf", b"%PDF-1.7", "report.pdf is neither a picture nor a text file"),
        ("photo.heic", b"ftypheic", "photo.heic is damaged, or in a format"),
        ("huge.txt", b"x" * 2**20, "at most 512 KiB"),
    ]:
        attach(page, name, content, "image/heic" if "heic" in name else "")
        expect(page.get_by_role("alert")).to_contain_text(cause)
    attach(page, "<i>notes.txt", ("<b>Größe\r\n" * 1000).encode("utf-16"))
    expect(page.get_by_role("button", name="Remove <i>notes.txt")).to_be_visible()
    page.reload()
    sent = send(page, "Sum it up")
    expect(sent.get_by_role("alert")).to_contain_text("The message takes 11,")  # a token is a byte
    expect(sent.get_by_role("alert")).to_contain_text("raise Context length under Options")
    press(sent, "<i>notes.txt")
    assert sent.locator(".attachment pre").text_content() == "<b>Größe\n" * 1000

    press(sent.locator(".asked"), "Edit")
    press(page, "Remove <i>notes.txt")
    page.get_by_label("Edited question").evaluate(
        """(field) => {
          const [clipboardData, dataTransfer] = [new DataTransfer(), new DataTransfer()];
          clipboardData.items.add(new File(["one"], "pasted.md"));
          dataTransfer.items.add(new File(["two"], "dropped.py"));
          field.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
          field.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }"""
    )
    press(page, "Ask again")
    expect(page.locator(".markdown")).to_contain_text("Hello")
    expect(page.locator(".attachment")).to_have_text(["pasted.md", "dropped.py"])


def test_a_photo_reaches_a_vision_model_upright_and_another_model_says_that_it_cannot_see(
    studio, folder, hello, browse
):
    (studio.work / "vision").mkdir()
    seeing = write_model(studio.work / "vision/eyes.gguf", sees=True)
    write_projector(studio.work / "vision/mmproj-eyes.gguf")
    # As a phone stores it: large, and upside down with a tag that says so. Upright, its top is blue.
    photo, tags, file = Image.new("RGB", (2600, 400), "red"), Image.Exif(), io.BytesIO()
    photo.paste("blue", (0, 200, 2600, 400))
    tags[ExifTags.Base.Orientation] = 3
    photo.save(file, "JPEG", exif=tags)

    page = browse(studio, f"chat?model={hello}")
    attach(page, "photo.jpg", file.getvalue(), "image/jpeg")
    sent = send(page, "Which colour?")
    expect(sent.get_by_role("alert")).to_contain_text("hello.gguf cannot see pictures")
    page.get_by_label("Model", exact=True).select_option(str(seeing))
    press(page, "Regenerate")
    expect(page.locator(".markdown")).to_have_text("Blue.")
    expect(sent.get_by_role("img", name="photo.jpg")).to_have_js_property("naturalWidth", 2048)
    page.get_by_label("Model", exact=True).select_option(str(hello))
    expect(send(page, "And now?")).to_contain_text("the earlier ones were left out")


def test_the_base_model_gets_the_same_history_as_the_tuned_one(studio, folder, browse, monkeypatch):
    # Both models refuse the last question, unless they get exactly this conversation.
    template = (
        "{%- set said = messages | map(attribute='content') | join('|') %}"
        "{%- if said.endswith('Three') and said != 'One|After|Two|After|Three' %}"
        "{{ raise_exception(said) }}{% endif %}" + TEMPLATE
    )

    def convert(request, *_):  # converting a run is covered by export's tests
        request.output.parent.mkdir(parents=True)
        write_model(request.output, says="Before" if is_base else "After", template=template)

    copy_into(studio.work / "stored")
    run = studio.work / "stored/lora-run"
    monkeypatch.setattr(cache, "export", convert)
    for is_base in (True, False):
        cache.gguf_of(str(run), Home(studio.user.home), Reporter(), base=is_base)

    page = browse(studio, f"chat?model={run}")
    send(page, "One")
    page.get_by_label("Compare with the base model").check()
    send(page, "Two")
    expect(send(page, "Three").locator(".markdown")).to_have_text(["After", "Before"])
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(send(page, "Four, not Three").get_by_role("alert")).to_contain_text("One|After|Two|After|Three|")


@pytest.mark.parametrize("device", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_compared_answers_never_overlap_and_the_transcript_gets_most_of_the_screen(
    studio, folder, browse, device
):
    long = "\n\n".join(["A line that is as wide as a phone."] * 40) + f"\n\n```\n{'wide ' * 80}\n```"
    name = save(folder, turn("One", long, base="Short."), turn("Two", "Short.", base=long), system="Be " * 99)
    page = browse(studio, f"chat?id={name}", **device)
    expect(page.locator(".answer")).to_have_count(4)
    transcript = page.get_by_role("log")
    for share in (0, 0.25, 0.5, 0.75, 1):
        transcript.evaluate("(log, share) => log.scrollTo(0, log.scrollHeight * share)", share)
        for each in page.locator(".turn").all():
            tuned, base = (each.locator(side).bounding_box() for side in (".tuned", ".base"))
            if device is PHONE:
                assert tuned["y"] + tuned["height"] <= base["y"]
            else:
                assert base["x"] + base["width"] <= tuned["x"]
    size = device["viewport"]
    assert transcript.bounding_box()["height"] > size["height"] * 0.55
    assert transcript.evaluate("(log) => log.scrollWidth - log.clientWidth") == 0
    assert page.evaluate("document.documentElement.scrollWidth") == size["width"]
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("device", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_search_among_a_thousand_chats_opens_a_long_one_at_the_match(studio, folder, browse, device):
    for number in range(1000):
        save(folder, turn(f"Chat {number}"))
    turns = [turn(f"Question {number}", "A NEEDLE." if number == 300 else "Hay.") for number in range(500)]
    save(folder, *turns, updated="2025-01-01T00:00:00Z")
    page = browse(studio, "chat", **device)
    if device is PHONE:
        press(page, "Chats")
    entries = page.get_by_label("Saved conversations").get_by_role("link")
    expect(entries).to_have_count(50)
    press(page, "Show more (951)")
    expect(entries).to_have_count(100)
    page.get_by_label("Search chats").fill("no such words")
    expect(page.get_by_text("No chat has all these words.")).to_be_visible()
    page.get_by_label("Search chats").fill("needle")
    expect(entries.locator("mark")).to_have_text(["NEEDLE"])
    entries.click()

    found = page.get_by_role("log").get_by_text("A NEEDLE.")
    expect(found).to_be_in_viewport()
    expect(page.locator(".turn")).to_have_count(20)
    press(page, "Show earlier (300 turns)")
    expect(page.locator(".turn")).to_have_count(40)
    expect(found).to_be_in_viewport()
    press(page, "Go to the end")
    expect(page.get_by_text("Question 499")).to_be_in_viewport()
