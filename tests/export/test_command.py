"""What is exported from, where it goes, and the command itself."""

import json
import queue
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from gguf import GGUFReader
from hypothesis import given
from hypothesis import strategies as st

from tests.export.parts import edit_json, listing, logits, save_adapter, save_model
from trainready.cli.commands import export as export_command
from trainready.core import documents
from trainready.core.errors import BadInput, TrainreadyError
from trainready.core.reporter import Reporter
from trainready.export import reporter as watching
from trainready.export import staging
from trainready.export.cache import gguf_of
from trainready.export.export import export
from trainready.export.request import make_request
from trainready.export.source import find_source
from trainready.studio.allowed_folders import AllowedFolders
from trainready.studio.jobs import Jobs
from trainready.train import silence
from trainready.train.folder import RunRecord
from trainready_runtime.core.protocol import IMAGE_FOLDERS
from trainready_runtime.core.settings import Settings
from trainready_runtime.export.steps import Exporter

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def trained(place, **options):
    """A real run, with the record that the manager would write."""
    (file := place.folder / "own.jinja").write_text(TEMPLATE)
    options |= {"chat_template": str(file), "max_steps": 2, "save_every": 1, "learning_rate": 0.02}
    plan, settings = place.train(**options).plan, Settings.from_json(place.job(**options)["settings"])
    words = dict.fromkeys(["attempt", "created", "started", "command", "version"], "x")
    record = RunRecord(status="finished", step=2, settings=settings, plan=plan, **words)
    documents.write(place.folder / "out/run.json", record)
    return place.folder / "out"


def template_in(file):
    return GGUFReader(file).fields["tokenizer.chat_template"].contents()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    return save_adapter(folder / "tuned", save_model(folder / "base"))


def test_a_qlora_run_merges_into_the_16_bit_base(place, exported):
    run = trained(place, method="qlora")
    result = exported(run, "merged", "fp32")
    torch.testing.assert_close(logits(result.output), logits(place.model, run), atol=1e-4, rtol=0)
    assert Path(result.output, "chat_template.jinja").read_text() == TEMPLATE
    assert "| method | qlora |" in Path(result.output, "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_an_unfinished_run_offers_its_checkpoint_with_the_runs_template(method, place, exported):
    run = trained(place, method=method)
    for path in [*run.glob("*config.json"), *run.glob("*.jinja")]:
        path.unlink()
    with pytest.raises(BadInput, match="has not finished") as caught:
        exported(run)
    result = exported(caught.value.hint.rpartition(", ")[2])
    assert Path(result.output).name == "out-step-000002-q8_0.gguf"
    assert (template_in(result.output), result.warnings) == (TEMPLATE, [])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_cache_converts_once_and_again_after_a_change(method, place, home):
    run = trained(place, method=method)
    tuned, base = (gguf_of(str(run), home, Reporter(), base=each) for each in (False, True))
    assert template_in(base) == TEMPLATE
    assert GGUFReader(base).tensors[2].data.tobytes() != GGUFReader(tuned).tensors[2].data.tobytes()
    made = tuned.stat().st_mtime_ns
    assert gguf_of(f"{run}/", home, Reporter()).stat().st_mtime_ns == made
    (run / "chat_template.jinja").write_text(TEMPLATE.replace("[a", "[[a"))
    assert "[[a" in template_in(gguf_of(str(run), home, Reporter()))
    assert (tuned.exists(), base.exists()) == (False, True)


def test_only_an_earlier_export_is_overwritten_and_only_when_told(exported, tuned, tmp_path):
    output = Path(exported(tuned, "merged", output="a/b/").output)
    with pytest.raises(BadInput, match="exists"):
        exported(tuned, "adapter", output="a/b")
    exported(tuned, "adapter", output="a/b", overwrite=True)
    assert not (output / "model.safetensors").exists()
    (output / "notes.txt").touch()
    (tmp_path / "a/other").mkdir()
    (tmp_path / "a/other/config.json").write_text("{}")
    refusals = {"a/b": "holds `notes.txt`", "a/other": "holds `config.json`", str(tuned): "is made from"}
    for place, words in refusals.items():
        with pytest.raises(BadInput, match=words):
            exported(tuned, "merged", output=place, overwrite=True)
    (tmp_path / "x.Modelfile").touch()
    with pytest.raises(BadInput, match=r"x\.Modelfile exists"):
        exported(tuned, output="x.gguf")
    assert (listing(tmp_path), listing(tmp_path / "a")) == (["a", "x.Modelfile"], ["b", "other"])


def test_ctrl_c_between_the_two_renames_loses_nothing(exported, tuned, tmp_path, monkeypatch):
    before = listing(output := Path(exported(tuned, "adapter").output))
    rename = staging.rename

    def interrupted(source, target):
        if source.name == "export":
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(staging, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        exported(tuned, "merged", output=str(output), overwrite=True)
    assert (listing(tmp_path), listing(output)) == ([output.name], before)


def test_a_step_that_stays_silent_is_reported(home, tuned, monkeypatch):
    monkeypatch.setattr(silence, "SECONDS", 0.05)
    monkeypatch.setattr(watching, "POLL_SECONDS", 0.01)
    warnings, reporter = queue.SimpleQueue(), Reporter()
    reporter.warn = warnings.put

    def hung(*_, **__):
        assert "the export has made no progress" in warnings.get(timeout=10)
        raise KeyboardInterrupt

    monkeypatch.setattr(Exporter, "open", hung)
    with pytest.raises(KeyboardInterrupt):
        export(make_request(find_source(str(tuned))), home, reporter)


def test_two_exports_to_one_place(exported, tuned, tmp_path):
    with (
        staging.staging_folder(tmp_path / "x.gguf"),
        pytest.raises(BadInput, match="another export is writing"),
    ):
        exported(tuned, output="x.gguf")


def test_disk_space_is_checked_first(exported, tuned, tmp_path, monkeypatch):
    size = exported(tuned, output="x.gguf").bytes
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size - 1))
    for kind in "gguf", "merged":
        with pytest.raises(TrainreadyError, match="not enough disk space"):
            exported(tuned, kind)
    assert listing(tmp_path) == ["x.Modelfile", "x.gguf"]


