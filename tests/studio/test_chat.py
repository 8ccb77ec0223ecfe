"""Chat through a real llama.cpp and a real MCP server, with models that always say one thing."""

import json
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from tests.serve.tiny import TEMPLATE, write_model
from tests.studio.running import second_click, started, until

pytestmark = [pytest.mark.slow, pytest.mark.linux]

FLAWED_CALL = "{'name': 'WriteNote', 'arguments': {'text': 'milk', 'times': '2',}}"
NO_TOOLS = "{% for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}<|im_start|>"


@pytest.fixture
def notes(studio):
    """The file in which the MCP server's tool leaves its trace."""
    (file := studio.user.folder / "notes").write_text("")
    script = Path(__file__).with_name("notebook_server.py")
    servers = {
        "notebook": {"command": sys.executable, "args": [str(script), str(file)]},
        "broken": {"command": "false"},
    }
    (studio.user.home / "studio/mcp.json").write_text(json.dumps({"mcpServers": servers}), "utf-8-sig")
    return file


def ask(studio, name, tools=True, **model):
    write_model(studio.work / name, **model)
    setup = {"model": name, "tools": tools, "context": model.get("context")}
    return studio.post("chat", question="Buy milk", setup=setup)["id"]


def calls_of(studio, chat):
    (turn,) = studio.get("chat", id=chat)["turns"]
    assert not turn["error"]
    return [call for step in turn["answers"]["tuned"] for call in step["calls"]]


def last_answer(studio, chat):
    turn = until(lambda: studio.get("chat", id=chat), lambda view: not view["version"])["turns"][-1]
    assert not turn["error"]
    return turn["answers"]["tuned"][-1]


@pytest.mark.parametrize(
    ("name", "template"), [("native.gguf", TEMPLATE), ("plain.gguf", NO_TOOLS)], ids=["native", "plain"]
)
def test_each_call_waits_for_its_own_consent(studio, notes, name, template):
    chat = ask(studio, name, says=FLAWED_CALL, template=template)

    def waiting(count):
        call = until(lambda: calls_of(studio, chat), lambda calls: len(calls) == count)[-1]
        assert call["status"] == "asking"
        return call

    first = waiting(1)
    assert (first["name"], first["arguments"], first["repaired"]) == (
        "write_note",
        {"text": "milk", "times": 2},
        True,
    )
    studio.post("chat/consent", id=chat, call=first["id"], allow=False)
    second = waiting(2)
    studio.post("chat/consent", 400, id=chat, call=first["id"], allow=True)
    assert notes.read_text() == ""
    studio.post("chat/consent", id=chat, call=second["id"], allow=True)
    third = waiting(3)
    studio.post("chat/consent", 400, id=chat, call=second["id"], allow=True)
    studio.post("chat/stop", id=chat)
    last_answer(studio, chat)
    studio.post("chat/consent", 400, id=chat, call=third["id"], allow=True)
    assert notes.read_text() == "milk\nmilk\n"
    assert [call["status"] for call in calls_of(studio, chat)] == ["refused", "done", "refused"]


def test_the_page_shows_the_call_and_asks(studio, notes, browse):
    page = browse(studio, f"chat?id={ask(studio, 'page.gguf', says=FLAWED_CALL)}")
    calls = page.get_by_role("group", name="Call of write_note")
    expect(calls).to_contain_text("from notebookneeds your consentrepairedtextmilktimes2")
    expect(page.get_by_role("log")).to_contain_text("The tools of broken may be missing")
    assert notes.read_text() == ""
    page.get_by_role("button", name="Allow once").press("Enter")
    expect(calls).to_have_count(2)
    expect(calls.first).to_contain_text("<i>noted</i> milk")
    page.get_by_role("button", name="Refuse").click()
    expect(calls).to_have_count(3)
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert notes.read_text() == "milk\nmilk\n"


def test_a_call_stays_text_where_tools_are_off_and_one_broken_server_spoils_no_other(studio, notes):
    answer = last_answer(studio, ask(studio, "off.gguf", tools=False, says=FLAWED_CALL))
    assert (answer["text"], answer["calls"]) == (FLAWED_CALL, [])
    servers = [(each["name"], each["tools"], bool(each["failure"])) for each in studio.get("tools")]
    assert servers == [("notebook", ["write_note"], False), ("broken", [], True)]


