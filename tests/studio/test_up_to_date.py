"""In real Chromium: the page shows the server's present state, and loses no work. One server serves most."""

import json
import os
import shutil

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from tests.studio.running import second_click, started, until
from tests.support.cli import User
from tests.train.conftest import install_stand_in
from trainready.core import documents
from trainready.core.home import Home
from trainready.env.store.state import active_generation

pytestmark = [pytest.mark.slow, pytest.mark.linux]

OPTIONS = {"model": "owner/model", "data": "data.jsonl"}


@pytest.fixture(scope="module")
def shared_studio(tmp_path_factory):
    user = install_stand_in(User.new(tmp_path_factory.mktemp("up-to-date")))
    python = active_generation(Home(user.home)).python
    read_fault = f"#!/bin/sh\nexport FAULT=\"$(cat '{user.folder}/fault')\"\n"
    python.write_text(python.read_text().replace("#!/bin/sh\n", read_fault))
    with started(user, HF_HOME=str(user.folder / "hf")) as running:
        yield running


@pytest.fixture
def studio(shared_studio):
    """A server whose runtime is the stand-in, with no fault until `set_fault`."""
    set_fault(shared_studio, "")
    return shared_studio


def set_fault(studio, fault):
    (studio.user.folder / "fault").write_text(fault)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def go_to(page, view):
    page.get_by_role("link", name=view, exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(view)


def filled_form(studio, browse, model="owner/model"):
    page = browse(studio, "train")
    page.get_by_label("Model name").fill(model)
    page.get_by_label("Data path").fill("data.jsonl")
    return page


def wait_for_run(studio, path, status, step):
    return until(
        lambda: studio.get("run", path=path), lambda run: (run["status"], run["step"]) == (status, step)
    )


def test_the_form_survives_a_reload_and_a_run_that_does_not_fit_cannot_start(studio, browse):
    page = filled_form(studio, browse)
    page.locator("[name=method]").select_option("orpo")
    page.get_by_text("More settings").click()
    page.locator("[name=max_memory]").fill("100MiB")
    page.reload()
    expect(page.locator(".gauge")).to_have_text("It does not fit on CPUneeds 1.5 GiB, may use 100 MiB")
    expect(button(page, "Start training")).to_be_disabled()
    expect(page.get_by_role("region", name="Examples")).to_contain_text("also trains the chosen")
    button(page, "Set “Max memory”").click()
    expect(page.locator("[name=max_memory]")).to_be_focused()
    page.keyboard.press("Control+A")
    page.keyboard.press("Delete")
    expect(page.locator(".gauge")).to_contain_text("It fits on CPU")
    expect(button(page, "Start training")).to_be_enabled()

    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Reset").click()
    expect(page.get_by_label("Model name")).to_have_value("")


def test_the_preview_follows_the_data_the_environment_and_the_network(studio, browse):
    page = filled_form(studio, browse)
    expect(page.locator(".sample")).to_be_visible()
    set_fault(studio, "bad row")
    (studio.user.folder / "data.jsonl").write_text("{}\n{}\n{\n")
    expect(page.get_by_role("alert")).to_contain_text("line 3 is not JSON")
    expect(page.locator(".sample")).to_have_count(0)
    expect(button(page, "Start training")).to_be_disabled()

    go_to(page, "Runs")
    set_fault(studio, "")  # a repair that changes no file that the server watches
    go_to(page, "Train")
    expect(page.locator(".gauge")).to_contain_text("It fits")

    page.route("**/api/train", lambda route: route.abort())
    button(page, "Start training").click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.route("**/api/command", lambda route: route.abort())
    expect(button(page, "Start training")).to_be_disabled()
    page.unroute_all()
    expect(page.locator(".gauge")).to_contain_text("It fits")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.get_by_role("status")).to_have_count(0)


def test_a_second_tab_with_an_outdated_address_leaves_the_first_alone(studio, browse):
    set_fault(studio, "loading")
    first = browse(studio, "train")
    second = first.context.new_page()
    expect(first.get_by_label("Model name")).to_be_visible()
    second.goto(f"{studio.url}/?token=outdated#/train")
    jobs = []
    for page in (first, second):
        with page.expect_response("**/api/preview") as response:
            page.get_by_label("Model name").fill("owner/model")
            page.get_by_label("Data path").fill("data.jsonl")
        jobs.append(response.value.json()["id"])
    states = [studio.get("job", id=job) for job in jobs]
    for job in jobs:
        studio.post("job/stop", id=job)
    assert [(state["running"], state["stopping"]) for state in states] == [(True, False)] * 2
    for job in jobs:
        until(lambda job=job: not studio.get("job", id=job)["running"])


