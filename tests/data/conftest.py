import json
from itertools import count

import pytest

from tests.data.tiny import tiny_tokenizer
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.corpus import prepare


@pytest.fixture
def load(tmp_path):
    """Returns a function that prepares a corpus from rows, a file's text or bytes, a path, or a tuple of
    paths.
    """
    scratch = (tmp_path / f"scratch-{number}" for number in count())

    def load(content, name="d.jsonl", tokenizer="chatml", max_length=512, **options):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        if isinstance(content, str | bytes):
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
            content = tmp_path / name
        tokenizer = tiny_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
        sources = tuple(map(str, content)) if isinstance(content, tuple) else str(content)
        keywords = {key: options.pop(key) for key in ("text_length", "resumed", "images") if key in options}
        keywords["validation"] = options.pop("as_validation", False)
        return prepare(
            sources, tokenizer, Settings(**options), max_length, next(scratch), lambda _: None, **keywords
        )

    return load


@pytest.fixture
def refused(load):
    def refused(*arguments, **options):
        with pytest.raises(Failure) as caught:
            load(*arguments, **options)
        assert caught.value.blame == "input"
        return f"{caught.value.cause} | {caught.value.hint}"

    return refused