def test_an_answer_streams_is_stopped_and_stays_until_it_is_deleted(studio):
    chat = ask(studio, "endless.gguf", tools=False, says="la", endless=True, context=2**16)
    until(
        lambda: studio.get("chat", id=chat)["turns"][0]["answers"]["tuned"],
        lambda steps: steps and steps[0]["text"],
    )
    assert "is not finished" in studio.post("unload", 400)["message"]
    studio.post("chat/stop", id=chat)
    assert last_answer(studio, chat)["finish"] == "interrupted"
    stored = studio.user.home / f"studio/conversations/{chat}.json"
    document = json.loads(stored.read_text())
    assert (document["format"], document["turns"][0]["answers"]["tuned"][0]["text"][:2]) == (1, "la")
    studio.post("chat", id=chat, question="Again", setup={"model": "endless.gguf", "max_tokens": 3})
    answer = last_answer(studio, chat)
    assert (answer["text"], answer["finish"], answer["generated_tokens_per_second"] > 0) == (
        "lalala",
        "length",
        True,
    )
    studio.post("chat/delete", id=chat)
    assert not stored.exists()


def test_a_draft_is_kept_and_a_double_click_on_send_stops_nothing(studio, browse):
    file = write_model(studio.work / "draft.gguf", says="Hi")
    page = browse(studio, f"chat?model={file}")
    page.get_by_label("Message").fill("Half a thought")
    for view in ("Runs", "Chat"):
        page.get_by_role("link", name=view, exact=True).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(view)
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("Half a thought")

    # The page is told that the answer never ends, so that Stop stays in the place of Send.
    stops = []
    view = {"setup": {"model": str(file)}, "turns": [], "count": 0, "first": 0, "end": 0, "version": 1}
    page.route("**/api/chat", lambda route: route.fulfill(json={"id": "0" * 16}))
    page.route("**/api/chat?*", lambda route: route.fulfill(json=view))
    page.route("**/api/chat/stop", lambda route: (stops.append(route), route.fulfill(body="null")))
    page.get_by_role("button", name="Send").click()
    second_click(page.get_by_role("button", name="Stop"))
    expect(page.get_by_label("Message")).to_have_value("")
    with page.expect_response("**/api/chat/stop"):
        page.get_by_role("button", name="Stop").click()
    page.unroute_all(behavior="wait")
    assert len(stops) == 1


@pytest.fixture
def without_nohup():
    """Under nohup, children inherit that SIGHUP is ignored. A handler gives them the default instead."""
    previous = signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, previous)


@pytest.mark.usefixtures("without_nohup")
def test_a_closed_terminal_keeps_the_answer_so_far(studio, browse):
    with started(studio.user, "work") as closing_studio:
        chat = ask(closing_studio, "hangup.gguf", tools=False, says="la", endless=True, context=2**16)
        seen = until(
            lambda: closing_studio.get("chat", id=chat)["turns"][0]["answers"]["tuned"],
            lambda steps: steps and steps[0]["text"],
        )
        closing_studio.child.send_signal(signal.SIGHUP)
        assert closing_studio.child.wait(60) == 0
    expect(browse(studio, f"chat?id={chat}").locator(".markdown")).to_contain_text(seen[0]["text"][:200])


def test_a_killed_server_keeps_the_record_of_tools_that_ran(studio, notes, browse):
    with started(studio.user, "work") as killed:
        chat = ask(killed, "killed.gguf", says=FLAWED_CALL)
        (first,) = until(lambda: calls_of(killed, chat))
        killed.post("chat/consent", id=chat, call=first["id"], allow=True)
        until(lambda: len(calls_of(studio, chat)) == 2)  # the other server reads what is on disk
        children = psutil.Process(killed.child.pid).children(recursive=True)
        killed.child.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
    page = browse(studio, f"chat?id={chat}")
    expect(page.get_by_role("group", name="Call of write_note")).to_contain_text(
        ["<i>noted</i> milk", "not allowed"]
    )
