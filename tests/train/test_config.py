"""Options as people type them, in flags and in config files."""

import re
from contextlib import suppress

import msgspec
import pytest
import tomli_w
import yaml
from hypothesis import given
from hypothesis import strategies as st

from trainready.cli import app
from trainready.cli.train_flags import given_options
from trainready.core.errors import BadInput
from trainready.train import external_names
from trainready.train.config import parse_config
from trainready.train.conflicts import conflicts
from trainready.train.options import SPECS, checked, flag
from trainready.train.paths import located
from trainready_runtime.core.settings import Settings


def flags(*words):
    return given_options(app.load_command("train").make_context("train", list(words)))


def refusal(action, *arguments):
    with pytest.raises(BadInput) as caught:
        action(*arguments)
    return f"{caught.value.message} | {caught.value.hint}"


def test_flags_take_aliases_lists_and_any_letter_case():
    assert flags(
        *("--lr", "2e-4", "--method", "QLoRA", "--targets", "q, k,", "--targets", "v", "--no-recompute"),
        *("--reward", "a,b.py", "--reward", "c", "--report-to", "WandB", "--max-steps", "1e3"),
    ) == {
        "learning_rate": 2e-4, "method": "qlora", "targets": ("q", "k", "v"), "recompute": False,
        "reward": ("a,b.py", "c"), "report_to": ("wandb",), "max_steps": 1000,
    }  # fmt: skip


def test_data_may_be_repeated_and_one_source_stays_a_string():
    assert flags("--data", "a,b.csv") == parse_config(b"data: ['a,b.csv']", "c.yaml") == {"data": "a,b.csv"}
    both = {"data": ("a.csv", "b.txt")}
    assert flags("--data", "a.csv", "--data", "b.txt") == both
    assert parse_config(b'data = ["a.csv", "b.txt"]', "c.toml") == both


@pytest.mark.parametrize("names", [["a.csv"], ["a.csv", "b.csv"]])
def test_sources_are_located_and_stored_as_they_were_given(tmp_path, monkeypatch, names):
    monkeypatch.chdir(tmp_path)
    paths = [str(tmp_path.resolve() / name) for name in names]
    settings = Settings(model="some/model", **flags(*(f"--data={name}" for name in names)))
    for name in names:
        assert f"{name}, which does not exist" in refusal(located, settings)
        (tmp_path / name).touch()
    stored = msgspec.json.encode(located(settings))
    assert msgspec.json.decode(stored)["data"] == (paths if len(paths) > 1 else paths[0])
    assert msgspec.json.decode(stored, type=Settings) == located(settings)


def test_template_options_keep_their_case_and_commas():
    wanted = {"template_option": ("Tools=[1, 2]", "think=false")}
    assert flags("--template-option", "Tools=[1, 2]", "--template-option", "think=false") == wanted
    assert parse_config(b'template_option = {Tools = "[1, 2]", think = false}', "c.toml") == wanted


@pytest.mark.parametrize("name", ["ansii", "base64"])
def test_an_unknown_encoding_is_refused_before_anything_starts(name):
    [(message, _)] = conflicts(Settings(encoding=name), {})
    assert message == f"`--encoding {name}` is not a text encoding"


def test_a_comma_after_a_leading_zero_is_decimal():
    assert flags("--validation", "0,1") == {"validation": 0.1}


def test_other_trainers_spellings_are_read():
    text = b"targets: all-linear\nreport_to: none\nvalidation: 10%\nwarmup: 7 %"
    assert parse_config(text, "c.yaml") == {"targets": (), "report_to": (), "validation": 0.1, "warmup": 0.07}


