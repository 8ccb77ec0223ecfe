"""Pictures through `serve` and `chat`, to a real llama.cpp whose model names the colour that it sees."""

import base64
import json
import os
import time

import anthropic
import httpx
import openai
import pytest

from ci.loopback import serve
from tests.serve.conftest import assert_no_server_is_left, served, serving_user
from tests.serve.pictures import AS_SAVED, BLUE, RED, data_url, halves, in_base64, saved
from tests.serve.test_chat import conversation_with, pipe
from tests.serve.test_clients import claude, gpt
from tests.serve.test_serve import llama_server
from tests.serve.tiny import write_model, write_projector
from trainready.llamacpp.server import client_for
from trainready.serve import gateway
from trainready.serve.attachments import typed_path

QUESTION = "Colour?"


def write_seeing_model(folder, **stored):
    write_model(folder / "eye.gguf", sees=True)
    write_projector(folder / "mmproj-eye.gguf", **stored)


@pytest.fixture(scope="module")
def eye(tmp_path_factory):
    user = serving_user(tmp_path_factory.mktemp("eye"))
    write_seeing_model(user.folder, image_max_tokens=70, image_batch_tokens=600)
    with served(user, "eye.gguf", "--", "--threads", "1") as server:
        yield server


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/web.webp").write_bytes(AS_SAVED["web.webp"][0])
    (tmp_path / "site/page.html").write_text("<p>A page</p>")
    with serve(tmp_path / "site") as site:
        yield site


