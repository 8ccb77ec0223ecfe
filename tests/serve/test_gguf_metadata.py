"""Our reader of GGUF headers, on files from the `gguf` package's writer."""

import gguf

from tests.serve.tiny import TEMPLATE, write_model
from trainready.llamacpp.gguf_metadata import read_metadata
from trainready.serve.models import ChatSettings, Model


def test_it_agrees_with_the_gguf_package(tmp_path):
    path = write_model(tmp_path / "tiny.gguf")
    fields = [field for field in gguf.GGUFReader(path).fields.values() if not field.name.startswith("GGUF.")]
    expected = {field.name: field.contents() if len(field.types) == 1 else None for field in fields}
    assert read_metadata(path) == expected
    assert expected["tokenizer.chat_template"] == TEMPLATE


def test_a_key_that_only_occurs_inside_a_value_is_not_found(tmp_path):
    says = "tokenizer.chat_template trainready.thinking_is_off"
    model = Model("tiny", write_model(tmp_path / "tiny.gguf", says=says, template=None))
    assert model.chat_settings() == ChatSettings(template="", thinking_is_off=False)


def test_a_truncated_header_gives_the_keys_before_the_cut(tmp_path):
    path = write_model(tmp_path / "tiny.gguf")
    content, whole = path.read_bytes(), read_metadata(path)
    for size in range(0, content.index(b"token_embd"), 97):
        path.write_bytes(content[:size])
        assert read_metadata(path).items() <= whole.items()