@pytest.mark.parametrize(
    ("command", "unknown", "meant"),
    [
        ("train", "--lora_r=8", "--rank"),
        ("train", "--dataset_config", "--subset"),
        ("train", "--max_seq_length", "--max-length"),
        ("train", "--gradient_checkpointing", "--recompute"),
        ("train", "--learning_rate", "--learning-rate"),
        ("train", "--confg", "--config"),
        ("doctor", "--fixx", "--fix"),
    ],
)
def test_an_unknown_flag_gets_the_nearest_and_its_commands_help(command, unknown, meant):
    said = refusal(app.run, [command, unknown])
    assert f"{unknown} | did you mean `{meant}`? `trainready {command} --help`" in said


@pytest.mark.parametrize(
    "name", ["deepspeed", "local_rank", "neftune_noise_alpha", "load_best_model_at_end", "eos_token"]
)
def test_another_trainers_option_is_not_taken_for_a_misspelling(name):
    assert "did you mean" not in refusal(app.run, ["train", f"--{name}"])


@pytest.mark.parametrize("name", ["per_device_train_batch_size", "gradient_accumulation_steps"])
def test_a_part_of_the_batch_size_is_explained_in_flags_and_files(name):
    assert "the effective batch size" in refusal(app.run, ["train", flag(name), "2"])
    assert "the effective batch size" in refusal(parse_config, f"{name}: 2".encode(), "c.yaml")


def test_advice_on_other_trainers_options_names_only_options_that_exist():
    assert set(external_names.RENAMED.values()) <= set(SPECS)
    assert not {*external_names.RENAMED, *external_names.ADVICE} & set(SPECS)
    advised = set(re.findall(r"`(--[a-z-]+)", " ".join(external_names.ADVICE.values())))
    assert advised and advised <= set(map(flag, SPECS))


def test_help_names_every_option(capsys):
    assert app.run(["train", "--help"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert all(flag(name) in text for name in SPECS)
    assert "LoRA adapter: --rank N The LoRA rank. Default: 16." in text
    assert "--no-recompute" in text and "--no-dry-run" not in text


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("rank", "0", "takes a whole number from 1 to 4096, not `0`"),
        ("rank", "1.5", "a whole number"),
        ("learning_rate", "nan", "not `nan`"),
        ("epochs", "inf", "not `inf`"),
        ("alpha", "1,000", "the comma in `1,000` is ambiguous"),
        ("batch_size", "1,00", "the comma in `1,00` is ambiguous"),
        ("max_memory", "1,5GiB", "the comma in `1,5GiB` is ambiguous"),
        ("validation", "100%", "a percentage from 0 to below 100"),
        ("max_memory", "6", "a size such as 6GiB"),
        ("max_memory", "6 gigs", "a size such as 6GiB"),
        ("max_memory", "1e999G", "a size such as 6GiB"),
        ("precision", "half", "takes bf16 or fp16 or fp32, not `half`"),
        ("columns", "question", "takes ROLE=NAME"),
        ("model", " ", "is empty"),
    ],
)
def test_a_bad_value_is_named(name, text, words):
    message = refusal(flags, flag(name), text)
    assert message.startswith(f"`{flag(name)}` ") and words in message


@pytest.mark.parametrize("command", [["train"], ["eval", "run"]])
def test_a_bad_value_points_to_the_help_of_its_command(command):
    assert f"`trainready {command[0]} --help`" in refusal(app.run, [*command, "--max-memory", "0"])


@given(
    st.integers(2, 999),
    st.sampled_from(["", " "]),
    st.sampled_from([("GiB", 2**30), ("G", 2**30), ("GB", 10**9), ("MiB", 2**20), ("MB", 10**6)]),
    st.sampled_from([str, str.lower, str.upper]),
)
def test_sizes_are_read_in_any_spelling(count, space, unit, case):
    assert checked(SPECS["max_memory"], case(f"{count}.5{space}{unit[0]}"), "") == (count + 0.5) * unit[1]


