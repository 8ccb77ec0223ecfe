"""The tools as a user meets them in Chromium. Search engines and cloudflared are stand-ins on loopback."""

import json
import os
import re
import select
import signal
import socket
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from playwright.sync_api import Error, expect

from tests.serve.conftest import serving_user
from tests.serve.tiny import write_model
from tests.studio import fake_cloudflared
from tests.studio.granite import write_granite
from tests.studio.running import TIMEOUT_SECONDS, started, until
from tests.studio.saved_chats import save, turn
from tests.studio.search_engine import search_engine
from tests.studio.test_command import with_cloudflared
from tests.support.indexes import private_authority

pytestmark = [pytest.mark.slow, pytest.mark.linux]

PHONE = {"width": 390, "height": 780}
TODO_LIST = """Here it is.
```html
<link rel="stylesheet" href="style.css">
<form><input aria-label="Task"><button>Add</button></form>
<h1 id="list">Nothing to do</h1>
<a href="#list">Top</a>
<script src="script.js"></script>
```
```css
h1 { color: rgb(0, 128, 0); }
```
```js
document.querySelector("form").onsubmit = () => {
  localStorage.setItem("task", document.querySelector("input").value);
  document.querySelector("h1").textContent = localStorage.getItem(localStorage.key(0));
  alert("<b>Added</b>");
  misspelt();
};
```"""
# The usual ways in which a page asks for the network. The addresses are those of the test's own sockets.
ONLINE_PAGE = """<html>
<link rel="preconnect" href="http://TCP_ADDRESS"><link rel="prefetch" href="http://TCP_ADDRESS/prefetch">
<img src="http://TCP_ADDRESS/image"><iframe src="http://TCP_ADDRESS/frame"></iframe>
<form action="http://TCP_ADDRESS/form"></form><a href="http://TCP_ADDRESS/link">Link</a>
<button onclick="document.forms[0].submit(); open('http://TCP_ADDRESS/popup')">Submit</button>
<button onclick="location = 'http://TCP_ADDRESS/away'">Leave</button>
<script>
  fetch("http://TCP_ADDRESS/fetch").catch(() => {});
  navigator.sendBeacon("http://TCP_ADDRESS/beacon");
  try { new WebSocket("ws://TCP_ADDRESS/socket"); } catch {}
</script>
<script id="webrtc">
  const call = new RTCPeerConnection({ iceServers: [{ urls: "stun:UDP_ADDRESS" }] });
  call.createDataChannel("");
  call.setLocalDescription();
</script>
<iframe id="spare"></iframe>
</html>"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with search_engine(tmp_path_factory.mktemp("engine")) as running:
        yield running


@pytest.fixture(scope="module")
def studio(tmp_path_factory, engine):
    user = serving_user(tmp_path_factory.mktemp("tools"))
    (user.folder / "work").mkdir()
    _, certificate = private_authority(user.folder)
    with_cloudflared(user, f'exec "{sys.executable}" "{fake_cloudflared.__file__}" "{certificate}" "$@"')
    with started(user, "work", "--tunnel", **engine.variables) as running:
        yield running


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def chat_with(browse, studio, says, request, **options):
    """Opens a new chat with a model that always `says` one thing."""
    file = write_model(studio.work / f"{request.node.originalname}.gguf", says=says)
    return browse(studio, f"chat?model={file}", **options)


def switch_on(page, label):
    expect(page.get_by_label("Message")).to_be_visible()
    switch = page.get_by_label(label, exact=True)
    expect(switch).not_to_be_checked()
    if switch.is_visible():
        switch.check()
    else:  # on a phone
        page.get_by_role("button", name="Options").click()
        switch.check()
        page.get_by_role("button", name="Options").click()


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def allow(page, name, index):
    """Allows a call, and returns it once the model has made its next one."""
    calls = page.get_by_role("group", name=f"Call of {name}")
    calls.nth(index).get_by_role("button", name="Allow once").click()
    expect(calls).to_have_count(index + 2)
    return calls.nth(index)


def stop(page):
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def canvas_of(page):
    return page.frame_locator("dialog iframe").frame_locator("iframe")


def test_a_search_runs_only_when_switched_on_and_allowed_and_shows_its_sources(
    studio, engine, browse, request
):
    page = chat_with(browse, studio, calling("web_search", query="LoRA & größe"), request, viewport=PHONE)
    send(page, "What is LoRA?")
    expect(page.get_by_role("button", name="Regenerate")).to_be_enabled()
    expect(page.locator(".markdown")).to_contain_text("web_search")

    switch_on(page, "Web search")
    send(page, "Look it up")
    expect(page.get_by_role("button", name="Allow once")).to_be_visible()
    assert engine.queries == []
    allow(page, "web_search", 0)
    assert engine.queries == ["LoRA & größe"]
    engine.is_down = True
    expect(allow(page, "web_search", 1)).to_contain_text("The search failed. Check the connection")
    stop(page)

    page.reload()
    sources = page.get_by_role("list", name="Sources")
    expect(sources.get_by_role("listitem")).to_have_text(
        ["LoRA <b> explainedexample.org", "Low-rank adaptation in Kölndocs.example.com"]
    )
    expect(sources.get_by_role("link").first).to_have_attribute("href", "https://example.org/lora")
    assert page.get_by_role("log").evaluate("log => log.scrollWidth <= log.clientWidth")


def test_a_real_model_computes_with_python(studio, browse):
    page = browse(studio, f"chat?model={write_granite(studio.work)}")
    switch_on(page, "Python")
    page.get_by_role("button", name="Options").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("60")
    send(page, "Use Python to find the product of 1234 and 5678.")
    page.get_by_role("button", name="Allow once").click()
    expect(page.get_by_role("group", name="Call of run_python").locator(".log")).to_have_text("7006652")
    expect(page.locator(".markdown").last).to_contain_text(re.compile("7,?006,?652"))


def test_a_crashed_mcp_server_is_started_again(studio, browse, request):
    server = {"command": sys.executable, "args": [str(Path(__file__).with_name("fragile_server.py"))]}
    (studio.user.home / "studio/mcp.json").write_text(json.dumps({"mcpServers": {"fragile": server}}))
    page = chat_with(browse, studio, calling("process_id"), request)
    switch_on(page, "MCP servers")
    send(page, "Who are you?")
    first = int(allow(page, "process_id", 0).locator(".log").inner_text())
    os.kill(first, signal.SIGKILL)
    assert int(allow(page, "process_id", 1).locator(".log").inner_text()) != first
    stop(page)

    # A typing error in the file must not just switch the tools off.
    (studio.user.home / "studio/mcp.json").write_text("{,}")
    page.reload()
    send(page, "And now?")
    expect(page.get_by_role("alert")).to_contain_text("mcp.json: Expecting property name")
    (studio.user.home / "studio/mcp.json").unlink()


def test_a_page_runs_in_the_canvas_on_a_phone_through_the_tunnel(studio, chromium):
    url = f"https://{fake_cloudflared.NAME}"
    proxy = {"server": f"http://127.0.0.1:{(studio.work / 'edge-port').read_text()}"}
    file = write_model(studio.work / "todo.gguf", says=TODO_LIST)
    with chromium.new_context(proxy=proxy, ignore_https_errors=True, viewport=PHONE) as context:
        context.set_default_timeout(TIMEOUT_SECONDS * 1000)
        page = context.new_page()
        with page.expect_response("**/api/**") as without_token:
            page.goto(url)
        assert without_token.value.status == 401
        page.goto(f"{url}/?token={studio.token}#/chat?model={file}")
        send(page, "Write a to-do list")
        expect(page.get_by_role("button", name="Regenerate")).to_be_enabled()
        expect(page.get_by_role("button", name="Open in the canvas")).to_have_count(0)
        switch_on(page, "Canvas")
        page.get_by_role("button", name="Open in the canvas").click()

        canvas, dialog = canvas_of(page), page.get_by_role("dialog", name="Canvas")
        canvas.get_by_label("Task").fill("Buy milk")
        canvas.get_by_role("button", name="Add").click()
        canvas.get_by_role("link", name="Top").click()
        expect(dialog.get_by_role("listitem")).to_have_text(
            ["The page says: <b>Added</b>", re.compile("Script error: .*misspelt is not defined")]
        )
        expect(canvas.get_by_role("heading")).to_have_text("Buy milk")
        expect(canvas.get_by_role("heading")).to_have_css("color", "rgb(0, 128, 0)")
        assert dialog.bounding_box() == {"x": 0, "y": 0, **PHONE}

        page.get_by_role("button", name="Restart").click()
        expect(canvas.get_by_role("heading")).to_have_text("Nothing to do")
        page.get_by_role("button", name="Close").click()
        expect(page.locator("iframe")).to_have_count(0)


def test_a_page_waits_for_consent_where_the_allowlist_is_not_enforced_and_then_gets_the_keys(studio, browse):
    def without_allowlist(route):
        response = route.fetch()
        headers = {name: value for name, value in response.headers.items() if name != "connection-allowlist"}
        route.fulfill(response=response, headers=headers)

    game = "```html\n<h1>Ready</h1><body onkeydown='document.body.textContent = event.code'>\n```"
    chat = save(studio.user.home / "studio/conversations", turn("A game", game), builtin_tools=["canvas"])
    page = browse(studio, f"chat?id={chat}")
    page.route("**/chat/canvas*.html", without_allowlist)
    page.get_by_role("button", name="Open in the canvas").click()
    expect(page.get_by_role("dialog")).to_contain_text("may not keep the page off the network")
    expect(page.locator("iframe")).to_have_count(0)
    page.get_by_role("button", name="Run it anyway").click()
    expect(canvas_of(page).get_by_role("heading")).to_have_text("Ready")
    body = canvas_of(page).locator("body")
    until(lambda: body.evaluate("() => document.hasFocus()"))
    page.keyboard.press("Space")
    expect(body).to_have_text("Space")


@contextmanager
def online_page():
    """Yields ONLINE_PAGE with its addresses filled in, and the sockets that it asks."""
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        tcp_address, udp_address = (f"127.0.0.1:{each.getsockname()[1]}" for each in (tcp, udp))
        yield ONLINE_PAGE.replace("TCP_ADDRESS", tcp_address).replace("UDP_ADDRESS", udp_address), [tcp, udp]


def test_the_canvas_reaches_neither_the_token_nor_the_api_nor_the_network(studio, chromium):
    with online_page() as (html, sockets), online_page() as control, chromium.new_context() as context:
        context.set_default_timeout(TIMEOUT_SECONDS * 1000)
        page = context.new_page()
        page.goto(f"{studio.address}#/chat?model={write_model(studio.work / 'online.gguf', says=html)}")
        switch_on(page, "Canvas")
        send(page, "Write a page")
        page.get_by_role("button", name="Open in the canvas").click()

        canvas, notices = canvas_of(page), page.get_by_role("dialog").get_by_role("status")
        body = canvas.locator("body")
        for attempt in ("top.localStorage", "parent.document", "document.cookie", "top.location = '#/runs'"):
            assert body.evaluate(f"() => {{ try {{ {attempt} }} catch (e) {{ return e.name }} }}") == (
                "SecurityError"
            ), attempt
        assert body.evaluate("() => [localStorage.getItem('trainready.token'), origin]") == [None, "null"]
        asking = f"() => fetch('{studio.url}/api/about', {{mode: 'no-cors'}}).catch(() => 'refused')"
        assert body.evaluate(asking) == "refused"
        expect(notices).to_contain_text(f"the canvas has no network: {studio.url}")
        canvas.get_by_role("link").click()
        expect(notices).to_contain_text("/link")
        canvas.get_by_role("button", name="Submit").click(no_wait_after=True)
        page.get_by_role("button", name="Restart").click()
        canvas.get_by_role("button", name="Leave").click(no_wait_after=True)
        expect(canvas.get_by_role("button", name="Leave")).to_have_count(0)
        page.get_by_role("button", name="Restart").click()
        expect(canvas.locator("#spare")).to_be_attached()
        assert body.evaluate("() => typeof RTCPeerConnection") == "undefined"
        # A new frame has WebRTC again. Chromium then ends the canvas's process, so this comes last.
        with suppress(Error):
            body.evaluate("() => { spare.srcdoc = webrtc.outerHTML }")

        # Outside the canvas, the same page does reach its sockets. That also gives the canvas time to.
        control_html, control_sockets = control
        outside = context.new_page()
        (file := studio.work / "outside.html").write_text(control_html)
        outside.goto(file.as_uri(), wait_until="commit")
        for each in control_sockets:
            until(lambda each=each: outside.wait_for_timeout(20) or select.select([each], [], [], 0)[0])
        assert select.select(sockets, [], [], 0)[0] == []
