"""In real Chromium: renaming, deleting, downloading, comparing, resuming and evaluating runs."""

import json
import shlex
import shutil
import sys
import zipfile
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.stored.test_format_1 import copy_into
from tests.studio.made_runs import write_chat, write_folder_export, write_gguf_export, write_logs, write_run
from tests.studio.running import started, until
from tests.support.cli import User
from tests.train.conftest import install_stand_in
from trainready.core import receipts
from trainready.core.home import Home
from trainready.env.store.state import active_generation
from trainready.export import cache
from trainready.studio.allowed_folders import AllowedFolders
from trainready.studio.jobs import MAX_KEPT_JOBS, Jobs
from trainready.train import index
from trainready_runtime.core import ownership
from trainready_runtime.core.protocol import IMAGE_FOLDERS
from trainready_runtime.core.settings import Settings

pytestmark = [pytest.mark.slow, pytest.mark.linux]

PHONE = {"viewport": {"width": 390, "height": 800}}
DESKTOP = {"viewport": {"width": 1280, "height": 800}}


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    """A server that trains with the stand-in, and evaluates with the real runtime."""
    user = install_stand_in(User.new(tmp_path_factory.mktemp("managing")))
    python = active_generation(Home(user.home)).python
    real_eval = f'#!/bin/sh\ncase "$*" in *" eval") exec {shlex.quote(sys.executable)} "$@";; esac\n'
    python.write_text(python.read_text().replace("#!/bin/sh\n", real_eval))
    with started(user, ".", HF_HOME=str(user.folder / "hf")) as running:
        yield running


def open_run(browse, studio, path):
    return browse(studio, f"run?{urlencode({'path': path})}", **DESKTOP)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def assert_fits_both_widths(page):
    for size in (PHONE, DESKTOP):
        page.set_viewport_size(size["viewport"])
        assert page.evaluate("document.documentElement.scrollWidth") == size["viewport"]["width"]


def chat_model(studio, file):
    return studio.get("chat", id=file.stem)["setup"]["model"]


def delete(studio, path, status=200):
    stamp = studio.get("run/deletion", path=str(path))["stamp"] if status == 200 else ""
    return studio.post("run/delete", status, path=str(path), stamp=stamp, exports=True, chats=True)


def test_exports_chats_and_later_stages_follow_a_renamed_run(studio, browse):
    old, taken = write_run(studio, "renaming/first"), write_run(studio, "renaming/taken")
    later = write_run(studio, "renaming/later", method="dpo", from_adapter=str(old), after=old)
    gguf, merged = write_gguf_export(studio, old), write_folder_export(studio, old)
    chats = [write_chat(studio, model) for model in (old, gguf, taken)]
    page = open_run(browse, studio, old)
    button(page, "Rename").click()
    for name, fault in {"taken": "already has a taken", "../up": "cannot contain /", " ": "empty"}.items():
        page.get_by_label("New name").fill(name)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(fault)
    assert_fits_both_widths(page)
    page.get_by_label("New name").fill("bé #1")
    button(page, "Rename the run").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("bé #1")
    expect(page.get_by_role("region", name="Settings")).to_contain_text("--output 'renaming/bé #1'")
    expect(page.get_by_role("region", name="Export")).to_contain_text("bé #1-merged")

    new, new_gguf = old.with_name("bé #1"), gguf.with_name("bé #1-q8_0.gguf")
    assert not any(path.exists() for path in (old, gguf, merged, receipts.beside(gguf)))
    names = [new_gguf.name, f"mmproj-{new_gguf.name}", "bé #1-q8_0.Modelfile"]
    assert receipts.check(receipts.beside(new_gguf)) == dict.fromkeys(names, True)
    assert new_gguf.with_name(names[2]).read_text() == f'FROM "./{names[0]}"\nFROM "./{names[1]}"\n'
    assert [chat_model(studio, chat) for chat in chats] == [str(new), str(new_gguf), str(taken)]
    assert index.is_noted(Home(studio.user.home), new)
    stage = studio.get("run", path=str(later))
    assert (stage["after"], stage["settings"]["from_adapter"]) == (["bé #1 (lora)"], str(new))
    checkpoint = later / "checkpoints/step-000003"
    assert json.loads((checkpoint / "checkpoint.json").read_text())["stages"][0]["folder"] == str(new)
    assert ownership.is_ours(checkpoint, "checkpoint.json")

    page.goto(f"{studio.url}/#/run?{urlencode({'path': old})}")
    expect(page.get_by_role("alert")).to_contain_text("may have been renamed")