def test_the_command_leaves_one_record_of_a_runs_export_for_studio(place, home, monkeypatch):
    run = trained(place)
    home.root.mkdir(exist_ok=True)
    monkeypatch.setattr(export_command, "ready_home", lambda: home)
    words = [str(run), "--format", "adapter", "--output"]
    export_command.command([*words, str(place.folder / "typed")], standalone_mode=False)
    monkeypatch.setenv(IMAGE_FOLDERS, "[]")  # as in studio, which has its own record of the job
    export_command.command([*words, str(place.folder / "clicked")], standalone_mode=False)
    jobs = Jobs(AllowedFolders(home, ()))
    (job,) = jobs.all("export", str(run))
    assert (job.stamp, jobs.state(job)["result"]["output"]) == ("x", str(place.folder / "typed"))


def test_the_hint_for_a_missing_base_names_the_adapter_to_export(tuned, tmp_path):
    moved = shutil.copytree(tuned, tmp_path / "moved")
    edit_json(moved / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(BadInput) as caught:
        find_source(str(moved))
    assert f"trainready export {moved} --base NAME" in caught.value.hint


def test_bad_input(tuned, tmp_path):
    moved = shutil.copytree(tuned, tmp_path / "moved")
    edit_json(moved / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    source, whole = find_source(str(tuned)), find_source(str(tuned.parent / "base"))
    for attempt, words in (
        (lambda: find_source(str(tmp_path / "none")), "does not exist"),
        (lambda: find_source(str(tmp_path)), "holds no model and no adapter"),
        (lambda: find_source(str(tuned / "adapter_config.json")), "is a file"),
        (lambda: find_source(str(moved)), "gone, is not there"),
        (lambda: find_source(str(whole.folder), "a/b"), "is for an adapter"),
        (whole.untrained, "has no base model"),
        (lambda: make_request(whole, "gguf-adapter"), "has no adapter"),
        (lambda: make_request(source, "merged", "q4_k_m"), "has no type 'q4_k_m'"),
        (lambda: make_request(source, "gguf", "IQ2_XS"), "only with an importance matrix"),
        (lambda: make_request(source, "gguf", "4bit"), "has no type '4bit'"),
        (lambda: make_request(source, output='a"\nSYSTEM x.gguf'), "a quote or a line break"),
        (lambda: make_request(source, repository="a/b/c"), "is not a Hub name"),
    ):
        with pytest.raises(BadInput, match=words):
            attempt()


@given(st.text(max_size=30) | st.from_regex(r"(?i)[it]?q\d_[a-z0-9_]{1,3}", fullmatch=True))
def test_a_type_is_refused_or_is_a_plain_word(tuned, text):
    try:
        kind = make_request(find_source(str(tuned)), "gguf", text).type
    except BadInput:
        return
    assert kind.isascii() and kind.islower() and kind.replace("_", "").isalnum()


@pytest.mark.slow
def test_the_command_can_be_interrupted_and_run_again(installed, tuned):
    words = ["export", tuned, "--format", "MERGED", "--output", "models/new", "--json"]
    child = installed.start(*words)
    assert child.stderr.readline().startswith("Reading")
    child.send_signal(signal.SIGINT)
    assert "error: interrupted" in child.communicate(timeout=60)[1]
    assert (child.returncode, (installed.folder / "models").exists()) == (130, False)

    result = json.loads(installed.run(*words).stdout)
    assert result.keys() == {
        "format",
        "output",
        "kind",
        "type",
        "bytes",
        "modelfile",
        "check",
        "url",
        "warnings",
        "projector",
        "image_check",
    }
    assert (result["kind"], result["check"]["loaded_by"]) == ("merged", "transformers")
    assert "`--overwrite` replaces it" in installed.run(*words, status=2).stderr