def asking(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def by_chat_completions(server, url):
    reply = gpt(server).chat.completions.create(model=server.model, messages=asking(url), temperature=0)
    return reply.choices[0].message.content


def by_responses(server, url):
    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    request = {"model": server.model, "input": [{"role": "user", "content": content}], "temperature": 0}
    return gpt(server).responses.create(**request).output_text


def by_messages(server, url):
    source = {"type": "url", "url": url}
    if url.startswith("data:"):
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    content = [{"type": "text", "text": QUESTION}, {"type": "image", "source": source}]
    request = {"model": server.model, "messages": [{"role": "user", "content": content}], "max_tokens": 9}
    with claude(server).messages.stream(**request) as stream:
        return "".join(stream.text_stream)


APIS = pytest.mark.parametrize("ask", [by_chat_completions, by_responses, by_messages])
REFUSED = (openai.BadRequestError, anthropic.BadRequestError)


@APIS
def test_the_model_sees_what_a_person_sees(eye, ask):
    answers = {name: ask(eye, data_url(content)) for name, (content, _) in AS_SAVED.items()}
    assert answers == {name: colour for name, (_, colour) in AS_SAVED.items()}


def test_serve_says_whether_the_model_takes_pictures(eye, hello):
    assert (eye.images, hello.images) == (True, False)
    with pytest.raises(openai.APIStatusError, match="image input is not supported"):
        client = gpt(hello).with_options(max_retries=0)
        client.chat.completions.create(model=hello.model, messages=asking(data_url(RED)))


def test_the_projector_gives_llama_server_the_sizes_of_training(eye):
    command = " ".join(llama_server(eye.user).cmdline())
    assert "--image-max-tokens 70 --ubatch-size 600 --batch-size 2048" in command


@APIS
def test_no_url_is_fetched_and_no_file_is_read_by_default(eye, ask, site):
    with pytest.raises(REFUSED, match="--fetch-images"):
        ask(eye, f"{site.url}/web.webp")
    assert site.sent == {}
    (eye.user.folder / "own.png").write_bytes(RED)
    for url in ("file://own.png", str(eye.user.folder / "own.png")):
        with pytest.raises(REFUSED, match="reads no files"):
            ask(eye, url)


@pytest.mark.slow
def test_urls_are_fetched_on_request(user, site):
    write_model(user.folder / "eye.gguf", sees=True)
    write_projector(user.folder / "site/tower.gguf")
    with served(user, "eye.gguf", "--fetch-images", "--", "--mmproj", "site/tower.gguf") as server:
        for ask in (by_chat_completions, by_responses, by_messages):
            assert ask(server, f"{site.url}/web.webp") == "Blue."
        for name, cause in (("gone.png", "answered 403"), ("page.html", "is HTML or SVG")):
            with pytest.raises(REFUSED, match=cause):
                by_responses(server, f"{site.url}/{name}")


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (asking(data_url(RED[:60]))[0]["content"][0], "a picture in the request is damaged"),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,é"}}, "base64"),
        ({"type": "image_url"}, "an image part has no picture"),
        ({"type": "image", "source": {"type": "file", "file_id": "f"}}, "file ids are not supported"),
        ({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}, "audio and video"),
        ({"type": "video_url", "video_url": {"url": ""}}, "audio and video"),
    ],
)
def test_a_bad_part_is_named(eye, part, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        gpt(eye).chat.completions.create(model="any", messages=[{"role": "user", "content": [part]}])


def test_the_rest_of_a_request_is_left_as_it_is(eye):
    """A tool's arguments may look like an image part."""
    call = {
        "type": "tool_use",
        "id": "a",
        "name": "draw",
        "input": {"type": "image", "source": "é\U0001f600"},
    }
    result = {"type": "tool_result", "tool_use_id": "a", "content": "done"}
    turns = [("user", "Draw"), ("assistant", [call]), ("user", [result])]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert (
        claude(eye).messages.create(model="any", messages=messages, max_tokens=9).content[0].text == "Hello."
    )


def test_plain_http_clients(eye):
    wrapped = base64.encodebytes(BLUE).decode()  # in lines, as `base64 FILE` prints it
    body = json.dumps({"messages": asking(f"data:image/png;base64,{wrapped}")}).encode()
    with client_for(eye.url, eye.api_key) as client:
        in_chunks = client.post("/v1/chat/completions", content=iter([body[:50], body[50:]]))
        assert in_chunks.json()["choices"][0]["message"]["content"] == "Blue."
        as_curl_sends = {"Content-Type": "application/x-www-form-urlencoded", "Expect": "100-continue"}
        large = json.dumps(json.loads(body) | {"user": "x" * 2**21})
        assert "Blue." in client.post("/v1/chat/completions", content=large, headers=as_curl_sends).text
        broken = client.post("/v1/chat/completions", content=body[:-1])
        assert (broken.status_code, "not JSON" in broken.text) == (400, True)
        marker = client.get("/props").json()["media_marker"]
        prompt = {"prompt_string": f"{marker}?", "multimodal_data": [in_base64(AS_SAVED["web.webp"][0])]}
        assert client.post("/completion", json={"prompt": prompt}).json()["content"] == "Blue."


def test_the_key_is_demanded_before_a_picture_is_read(eye):
    with pytest.raises(openai.AuthenticationError):
        gpt(eye, "theirs").chat.completions.create(
            model="any", messages=asking(data_url(b"no picture" * 10**6))
        )
    assert httpx.get(f"{eye.url}/health", trust_env=False).status_code == 200


def test_text_that_is_not_ascii_does_not_grow_on_its_way():
    body = json.dumps({"prompt": "日本語" * 100}, ensure_ascii=False).encode()
    assert gateway._with_pictures_converted(body, convert=None) == body


def test_a_request_beyond_the_limit_is_refused(eye):
    with client_for(eye.url, eye.api_key) as client:
        refused = client.post("/v1/chat/completions", content=(b" " * 2**20 for _ in range(101)))
    assert (refused.status_code, "more than 100 MiB" in refused.text) == (413, True)


@pytest.mark.slow
def test_an_answer_streams_and_stops_when_its_client_leaves(user):
    write_model(user.folder / "long.gguf", endless=True, context=2**20)
    write_projector(user.folder / "mmproj-long.gguf")
    with served(user, "long.gguf", "--context", "1024k", "--", "--threads", "1") as server:
        request = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
        with gpt(server).chat.completions.create(**request) as stream:
            assert next(chunk for chunk in stream if chunk.choices[0].delta.content)
        with client_for(server.url, server.api_key) as client:
            deadline = time.monotonic() + 30
            while client.get("/slots").json()[0]["is_processing"]:
                assert time.monotonic() < deadline
                time.sleep(0.05)


def test_chat_attaches_pictures(command, user):
    write_seeing_model(user.folder)
    (user.folder / "my photo.jpg").write_bytes(AS_SAVED["rotated.jpg"][0])
    assert command("chat", "eye.gguf", QUESTION, "--image", "~/my photo.jpg").out == "Red.\n"
    twice = json.loads(command("chat", "eye.gguf", "--json", *["--image", "my photo.jpg"] * 2).out)
    assert twice["text"] == "Red." and twice["prompt_tokens"] > 2 * 64
    assert_no_server_is_left(user)


@pytest.mark.parametrize(
    ("model", "picture", "message"),
    [
        ("tiny.gguf", "red.png", "tiny takes no pictures"),
        ("eye.gguf", "typo.png", "cannot read typo.png: No such file"),
        ("eye.gguf", "tiny.gguf", "tiny.gguf is not an image"),
        ("eye.gguf", "mirror", "cannot read mirror"),
        ("eye.gguf", "http://127.0.0.1/red.png", "does not download pictures"),
        ("mmproj-eye.gguf", "red.png", "is a model's vision projector"),
    ],
)
def test_chat_refuses_before_a_model_loads(command, user, model, picture, message):
    write_seeing_model(user.folder)
    (user.folder / "red.png").write_bytes(RED)
    assert message in command("chat", model, QUESTION, "--image", picture, status=2).err
    assert not (user.home / "serving/logs").exists()


def test_a_piped_picture_is_pointed_to_the_option(command, monkeypatch):
    pipe(monkeypatch, RED)
    assert "`--image FILE`" in command("chat", "tiny.gguf", status=2).err


@pytest.mark.parametrize("fault", ["cut", "too wide"])
def test_a_projector_that_does_not_load_leaves_the_text_working(command, user, fault):
    projector = write_projector(user.folder / "mmproj-tiny.gguf", width=64 if fault == "too wide" else 32)
    if fault == "cut":
        projector.write_bytes(projector.read_bytes()[:-999])
    said = command("chat", "tiny.gguf", "Hi")
    assert said.out == "Hello.\n" and "warning: tiny will take no pictures" in said.err
    (user.folder / "red.png").write_bytes(RED)
    assert "tiny takes no pictures" in command("chat", "tiny.gguf", "--image", "red.png", status=2).err


@pytest.mark.slow
@pytest.mark.linux
def test_pictures_at_a_terminal(user):
    write_seeing_model(user.folder)
    (user.folder / "red.png").write_bytes(RED)
    (user.folder / "Blue One.png").write_bytes(BLUE)
    keyboard, terminal = os.openpty()
    with user.start("chat", "eye.gguf", "--image", "red.png", stdin=terminal) as child:
        lines = ["One?", "And again?", "/clear", "/image typo.png", "/image 'Blue One.png'", ""]
        lines += ["/image red.png", "/clear", "None?", "/bye", ""]
        os.write(keyboard, "\n".join(lines).encode())
        answers, said = child.communicate(timeout=120)
    os.close(keyboard), os.close(terminal)
    assert (child.returncode, answers.split()) == (0, ["Red.", "Red.", "Blue.", "Hello."]), said
    assert "cannot read typo.png" in said and "/image FILE attaches" in said


@pytest.mark.parametrize("typed", ["it's 1.png", '"it\'s 1.png"', r"it\'s\ 1.png", r"'it'\''s 1.png'"])
def test_a_file_that_is_dropped_on_the_terminal_is_found(tmp_path, monkeypatch, typed):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "it's 1.png").touch()
    assert typed_path(typed) == "it's 1.png"


def test_pictures_count_towards_the_context(eye):
    chat = conversation_with(eye, context=eye.context)
    urls = [data_url(saved(halves("red", lower))) for lower in ("blue", "white", "black")]
    chat.ask("x" * 2700, lambda *_: None, urls[:1])
    second = chat.ask("Two", lambda *_: None, urls[1:2])
    assert chat.forgotten == 0 and second.prompt_tokens < 200  # the first turn is still in the KV cache
    chat.ask("Three", lambda *_: None, urls[2:])  # its text alone would fit
    assert (len(chat.turns), chat.forgotten) == (2, 1)