def test_only_a_confirmed_stop_at_once_loses_steps_and_a_failed_resume_says_why(studio, browse):
    set_fault(studio, "stuck")  # it never writes the checkpoint
    path = studio.post("train", options=OPTIONS | {"output": "stuck"})["path"]
    page = browse(studio, f"run?path={path}")
    questions = []
    expect(page.get_by_label("Progress")).to_contain_text("1 of 3")
    button(page, "Stop").click()
    page.on("dialog", lambda dialog: (questions.append(dialog.message), dialog.accept()))
    second_click(button(page, "Stop at once"))
    until(lambda: list(studio.user.home.glob("environments/*/scratch/run-*/stop")))
    studio.post("run/stop", path=path)  # as from a tab that still shows Stop
    run = studio.get("run", path=path)
    assert not (studio.user.home / "studio/jobs" / run["job"]["id"] / "stop").exists()
    assert (questions, run["status"]) == ([], "stopping")

    button(page, "Stop at once").click()
    expect(page.get_by_text("It has no checkpoint")).to_be_visible()
    assert questions == ["Stop without waiting for the checkpoint? All of its steps will be lost."]

    set_fault(studio, "bad row")
    button(page, "Resume").click()
    expect(page.get_by_role("alert")).to_contain_text("line 3 is not JSON")


def test_an_export_is_shown_only_while_its_file_and_its_run_are_unchanged(studio, browse):
    path = studio.post("train", options=OPTIONS | {"output": "exported"})["path"]
    wait_for_run(studio, path, "finished", 3)
    page = browse(studio, f"run?path={path}")

    def keep_running(route):
        run = route.fetch().json()
        route.fulfill(json=run | {"exports": [job | {"running": True} for job in run["exports"]]})

    page.route("**/api/run?*", keep_running)
    button(page, "Export").click()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    second_click(button(page, "Stop the export"))
    page.unroute_all(behavior="wait")
    expect(button(page, "Export")).to_be_visible()
    assert not [url for url in requests if "job/stop" in url]

    # The stand-in's weights cannot be converted, so the job is given the result of a real export.
    (job,) = studio.get("run", path=path)["exports"]
    (file := studio.user.folder / "exports/exported-q8_0.gguf").touch()
    check = {"loaded_by": "llama.cpp", "same_tokens": 8, "positions": 8}
    result = {"output": str(file), "kind": "gguf", "bytes": 1, "check": check, "warnings": []}
    (studio.user.home / "studio/jobs" / job["id"] / "result").write_text(json.dumps(result))

    def expect_exports(count):
        page.reload()
        expect(button(page, "Export")).to_be_visible()
        assert page.get_by_role("link", name="Chat with this file").count() == count

    expect_exports(1)
    moved = file.rename(file.with_name("moved.gguf"))
    expect_exports(0)
    file.touch()
    os.utime(file, (0, moved.stat().st_mtime + 3600))  # another file of that name, written later
    expect_exports(0)
    moved.replace(file)
    expect_exports(1)
    studio.user.run(
        "train", "--model", "owner/model", "--data", "data.jsonl", "--output", path, "--overwrite"
    )
    expect_exports(0)


def test_a_later_stage_shows_the_rank_that_it_inherits(studio, browse):
    (adapter := studio.user.folder / "first-stage").mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": "owner/model", "r": 4, "lora_alpha": 8}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    page = filled_form(studio, browse, model="first-stage")
    page.locator("[name=method]").select_option("kto")
    expect(page.locator("[name=rank]")).to_have_attribute("placeholder", "4")
    expect(page.locator("[name=undesirable_weight]")).to_be_attached()
    expect(page.locator(".gauge")).to_be_visible()


def test_a_kto_run_charts_its_own_metrics_and_its_loss_is_not_compared_with_sft(studio, browse):
    for method in ("lora", "kto"):
        path = studio.post("train", options=OPTIONS | {"output": method, "method": method})["path"]
        wait_for_run(studio, path, "finished", 3)
    with (studio.user.folder / "kto/metrics.jsonl").open("a") as metrics:
        print(json.dumps({"step": 4, "loss": 0.4, "margin": 0.2, "kl": 0.1}), file=metrics)
    page = browse(studio, f"run?path={path}")
    for title in ("Margin", "KL divergence"):
        expect(page.get_by_role("figure", name=title)).to_be_visible()
    go_to(page, "Runs")
    expect(page.get_by_text("These losses cannot be compared")).to_contain_text("KTO")


def test_machine_follows_the_environment(tiny_env, browse):
    generation = active_generation(Home(tiny_env.home))
    with started(tiny_env) as studio:
        page = browse(studio, "machine")
        doctor, evidence, plan = (page.get_by_role("region", name=n) for n in ("Doctor", "Evidence", "Plan"))
        expect(doctor).to_contain_text("Nothing needs repair")
        go_to(page, "Runs")
        shutil.rmtree(next(generation.venv.glob("lib/*/site-packages/peft-*.dist-info")))
        go_to(page, "Machine")
        expect(doctor).to_contain_text("peft")
        expect(page.get_by_role("link", name="Train a model")).to_have_count(0)

        # These change while the view stays open.
        record, first_choice = generation.record(), studio.get("plan")["torch_version"]
        fallback = replace(record.candidate, torch="2.0.0", label="")
        documents.write(
            generation.record_file, replace(record, candidate=fallback, failed_builds=(first_choice,))
        )
        failure = replace(generation.evidence(), passed=False, cause="it crashed", dtype=None, attention=None)
        documents.write(generation.evidence_file, failure)
        expect(plan).to_contain_text(f"fell back to torch 2.0.0, because torch {first_choice} failed")
        expect(evidence.get_by_role("alert")).to_contain_text("It crashed")
        expect(evidence).not_to_contain_text("null")
