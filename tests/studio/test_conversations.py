"""Versions, search and attachments of saved conversations, and how they follow their models."""

import os
from types import SimpleNamespace

import pytest

from tests.studio.saved_chats import save, turn
from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.studio.allowed_folders import AllowedFolders
from trainready.studio.chat import conversations, versions
from trainready.studio.chat.chats import Chats, Place
from trainready.studio.chat.conversations import Call, Setup, Step
from trainready.studio.chat.side import NO_ANSWER, ChatSide, first_that_fits, messages_of


@pytest.fixture
def chats(tmp_path):
    places = AllowedFolders.given(Home(tmp_path / "home"), [str(tmp_path)])
    (places.own / "conversations").mkdir(parents=True)
    return Chats(places, tools=None)


def questions(turns):
    return "".join(each.question for each in turns)


def test_every_version_can_be_reached_again():
    turns = [turn("a"), turn("b"), turn("c")]
    turns = versions.with_new_version(turns, 2, turn("C"))
    turns = versions.with_new_version(turns, 1, turn("B"))
    turns = versions.with_new_version(turns, 1, turn("β"))
    assert [questions(versions.with_version_shown(turns, 1, each)) for each in range(3)] == [
        "abC",
        "aB",
        "aβ",
    ]
    first = versions.with_version_shown(turns, 1, 0)
    assert questions(versions.with_version_shown(first, 2, 0)) == "abc"
    assert versions.with_version_shown(first, 1, 2) == turns
    for index, version in ((1, 3), (1, -1), (2, 0), (-1, 0)):
        with pytest.raises(BadInput, match="no such"):
            versions.with_version_shown(turns, index, version)


@pytest.mark.parametrize(
    ("turns", "kept"),
    [([turn("a", "")], 0), ([turn("other", "")], 1), ([turn("a", ""), turn("later")], 1), ([turn("a")], 1)],
)
def test_only_an_unanswered_repeat_leaves_no_version(turns, kept):
    (new,) = versions.with_new_version(turns, 0, turn("a"))
    assert (len(new.other_versions), new.version) == (kept, kept)


@pytest.mark.parametrize("native", [True, False])
def test_a_stopped_turn_stays_in_the_history_with_its_calls_and_a_failed_one_does_not(native):
    call = Call(id="1", server="mine", name="pay", arguments={}, repaired=False, status="done", result="Paid")
    calling = turn("Pay", stopped=True)
    calling.answers["tuned"] = [Step(calls=[call]), Step(reasoning="So")]
    turns = [calling, turn("Huge", "", error={"message": "too long"}), turn("Wait", ""), turn("And?", "")]
    messages = messages_of(turns, "tuned", "", lambda each: each.question, native=native)
    pay, _, result, *rest = (message["content"] for message in messages)
    assert (pay, "Paid" in result, rest) == ("Pay", True, [NO_ANSWER, "Wait", NO_ANSWER, "And?"])