YAML = """\
\ufeff# a comment\r
Learning-Rate: 2e-4\r
alpha: null\r
targets: q_proj, v_proj\r
report_to: [TensorBoard]\r
columns: {Prompt: "why, then?", completion: no}\r
dry_run: Yes\r
max memory: 6 GiB\r
"""
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
TOML = """\
\ufeffLR = 2e-4\r
targets = ["q_proj", "v_proj"]\r
report-to = "tensorboard"\r
dry-run = true\r
max_memory = "6G"\r
[columns]\r
prompt = "why, then?"\r
completion = "no"\r
"""


@pytest.mark.parametrize(("text", "name"), [(YAML, "c.yml"), (TOML, "c.TOML")])
def test_a_config_as_people_save_it(text, name):
    assert parse_config(text.encode(), name) == {
        "learning_rate": 2e-4, "targets": ("q_proj", "v_proj"), "report_to": ("tensorboard",),
        "columns": ("prompt=why, then?", "completion=no"), "dry_run": True, "max_memory": 6 * 2**30,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("c.yaml", "seed: 1\nepocs: 2", "line 2: there is no option `epocs` | did you mean `epochs`?"),
        ("c.yaml", "lr: 1\n\nlearning-rate: 2", "line 3: `learning_rate` is already set on line 1"),
        ("c.yaml", "columns:\n  text: a\n  text: b", "line 3: `text` is set twice"),
        ("c.yaml", "seed: 1\nmodel: a: b", "line 2: mapping values are not allowed here"),
        ("c.yaml", "seed: 1\nrank: [1, 2]", "line 2: `rank` takes a single value"),
        ("c.yaml", "rank: true", "line 1: `rank` takes a whole number"),
        ("c.yaml", "model = 'a'", "c.yaml: `key: value` was expected"),
        ("c.yaml", "model: !!python/name:os.getcwd ''", "line 1: a plain word or number was expected"),
        ("c.yaml", "a: &a [*a]", "line 1: found unconstructable recursive node"),
        ("c.yaml", "seed: 1\nseed: 2", "line 2: `seed` is set twice"),
        ("c.yaml", f"a: &a {'x' * 9999}\nb: [{'*a,' * 999}]", "line 2: it is larger than 64 KiB once its"),
        ("c.yaml", ALIAS_BOMB, "line 2: it is nested too deeply"),
        ("c.yaml", "a: " + "[" * 60_000, "it is nested too deeply"),
        ("c.yaml", "#" * 70_000, "it is larger than 64 KiB"),
        ("c.toml", "rank = 1\nrank = 2", "line 2: Cannot overwrite a value"),
        ("c.toml", "seed = 1\n\nrank = -1", "line 3: `rank` takes a whole number"),
        ("c.toml", "seed = 1\n[train]\nrank = 2", "line 2: there is no option `train`"),
        ("c.toml", "a = " + "[" * 60_000, "it is nested too deeply"),
        ("c.toml", "a." * 30_000 + "a = 1", "it is nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_is_refused_by_line(name, text, words):
    assert words in refusal(parse_config, text.encode(), name)


WORDS = st.text("abyesno019.:#é ", min_size=1).map(str.strip).filter(bool)
VALUES = {
    "model": WORDS,
    "seed": st.integers(0, 2**32 - 1),
    "learning_rate": st.floats(0, 1),
    "rslora": st.booleans(),
}


@given(st.fixed_dictionaries({}, optional=VALUES))
def test_values_come_back_from_either_kind_of_file(values):
    assert parse_config(yaml.safe_dump(values).encode(), "c.yaml") == values
    assert parse_config(tomli_w.dumps(values).encode(), "c.toml") == values


@given(st.sampled_from(list(SPECS)), st.text("[]{}:,&*!'\"\\\n -=.01eGa\0"), st.sampled_from([":", " ="]))
def test_any_text_is_read_or_refused(key, text, sign):
    with suppress(BadInput):
        values = parse_config(f"{key}{sign} {text}".encode(), "c.yaml" if sign == ":" else "c.toml")
        assert all(type(value) in (SPECS[name].kind, tuple) for name, value in values.items())