def test_an_export_follows_within_its_run_and_is_not_listed_outside_the_folders(studio, tmp_path):
    run = write_run(studio, "placing/old")
    write_gguf_export(studio, run, folder=run)
    outside = write_gguf_export(studio, run, folder=tmp_path)
    new = run.with_name("new")
    studio.post("run/rename", path=str(run), name="new")
    (export,) = studio.get("run", path=str(new))["exports"]
    assert export["result"]["output"] == str(new / "new-q8_0.gguf")
    assert studio.get("run/deletion", path=str(new))["kept"] == []
    delete(studio, new)
    assert (new.exists(), outside.exists()) == (False, True)


def test_delete_asks_first_and_keeps_the_users_files(studio, browse):
    run = write_run(studio, "deleting/noted")
    gguf, merged = write_gguf_export(studio, run), write_folder_export(studio, run)
    chats = [write_chat(studio, model) for model in (run, gguf)]
    conversion = cache._place(str(run), Home(studio.user.home), base=False) / "0123456789ab/noted-q8_0.gguf"
    conversion.parent.mkdir(parents=True)
    conversion.touch()
    receipts.write(receipts.beside(conversion), [conversion.name])
    (run / "notes.md").write_text("mine")
    (run / "adapter_config.json").write_text("{}")
    (run / "link").symlink_to(merged)
    gguf.with_suffix(".Modelfile").write_text("SYSTEM mine")
    page = open_run(browse, studio, run)
    button(page, "Delete").click()
    question = page.get_by_role("region", name="Delete")
    expect(question).to_contain_text("changed them:adapter_config.jsonlinknotes.md")
    expect(question).to_contain_text("trained on them:exports/noted-q8_0.Modelfile")
    assert_fits_both_widths(page)
    page.keyboard.press("Enter")  # the focus is on Cancel
    expect(question).to_have_count(0)
    assert (run / "run.json").exists()

    button(page, "Delete").click()
    expect(page.get_by_label("Also delete its 2 exports")).to_be_checked()
    expect(page.get_by_label("Also delete 2 chats")).to_be_checked()
    button(page, "Delete the run").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Runs")
    assert sorted(path.name for path in run.iterdir()) == ["adapter_config.json", "link", "notes.md"]
    assert [path.name for path in gguf.parent.glob("*noted*")] == ["noted-q8_0.Modelfile"]
    assert not any(file.exists() for file in (*chats, conversion))
    assert str(run) not in [each["path"] for each in studio.get("runs")["runs"]]


def test_delete_can_keep_the_exports_and_chats_and_asks_again_after_a_change(studio, browse):
    run = write_run(studio, "deleting/again")
    page = open_run(browse, studio, run)
    button(page, "Delete").click()
    expect(button(page, "Delete the run")).to_be_visible()
    shutil.rmtree(run)
    write_run(studio, "deleting/again")
    button(page, "Delete the run").click()
    expect(page.get_by_role("alert")).to_contain_text("nothing was deleted")
    gguf, chat = write_gguf_export(studio, run), write_chat(studio, run)
    button(page, "Delete the run").click()  # refused too, and the question now names them
    page.get_by_label("Also delete its 1 export").uncheck()
    page.get_by_label("Also delete 1 chat").uncheck()
    button(page, "Delete the run").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Runs")
    assert (run.exists(), gguf.exists(), chat.exists()) == (False, True, True)


def test_weights_that_a_later_stage_needs_stay_where_they_are(studio):
    base, first = write_run(studio, "needed/base", method="full"), write_run(studio, "needed/first")
    adapter = write_run(studio, "needed/adapter", model=str(base))
    assert "base model of adapter" in studio.post("run/rename", 400, path=str(base), name="other")["message"]
    assert "adapter cannot be loaded" in delete(studio, base, 400)["message"]
    unsaved = write_run(
        studio, "needed/unsaved", status="interrupted", has_checkpoint=False, from_adapter=str(first)
    )
    assert "unsaved cannot be loaded" in studio.get("run/deletion", 400, path=str(first))["message"]

    merged = write_folder_export(studio, first)
    on_merged = write_run(studio, "needed/on-merged", model=str(merged))
    renamed = studio.post("run/rename", path=str(first), name="second")["path"]
    for path in (unsaved, renamed, on_merged, adapter, base):
        delete(studio, path)
    assert list(base.parent.iterdir()) == []
    assert (merged / "model.safetensors").exists()