@pytest.mark.parametrize("last", [1, 5, 32, 33, 1000])
def test_the_history_is_trimmed_by_no_more_than_needed(last):
    for lowest in {0, last // 2}:
        for needed in range(last + 2):
            found = first_that_fits(lowest, last, lambda first, needed=needed: first >= needed)
            assert found == min(max(needed, lowest), last)


def test_a_slow_prompts_progress_is_shown_until_the_answer_begins():
    endpoint = SimpleNamespace(context=8192, tools=True, images=False)
    side = ChatSide((None, endpoint), Setup(model=""), "tuned", {}, None)
    stages = []
    for event in (
        {"prompt_progress": {"total": 200, "processed": 0, "time_ms": 3}},
        {"prompt_progress": {"total": 200, "processed": 50, "time_ms": 9000}},
        {},
    ):
        side._take(event | {"choices": []}, Step(), print)
        stages.append(side.stage)
    assert stages == ["", "Reading the conversation: 25%", ""]


def test_search_ignores_case_finds_hidden_versions_and_sees_changed_files(chats):
    folder = chats.saved.folder
    edited = versions.with_new_version([turn("Hi"), turn("Größe der Straße?")], 1, turn("Never mind"))
    name = save(folder, *edited)
    other = save(folder, turn("Cafe\u0301", "It is 100% [open]."))
    (found,) = chats.index.search("STRASSE  hi", 9)["chats"]
    assert found["id"] == name
    (found,) = chats.index.search("strasse", 9)["chats"]
    assert (found["turn"], found["excerpt"][1], found["excerpt"][0][-4:]) == (1, "Straße", "der ")
    assert [each["id"] for each in chats.index.search("café % [", 9)["chats"]] == [other]

    (folder / f"{other}.json").write_text("{")
    assert chats.index.search("café", 9)["total"] == 0
    assert {each["title"] for each in chats.index.search("", 9)["chats"]} == {"Hi", "Unreadable conversation"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_the_same_however_it_was_saved(chats, encoding):
    attached = chats.attachments.add("a.txt", "Grüße\r\nzwei".encode(encoding))
    content = chats.attachments.content("Well?", [attached], with_pictures=False)
    assert content == '<file name="a.txt">\nGrüße\nzwei\n</file>\n\nWell?'


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Grüße".encode("cp1252"), "not valid UTF-8"),
        (b"%PDF-1.7\n", "neither a picture nor a text file"),
        (b"PK\3\4\0\0\xff", "neither a picture nor a text file"),
        (b"\xef\xbb\xbf \n", "is empty"),
    ],
)
def test_another_file_is_refused_with_the_cause(chats, content, cause):
    with pytest.raises(BadInput, match=cause):
        chats.attachments.add("a", content)


def test_an_attachment_goes_with_the_last_chat_that_has_it(chats):
    shared, unsent, abandoned = (chats.attachments.add("a", text) for text in (b"1", b"2", b"3"))
    os.utime(chats.attachments.folder / abandoned.file, (0, 0))
    hidden = versions.with_new_version([turn("a", attachments=[shared])], 0, turn("b"))
    names = [save(chats.saved.folder, turn("a", attachments=[shared])), save(chats.saved.folder, *hidden)]
    for name, left in zip(names, ({shared.file, unsent.file}, {unsent.file}), strict=True):
        chats.delete(name)
        assert {path.name for path in chats.attachments.folder.iterdir()} == left


def test_a_change_from_an_outdated_tab_or_past_the_size_limit_is_refused(chats, monkeypatch):
    name = save(chats.saved.folder, turn("a"))
    chats.edit_answer(name, Place(0, 0), "Mine")
    with pytest.raises(BadInput, match="changed in another tab"):
        chats.edit_answer(name, Place(0, 0), "Theirs")
    monkeypatch.setattr(conversations, "MAX_BYTES", 5000)
    with pytest.raises(BadInput, match="reached its limit"):
        chats.edit_answer(name, Place(0, 1), "x" * 5000)
    assert chats.saved.read(name).turns[0].answers["tuned"][0].text == "Mine"


def test_chats_follow_a_model_only_once_it_has_moved(chats, tmp_path):
    old, new = tmp_path / "hello.gguf", tmp_path / "new.gguf"
    name, other = (save(chats.saved.folder, turn("a"), model=each) for each in ("hello.gguf", "hello.gguf2"))
    with pytest.raises(FileNotFoundError), chats.following({old: new}):
        old.rename(new)
    assert chats.of_models([old]) == [name]
    with chats.following({old: new}):
        new.touch()
    moved = chats.saved.read(name)
    assert (moved.setup.model, moved.turns[0].model, moved.updated[:10]) == (
        str(new),
        "new.gguf",
        "2026-01-01",
    )
    with chats.following({new: None}):
        new.unlink()
    assert [chats.saved.read(each).setup.model for each in (name, other)] == ["", "hello.gguf2"]
