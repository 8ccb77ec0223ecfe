"""Writes conversations as studio stores them, for the tests that need no model to answer."""

import secrets

from trainready.core import documents
from trainready.studio.chat.conversations import Chat, Setup, Step, Turn


def turn(question, answer="Fine.", *, base=None, finish="stop", **fields):
    texts = {"base": base, "tuned": answer} if base else {"tuned": answer}
    answers = {side: [Step(text=text, finish=finish)] if text else [] for side, text in texts.items()}
    return Turn(question=question, model="hello.gguf", answers=answers, **fields)


def save(folder, *turns, updated="2026-01-01T00:00:00Z", model="hello.gguf", **setup):
    chat = Chat(id=secrets.token_hex(8), updated=updated, setup=Setup(model=model, **setup), turns=[*turns])
    (folder / f"{chat.id}.json").write_text(documents.encode(chat))
    return chat.id
