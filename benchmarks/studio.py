"""Measures studio in real Chromium: how soon it is usable, a run of 100,000 steps, and its cost to training.

    python -m benchmarks.studio [--model NAME] [--rounds N] [--seconds N]

It trains in the active environment, into a temporary folder. Linux and macOS only, with `chromium` on PATH.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean, median, quantiles, stdev
from urllib.parse import quote

import psutil
from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.chromium import FLAGS

LONG_STEPS = 100_000
# For each view, an element that appears only once the server has answered.
USABLE = {
    "machine": ".detail-list",
    "train": "[name=method]",
    "runs": ".history",
    "run?path=long": ".curve",
    "chat": ".composer, .empty",
}
PAINTED = """window.usable = new Promise((done, fail) => {
  setTimeout(() => fail(new Error("the view's element never appeared")), 30000);
  const look = () => document.querySelector(%s)
    ? requestAnimationFrame(() => done(performance.now())) : requestAnimationFrame(look);
  look();
});"""
SWEEP = """async (frames) => {
  const plot = document.querySelector(".plot > svg"), box = plot.getBoundingClientRect(), gaps = [];
  for (let before = await new Promise(requestAnimationFrame); gaps.length < frames; ) {
    const clientX = box.left + box.width * gaps.length / frames;
    plot.dispatchEvent(new PointerEvent("pointermove", { clientX }));
    const now = await new Promise(requestAnimationFrame);
    gaps.push(now - before);
    before = now;
  }
  return gaps;
}"""


@contextmanager
def studio(folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "trainready", "studio", str(folder), "--no-browser", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout
            yield child.stdout.readline().split()[1], psutil.Process(child.pid)
        finally:
            child.terminate()


@contextmanager
def tab(browser: Browser) -> Iterator[Page]:
    """Opens a tab with nothing cached."""
    with browser.new_context(viewport={"width": 1280, "height": 860}) as context:
        context.set_default_timeout(600_000)
        yield context.new_page()


def browser_processes() -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "chrom" in process.name().lower():
                found.append(process)
    return found


def cpu_seconds(*processes: psutil.Process) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def metrics_of(run: Path) -> list[dict[str, float]]:
    return list(map(json.loads, (run / "metrics.jsonl").read_text().split("\n")[:-1]))


def begin_run(page: Page, address: str, folder: Path, model: str) -> None:
    rows = (
        {"prompt": f"{a} + {b} =", "completion": f" {a + b}"} for a in range(10, 50) for b in range(10, 50)
    )
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    page.goto(f"{address}#/train")
    page.get_by_text("More settings").click()
    page.locator("[name=precision]").select_option("fp32")
    for name, value in {"output": "real", "max_steps": "2000", "batch_size": "2"}.items():
        page.locator(f"[name={name}]").fill(value)
    page.get_by_label("Model name").fill(model)
    page.get_by_label("Data path").fill("sums.jsonl")
    page.get_by_role("button", name="Start training").click()
    page.locator(".curve, [role=alert]").first.wait_for(state="attached")
    if failures := page.get_by_role("alert").all_inner_texts():
        sys.exit(failures[0])


def cost_to_training(browser: Browser, folder: Path, model: str, rounds: int, seconds: float) -> None:
    """Times the steps of one run, by turns while studio shows it and while studio is suspended."""
    with studio(folder) as (address, server), tab(browser) as page:
        begin_run(page, address, folder, model)
        browsers = browser_processes()
        watchers = [server, *browsers]

        def step_seconds() -> float:
            done = len(metrics_of(folder / "real"))
            time.sleep(seconds)
            return median(line["seconds"] for line in metrics_of(folder / "real")[done + 1 :])

        try:
            time.sleep(seconds)  # the browser is still settling
            slower, server_cpu, browser_cpu = [], 0.0, 0.0
            for _ in range(rounds):
                before = cpu_seconds(server), cpu_seconds(*browsers)
                watched = step_seconds()
                server_cpu += cpu_seconds(server) - before[0]
                browser_cpu += cpu_seconds(*browsers) - before[1]
                for process in watchers:
                    process.suspend()
                slower.append(watched / step_seconds() - 1)
                for process in watchers:
                    process.resume()
        finally:
            for process in watchers:
                process.resume()
            page.get_by_role("button", name="Stop", exact=True).click()
            page.get_by_role("button", name="Resume").wait_for()
    shares = f"server {server_cpu / rounds / seconds:.2%}, Chromium {browser_cpu / rounds / seconds:.2%}"
    print(f"watching a run, CPU time as a share of one core: {shares}")
    print(f"a step takes longer by {fmean(slower):+.1%} (standard error {stdev(slower) / rounds**0.5:.1%})")


def make_long_run(folder: Path) -> None:
    """Writes a copy of the real run that has `LONG_STEPS` lines of random metrics."""
    long = folder / "long"
    long.mkdir()
    record, line = json.loads((folder / "real/run.json").read_text()), metrics_of(folder / "real")[-1]
    record["plan"]["steps"] = record["step"] = LONG_STEPS
    (long / "run.json").write_text(json.dumps(record))
    generator = random.Random(0)
    with (long / "metrics.jsonl").open("w") as file:
        for step in range(1, LONG_STEPS + 1):
            noisy = {
                name: line[name] * generator.uniform(0.7, 1.3) for name in ("grad_norm", "tokens_per_second")
            }
            loss = (1 + 2 * math.exp(-step / 9000)) * generator.uniform(0.8, 1.2)
            print(json.dumps(line | noisy | {"step": step, "loss": loss}), file=file)


def time_to_use(browser: Browser, folder: Path, rounds: int) -> None:
    """Times each view from navigation until its content is painted."""
    for view, selector in USABLE.items():
        times, work = [], []
        for _ in range(rounds):
            with studio(folder) as (address, server), tab(browser) as page:  # a new server has read no run
                page.request.get(address)
                page.add_init_script(PAINTED % json.dumps(selector))
                time.sleep(1)  # until the new tab is at rest
                before = {each.pid: cpu_seconds(each) for each in (server, *browser_processes())}
                page.goto(f"{address}#/{quote(view, '?=')}")
                times.append(page.evaluate("usable"))
                now = (server, *browser_processes())
                work.append(sum(cpu_seconds(each) - before.get(each.pid, 0) for each in now) * 1000)
        cpu = f"{median(work):.0f} ms of CPU time in the server and Chromium"
        print(f"{view:14} usable after {median(times):4.0f} ms (slowest {max(times):.0f}); {cpu}")


def smoothness(browser: Browser, folder: Path, frames: int = 600) -> None:
    """Times the frames while the pointer sweeps over the long run's plot."""
    with studio(folder) as (address, _), tab(browser) as page:
        page.goto(f"{address}#/run?path=long")
        page.locator(".curve").first.wait_for()
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def busy() -> float:
            metrics = session.send("Performance.getMetrics")["metrics"]
            return float(next(each["value"] for each in metrics if each["name"] == "TaskDuration"))

        before = busy()
        gaps = page.evaluate(SWEEP, frames)
        work = (busy() - before) / frames * 1000
    slow = quantiles(gaps, n=20)[-1]
    print(f"the pointer over {LONG_STEPS:,} steps: {work:.1f} ms of the page's CPU time a frame")
    print(f"frames come every {median(gaps):.1f} ms, and 95% within {slow:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5, help="at least 2")
    parser.add_argument("--seconds", type=float, default=20, help="of each turn beside the training")
    arguments = parser.parse_args()
    program = shutil.which("chromium") or sys.exit("this needs `chromium` on PATH")
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder, browser = Path(scratch), playwright.chromium.launch(executable_path=program, args=FLAGS)
        cost_to_training(browser, folder, arguments.model, arguments.rounds, arguments.seconds)
        make_long_run(folder)
        time_to_use(browser, folder, arguments.rounds)
        smoothness(browser, folder)
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[1]:.1f}")


if __name__ == "__main__":
    main()
