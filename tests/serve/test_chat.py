"""`chat` against the real llama.cpp: one prompt, a pipe, a terminal and `--compare`."""

import io
import json
import os
import re
import signal
import sys

import pytest

from tests.serve.conftest import assert_no_server_is_left
from tests.serve.tiny import write_model
from trainready.llamacpp.server import Server, client_for
from trainready.serve.conversation import Conversation, Rejected

SPEEDS = r"\[prompt: (\d+) tokens at [1-9][\d,]* tokens/s; answer: (\d+) tokens at [\d,]+\.\d tokens/s"


def pipe(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


def conversation_with(server, context=4096):
    return Conversation(Server("", "", client_for(server.url, server.api_key), None, None), context)


def test_the_answer_goes_to_stdout_and_its_speeds_to_stderr(command, user):
    write_model(user.folder / "rude.gguf", says="Hi\x1b[2J\u2028there", template=None)
    said = command("chat", "rude.gguf", "--system", "Be brief.", "Who?")
    assert said.out == "Hi[2J\u2028there\n"
    assert re.search(SPEEDS, said.err)[2] == "2"
    assert "warning: rude has no chat template" in said.err
    assert_no_server_is_left(user)


def test_piped_utf_16_is_refused(command, monkeypatch):
    pipe(monkeypatch, "one".encode("utf-16"))
    assert "stdin is not UTF-8 text" in command("chat", "tiny.gguf", status=2).err


def test_piped_text_is_the_same_as_windows_saves_it(command, monkeypatch):
    replies = []
    for content in (b"one\ntwo", "one\r\ntwo\r\n".encode("utf-8-sig")):
        pipe(monkeypatch, content)
        said = command("chat", "tiny.gguf", "Sum up:", "--json")
        assert "warning" not in said.err
        replies.append(reply := json.loads(said.out))
        assert (reply["text"], reply["finish"], reply["base"]) == ("Hello.", "stop", None)
        assert reply["prompt_tokens_per_second"] > 0 and reply["generated_tokens_per_second"] > 0
    assert (
        replies[0]["prompt_tokens"]
        == replies[1]["prompt_tokens"]
        > len("user\nSum up:\n\none\ntwo\nassistant\n")
    )


@pytest.mark.parametrize(
    ("words", "remark"),
    [(["--max-tokens", 3], "cut at `--max-tokens`"), ([], "cut because the context is full")],
)
def test_a_cut_answer_says_why(command, user, words, remark):
    write_model(user.folder / "endless.gguf", endless=True, context=256)
    assert remark in command("chat", "endless.gguf", "x" * 220, *words).err


def test_the_oldest_turns_are_dropped_to_fit_the_context(hello):
    chat = conversation_with(hello, context=256)
    for letter in "abc":
        assert chat.ask(letter * 50, lambda *_: None).text == "Hello."
    assert ([question[0] for question, _ in chat.turns], chat.forgotten) == (["b", "c"], 1)


def test_a_message_beyond_the_context_loses_no_history(hello):
    chat = conversation_with(hello)
    chat.ask("Hi \udcff", lambda *_: None)
    with pytest.raises(Rejected, match=r"the message takes 5,\d+ tokens, and the context 4,096"):
        chat.ask("x" * 5000, lambda *_: None)
    assert len(chat.turns) == 1


@pytest.mark.slow
@pytest.mark.linux
def test_at_a_terminal(user):
    write_model(user.folder / "endless.gguf", endless=True, context=8192)
    keyboard, terminal = os.openpty()
    with user.start("chat", "endless.gguf", stdin=terminal) as child:
        os.write(keyboard, b'/what\n"""one\ntwo"""\n')
        assert child.stdout.read(12) == "Hello.Hello."  # while it is still being generated
        child.send_signal(signal.SIGINT)
        said = ""
        while "Stopped" not in said:
            said += (line := child.stderr.readline())
            assert line, said
        os.write(keyboard, b"/clear\n/BYE\n")
        child.communicate(timeout=20)
    os.close(keyboard), os.close(terminal)
    assert (child.returncode, said.count("/clear starts over")) == (0, 2)
    assert_no_server_is_left(user)


@pytest.mark.slow
def test_compare_sets_the_base_beside_the_tuned(command, user, monkeypatch):
    """What the conversion gives for each is tested with the export."""
    (user.folder / "run").mkdir()
    (user.folder / "run/run.json").touch()
    files = {True: user.folder / "tiny.gguf", False: write_model(user.folder / "t.gguf", says="Marmalade.")}
    monkeypatch.setattr("trainready.export.cache.gguf_of", lambda *_, base: files[base])
    said = command("chat", "run", "--compare", "The word?")
    assert said.out == "base:\nHello.\ntuned:\nMarmalade.\n"
    assert len(re.findall(SPEEDS, said.err)) == 2
    reply = json.loads(command("chat", "run", "--compare", "The word?", "--json").out)
    assert (reply["base"]["text"], reply["text"]) == ("Hello.", "Marmalade.")

    files[True] = write_model(user.folder / "loops.gguf", endless=True)
    reply = json.loads(command("chat", "run", "--compare", "The word?", "--json").out)
    assert (reply["base"]["generated_tokens"], reply["text"]) == (512, "Marmalade.")
    assert_no_server_is_left(user)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tiny.gguf"], "there is no prompt to answer"),
        (["tiny.gguf", "Hi", "--compare"], "is not a run, so it has no base model"),
        (["tiny.gguf", "Hi", "--temperature", "nan"], "not a temperature"),
        (["models/typo.gguf", "Hi"], "is not a file, a folder or a Hub name"),
        (["x" * 5000, "Hi"], "is not a file, a folder or a Hub name"),
        (["", "Hi"], "is not a file, a folder or a Hub name"),
        (["mirror", "Hi"], "holds no run and no model"),
        (["notes.txt", "Hi"], "is not a GGUF file"),
        ([".", "Hi"], "holds several models"),
        (["big-00002-of-00002.gguf", "Hi"], "big-00001-of-00002.gguf"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input(command, user, words, message):
    (user.folder / "notes.txt").touch()
    for name in ("other.gguf", "big-00002-of-00002.gguf"):
        (user.folder / name).write_bytes(b"GGUF")
    assert message in command("chat", *words, status=2).err


def test_too_much_on_stdin(command, monkeypatch):
    pipe(monkeypatch, b"x" * (8 * 2**20 + 1))
    assert "more than 8 MiB" in command("chat", "tiny.gguf", status=2).err