def test_a_run_of_the_first_release_is_renamed_and_deleted(studio):
    copy_into(folder := studio.user.folder / "stored")
    path = studio.post("run/rename", path=str(folder / "grpo-run"), name="old")["path"]
    (folder / "old/notes.md").write_text("mine")
    delete(studio, path)
    assert [each.name for each in (folder / "old").iterdir()] == ["notes.md"]


def test_an_export_is_downloaded_by_an_address_that_ends_with_the_download(studio, browse):
    run = write_run(studio, "dówn load")
    gguf, merged = write_gguf_export(studio, run), write_folder_export(studio, run)
    page = open_run(browse, studio, run)

    def download(title):
        with page.expect_download() as started_download:
            button(page, title).click()
        saved = started_download.value
        file = saved.path()
        assert studio.token not in saved.url
        assert studio.stranger.get(saved.url).status_code == 404
        return saved.suggested_filename, file

    for title, path in {"Download": gguf, "Download the projector": f"mmproj-{gguf.name}"}.items():
        name, file = download(title)
        assert (name, file.read_bytes()) == ((gguf.parent / path).name, (gguf.parent / path).read_bytes())
    name, file = download("Download as ZIP")
    with zipfile.ZipFile(file) as archive:
        unpacked = {each: archive.read(each) for each in archive.namelist()}
    files = {f"{merged.name}/{each}": (merged / each).read_bytes() for each in ownership.files_in(merged)}
    assert (name, unpacked) == ("dówn load-merged.zip", files)
    assert_fits_both_widths(page)

    studio.post("run/download", 404, path=str(run), file=str(run / "run.json"))
    gguf.unlink()
    button(page, "Download").click()
    expect(page.get_by_role("alert")).to_contain_text("moved, changed or deleted")
    expect(button(page, "Download")).to_have_count(0)


def test_an_export_stays_listed_however_many_jobs_follow(studio):
    kept, gone = write_run(studio, "jobs/kept"), write_run(studio, "jobs/gone")
    write_gguf_export(studio, kept)
    for _ in range(MAX_KEPT_JOBS + 1):
        write_gguf_export(studio, gone)
    shutil.rmtree(gone)
    jobs = Jobs(AllowedFolders(Home(studio.user.home), (studio.user.folder,)))
    job = jobs.start("preview", ["--version"])
    until(lambda: not jobs.is_running(job))
    assert (len(jobs.all("export", str(kept))), len(jobs.all("export", str(gone)))) == (1, MAX_KEPT_JOBS)
    for job in jobs.all("export", str(gone)):
        jobs.forget(job)


def test_a_download_that_broke_off_is_resumed(studio):
    run = write_run(studio, "large")
    content = bytes(range(256)) * 2**18  # more than the sockets' buffers hold
    gguf = write_gguf_export(studio, run, content)
    url = studio.post("run/download", path=str(run), file=str(gguf))["url"]
    with studio.stranger.stream("GET", url) as response:
        assert response.headers["Content-Length"] == str(len(content))
        first = next(response.iter_bytes())
    rest = studio.stranger.get(url, headers={"Range": f"bytes={len(first)}-"})
    assert (rest.status_code, first + rest.content == content) == (206, True)
    assert studio.stranger.get(url).status_code == 404


