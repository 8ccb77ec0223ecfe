import json

from tests.data.tiny import chat, tiny_tokenizer
from trainready_runtime.core.settings import Settings
from trainready_runtime.train.rows import Reader


def test_the_examples_of_one_conversation_are_held_out_together(tmp_path):
    rows = [
        {"messages": chat(f"topic {n}", "<think>why</think>first", "more", "<think>so</think>second")}
        for n in range(10)
    ]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokenizer = tiny_tokenizer("qwen3")  # its template drops earlier reasoning, so each answer stands alone
    settings = Settings(data=str(tmp_path / "data.jsonl"), validation=0.3)
    data = Reader(settings, tokenizer, tmp_path, print, None).read(512)

    def topics(part):
        texts = (tokenizer.decode(row.examples[0].tokens) for row in part.take(slice(None)))
        return {text.partition("topic ")[2][0] for text in texts}

    assert (len(data.training), len(data.validation)) == (14, 6)
    assert not topics(data.training) & topics(data.validation)
