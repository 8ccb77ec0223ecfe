import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.chromium import FLAGS
from tests.serve.conftest import serving_user
from tests.studio.running import TIMEOUT_SECONDS, started


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    """Given the folder `work`, in a home that has the real llama.cpp and no environment to train in."""
    user = serving_user(tmp_path_factory.mktemp("studio"))
    (user.folder / "work").mkdir()
    with started(user, "work") as running:
        yield running


@pytest.fixture(scope="module")
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs `chromium` on PATH")
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def browse(chromium):
    """Opens a tab, which must throw nothing, break no policy and ask nothing of another server."""
    faults = []
    with ExitStack() as stack:

        def open_tab(studio, view="", *, token=True, **options):
            # Without a GPU, drawing a spinner takes much CPU time.
            page = stack.enter_context(chromium.new_context(reduced_motion="reduce", **options)).new_page()
            page.set_default_timeout(TIMEOUT_SECONDS * 1000)
            page.on("pageerror", faults.append)
            page.on("request", lambda asked: asked.url.startswith(studio.url) or faults.append(asked.url))
            page.on(
                "console", lambda said: "Failed to load resource" in said.text or faults.append(said.text)
            )
            page.goto(f"{studio.address if token else studio.url}#/{view}")
            return page

        yield open_tab
    assert faults == []
