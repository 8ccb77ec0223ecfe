"""The manual's links resolve, and its commands parse."""

import re
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.support.cli import REPOSITORY
from trainready.cli.app import load_command
from trainready.cli.train_flags import given_options

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])
SHELL_OPERATORS = {"|", ">", "<", "&&", ";", ")"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(REPOSITORY).as_posix())


def tokens(page: Path):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """Returns the anchors that GitHub gives the page's headings."""
    found = tokens(page)
    headings = [found[index + 1].content for index, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page: Path):
    for block in tokens(page):
        for token in block.children or ():
            link = token.attrGet("href") or token.attrGet("src")
            if link and "://" not in link:
                yield link


def target_of(page: Path, link: str) -> Path:
    path = link.partition("#")[0]
    return (page.parent / path).resolve() if path else page


def commands(page: Path):
    """Yields the arguments of each `trainready` command in the page's shell blocks."""
    for block in tokens(page):
        if block.type != "fence" or block.info != "sh":
            continue
        for line in block.content.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            starts = [
                index for index, word in enumerate(words) if word in ("trainready", ".venv/bin/trainready")
            ]
            if starts:
                argv = words[starts[0] + 1 :]
                ends = [index for index, word in enumerate(argv) if word in SHELL_OPERATORS]
                yield argv[: ends[0]] if ends else argv


@each_page
def test_links_and_anchors_resolve(page):
    broken = []
    for link in relative_links(page):
        target, anchor = target_of(page, link), link.partition("#")[2]
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_every_page_is_listed_in_the_readme_or_in_contributing():
    indexes = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md"]
    listed = {target_of(index, link) for index in indexes for link in relative_links(index)}
    assert set(REPOSITORY.glob("docs/**/*.md")) - listed == set()


def test_commands_parse():
    all_commands = [argv for page in PAGES for argv in commands(page)]
    assert ["train", "--output", "my-run", "--resume"] in all_commands
    for argv in all_commands:
        if not argv[0].startswith("-"):
            context = load_command(argv[0]).make_context(argv[0], argv[1:])  # raises on a usage error
            given_options(context)  # validates the values of `train`'s options