def test_two_runs_of_one_name_are_compared_across_a_reload_and_a_rename(studio, browse):
    short = write_run(studio, "monday/twin", losses=(9, 8), rank=8)
    write_run(studio, "tuesday/twin", losses=(6, 5, 4, 3), rank=32)
    for number in range(120):
        write_logs(path := studio.user.folder / f"sweep/{number}")
        index.write(Home(studio.user.home), index.Entry(str(path)))
    page = browse(studio, "runs", **DESKTOP)
    expect(page.get_by_role("checkbox", checked=True)).to_have_count(3)
    for _ in range(3):
        page.get_by_role("checkbox", checked=True).first.click()
    expect(page.get_by_role("checkbox")).to_have_count(50)
    button(page, "Show more").click()
    expect(page.get_by_role("checkbox")).to_have_count(100)
    page.get_by_label("Search the runs").fill("TWIN lora")
    expect(page.get_by_role("checkbox")).to_have_count(2)
    for label in ("monday/twin", "tuesday/twin"):
        page.get_by_label(f"Compare {label}").check()

    page.reload()
    legend = page.locator("figcaption .legend-item")
    expect(legend).to_have_text(["tuesday/twin3", "monday/twin8at step 2"])
    differences = page.get_by_role("table", name="Differences")
    expect(differences.get_by_role("row")).to_have_text(["Settingtuesday/twinmonday/twin", "Rank328"])
    chart = page.get_by_role("img", name="monday/twin from 9 to 8")
    chart.press("ArrowLeft")
    expect(legend).to_have_text(["tuesday/twin4", "monday/twin\N{EN DASH}"])
    expect(chart.locator("circle")).to_have_count(1)
    chart.press("ArrowLeft")
    expect(legend).to_have_text(["tuesday/twin5", "monday/twin8"])
    assert_fits_both_widths(page)

    page.get_by_role("link", name="monday/twin").click()
    expect(page.locator("header.heading")).to_contain_text("monday/twin")
    button(page, "Rename").click()
    page.keyboard.type("single\n")
    expect(page.get_by_role("heading", level=1)).to_have_text("single")
    shutil.rmtree(short.with_name("single"))
    write_run(studio, "monday/single", losses=(7, 1))
    page.get_by_role("link", name="All runs").click()
    expect(legend).to_have_text(["twin3", "single1at step 2"])
    shutil.rmtree(studio.user.folder / "sweep")


def test_a_runs_settings_are_shown_and_fill_the_form_for_another_run_or_the_next_stage(studio, browse):
    data = str(studio.user.folder / "data.jsonl")
    run = write_run(
        studio, "tuned", data=data, rank=2, targets=["q_proj", "v_proj"], learning_rate=None, epochs=9
    )
    page = open_run(browse, studio, run)
    settings = page.get_by_role("region", name="Settings")
    for text in ("Rank2", "Targetsq_proj v_proj", "Learning rate0.003 (automatic)", "Datadata.jsonl"):
        expect(settings.locator("dl").first).to_contain_text(text)
    expect(settings).not_to_contain_text("Beta")
    expect(settings).not_to_contain_text("Epochs9")  # its `max_steps` won
    assert_fits_both_widths(page)
    page.get_by_role("link", name="Use for a new run").click()
    expect(page.get_by_role("region", name="Before you start")).to_contain_text(
        "--rank 2 --targets q_proj --targets v_proj --max-steps 3"
    )

    page.go_back()
    page.get_by_label("Next method").select_option("kto")
    page.get_by_role("link", name="Go on from this run").click()
    expect(page.get_by_label("Model name")).to_have_value("tuned")
    expect(page.locator("[name=method]")).to_have_value("kto")
    expect(page.locator("[name=max_steps]")).to_have_value("")


