"""Parses Markdown into a tree of `[tag, attributes, *children]`. It never produces or passes on HTML."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
COLOURS = {
    kinds.Comment: "comment",
    kinds.Keyword: "keyword",
    kinds.String: "string",
    kinds.Number: "number",
    kinds.Name.Function: "name",
    kinds.Name.Class: "name",
    kinds.Name.Builtin: "name",
    kinds.Name.Tag: "name",
}
MAX_HIGHLIGHTED = 20_000  # characters; some lexers are slow on odd input
MAX_DEPTH = 50


@lru_cache(256)
def tree(text: str) -> list[Any]:
    return _nodes(PARSER.parse(text))


def _link(address: object) -> list[Any]:
    is_web = re.match(r"https?://", str(address), re.IGNORECASE)
    return ["a", {"href": address}] if is_web else ["span", {}]


def _nodes(tokens: list[Token]) -> list[Any]:
    stack: list[list[Any]] = [[]]
    for token in tokens:
        if token.hidden:  # the paragraphs of a tight list
            continue
        if token.nesting > 0 and len(stack) > MAX_DEPTH:
            stack.append(stack[-1])
        elif token.nesting > 0:
            start = {"start": token.attrs["start"]} if "start" in token.attrs else {}
            node = _link(token.attrs["href"]) if token.tag == "a" else [token.tag, start]
            stack[-1].append(node)
            stack.append(node)
        elif token.nesting < 0:
            stack.pop()
        else:
            stack[-1] += _leaves(token)
    return stack[0]


def _leaves(token: Token) -> list[Any]:
    if token.type == "inline":
        return _nodes(token.children or [])
    if token.type == "image":  # fetching it would tell its host whatever the model put in the address
        return [[*_link(token.attrs["src"]), f"image: {token.content or token.attrs['src']}"]]
    if token.type in ("fence", "code_block"):
        language = token.info.strip().partition(" ")[0][:30]
        return [["pre", {"language": language}, *_coloured(token.content.removesuffix("\n"), language)]]
    if token.type == "code_inline":
        return [["code", {}, token.content]]
    return [[token.tag, {}] if token.tag in ("br", "hr") else token.content]


def _coloured(code: str, language: str) -> list[Any]:
    try:
        lexer = get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return [code]
    if len(code) >= MAX_HIGHLIGHTED:
        return [code]
    pieces = []
    for kind, text in lexer.get_tokens(code):
        colour = next(
            (name for family, name in COLOURS.items() if kinds.is_token_subtype(kind, family)), None
        )
        pieces.append((colour, text))
    if "".join(text for _, text in pieces) != code:  # a few lexers drop what they do not know
        return [code]
    return [["span", {"class": colour}, text] if colour else text for colour, text in pieces]