def test_a_terminals_run_is_stopped_and_resumed_and_cannot_be_renamed_or_deleted_meanwhile(
    studio, browse, tmp_path
):
    (data := tmp_path / "outside.jsonl").write_text("{}\n")
    path = str(studio.user.folder / "typed")
    words = ["train", "--model", "owner/model", "--data", data, "--output", path]
    with studio.user.start(*words, FAULT="slow") as command:
        try:
            until(lambda: [run for run in studio.get("runs")["runs"] if run["path"] == path and run["step"]])
            page = open_run(browse, studio, path)
            assert studio.post("run/rename", 400, path=path, name="other")["message"] == "typed is training"
            assert delete(studio, path, 400)["message"] == "typed is training"
            button(page, "Stop").click()
            command.wait()
        finally:
            command.terminate()
    button(page, "Rename").click()
    page.keyboard.type("resumed\n")
    expect(page.get_by_role("heading", level=1)).to_have_text("resumed")
    button(page, "Resume").click()
    expect(page.get_by_role("img", name="Loss from 6 to 2")).to_be_visible()
    expect(page.get_by_role("link", name="Chat with it")).to_be_visible()
    assert IMAGE_FOLDERS not in json.loads((studio.user.folder / "worker-0.json").read_text())["env"]

    # Nothing says that the user trained a copy, so its inputs must be in studio's folders.
    copy = shutil.copytree(studio.user.folder / "resumed", studio.user.folder / "copy")
    assert "in a terminal" in studio.post("run/resume", 403, path=str(copy))["hint"]
    delete(studio, copy)
    assert not copy.exists()

    # Nor may an edited record, or another run's in the same place, name other files or code.
    (reward := tmp_path / "reward.py").write_text("def score(completions): ...")
    record = json.loads((file := copy.with_name("resumed") / "run.json").read_text())
    edits = [
        ({"method": "grpo", "reward": [str(reward)]}, "leads outside"),
        ({"validation_data": str(shutil.copy(data, tmp_path / "other.jsonl"))}, "leads outside"),
        ({"trust_remote_code": True}, "would run the code of owner/model"),
    ]
    for edit, refusal in edits:
        file.write_text(json.dumps(record | {"settings": record["settings"] | edit}))
        assert refusal in studio.post("run/resume", 403, path=str(file.parent))["message"]
    file.write_text(json.dumps(record))


def test_only_a_terminals_command_lets_a_run_read_outside(tmp_path, monkeypatch):
    home = Home(tmp_path)
    settings = Settings("owner/model", str(tmp_path / "data.jsonl"), trust_remote_code=True)
    index.note(home, tmp_path / "typed", settings)
    monkeypatch.setenv(IMAGE_FOLDERS, "[]")  # as in a job of studio's
    index.note(home, tmp_path / "clicked", settings)
    typed, clicked = (index.read(home, tmp_path / name) for name in ("typed", "clicked"))
    assert (typed.allows_inputs(settings), clicked.allows_inputs(settings)) == (True, False)
    assert clicked.allows_code(settings)
    assert not clicked.allows_code(Settings("another/model", trust_remote_code=True))


def test_eval_compares_a_run_with_its_base_until_the_data_changes(studio, browse, tmp_path):
    copy_into(folder := studio.user.folder / "evaluating")
    page = open_run(browse, studio, folder / "lora-run")
    card = page.get_by_role("region", name="Evaluate")
    faults = {"": "no held-out data", "none.jsonl": "does not exist", f"{tmp_path}/a.csv": "leads outside"}
    for text, fault in faults.items():
        card.get_by_label("Held-out data").fill(text)
        button(page, "Evaluate").click()
        expect(card.get_by_role("alert")).to_contain_text(fault)
    card.get_by_label("Upload a file").set_input_files(folder / "data.jsonl")
    card.get_by_text("More options").click()
    card.get_by_label("Max new tokens").fill("2")
    card.get_by_label("Samples").select_option("10")
    button(page, "Evaluate").click()
    expect(button(page, "Stop the evaluation")).to_be_visible()
    assert "an evaluation is using" in delete(studio, folder / "lora-run", 400)["message"]
    until(lambda: not studio.get("run", path=str(folder / "lora-run"))["evaluations"][0]["running"])

    page.reload()
    (job,) = studio.get("run", path=str(folder / "lora-run"))["evaluations"]
    assert job["error"] is None
    base, tuned = (job["result"][side]["loss"] for side in ("base", "tuned"))
    cells = card.get_by_role("row", name="Loss").get_by_role("cell")
    expect(cells).to_contain_text(["Lossbetter", f"{base:.4g}", f"{tuned:.4g}", f"{tuned - base:.4g}"])
    expect(card).to_contain_text("The training data also had 16 of these rows")
    card.get_by_text("Answers side by side").click()
    expect(card.locator(".answer-pair")).to_have_count(10)
    assert_fits_both_widths(page)

    renamed = studio.post("run/rename", path=str(folder / "lora-run"), name="evaluated")["path"]
    assert studio.get("run", path=renamed)["evaluations"][0]["result"]["tuned"]["loss"] == tuned
    (studio.user.home / "studio/uploads/data.jsonl").write_text("{}\n")
    page.goto(f"{studio.url}/#/run?{urlencode({'path': renamed})}")
    expect(card).to_contain_text("is out of date")
    expect(card.get_by_role("table")).to_have_count(0)
