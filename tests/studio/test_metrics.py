"""Curves that are read as they grow, and the GPUs' load. The GPUs are simulated."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pynvml
from hypothesis import given
from hypothesis import strategies as st

from trainready.hardware.manifests import load_manifests
from trainready.studio.load import Reading, amd_readings, nvidia_readings
from trainready.studio.runs.metrics import MAX_POINTS, Metrics


def lines(losses):
    return "".join(json.dumps({"step": step, "loss": loss}) + "\n" for step, loss in enumerate(losses, 1))


@given(st.lists(st.integers(0, 99) | st.none()), st.lists(st.integers(0, 2000)))
def test_however_the_file_grows_the_curve_is_the_same(losses, cuts):
    text = lines(losses)
    with tempfile.TemporaryDirectory() as folder:
        metrics = Metrics(file := Path(folder, "metrics.jsonl"))
        for cut in [*sorted(cuts), None]:
            file.write_text(text[:cut])
            curve = metrics.read()["curves"].get("loss", [])
    assert curve == [(step, loss, loss, loss) for step, loss in enumerate(losses, 1) if loss is not None]


def test_a_long_run_is_thinned_and_keeps_its_spike(tmp_path):
    losses = [90 if step == 54_321 else 2 for step in range(1, 100_001)]
    metrics = Metrics(file := tmp_path / "metrics.jsonl")
    for count in (700, 60_000, 100_000):
        file.write_text(lines(losses[:count]))
        curve = metrics.read()["curves"]["loss"]
    assert MAX_POINTS / 2 <= len(curve) <= MAX_POINTS
    (spike,) = (point for point in curve if point[1:] != (2, 2, 2))
    assert (abs(spike[0] - 54_321) <= 128, *spike[2:]) == (True, 2, 90)


def test_steps_that_a_resumed_run_does_again_are_replaced(tmp_path):
    metrics = Metrics(file := tmp_path / "metrics.jsonl")
    for losses in ([5, 4, 9], [5, 4, 3, 2], [5]):
        file.write_text(lines(losses))
        assert [point[1] for point in metrics.read()["curves"]["loss"]] == losses


def test_a_gpu_that_reports_only_its_memory_is_still_listed(tmp_path):
    memory = {"vram_total": 800, "vram_used": 300, "gtt_total": 9000, "gtt_used": 5000}
    for address, device in (("0000:03:00.0", "0x744c"), ("0000:c5:00.0", "0x1586")):
        (card := tmp_path / address).mkdir()
        (card / "device").write_text(f"{device}\n")
        for name, count in memory.items():
            (card / f"mem_info_{name}").write_text(f"{count}\n")
    card, integrated = amd_readings(load_manifests(), tmp_path)
    assert ("7900" in card.name, card.busy_percent, card.used_bytes, card.total_bytes) == (
        True,
        None,
        300,
        800,
    )
    assert (integrated.used_bytes, integrated.total_bytes) == (5000, 9000)

    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    nvml = SimpleNamespace(
        NVMLError=pynvml.NVMLError,
        nvmlDeviceGetCount=lambda: 1,
        nvmlDeviceGetHandleByIndex=lambda number: number,
        nvmlDeviceGetName=lambda _: "H100",
        nvmlDeviceGetUtilizationRates=unsupported,
        nvmlDeviceGetMemoryInfo=lambda _: SimpleNamespace(used=300, total=800),
    )
    assert list(nvidia_readings(nvml)) == [Reading("nvidia", "H100", None, 300, 800)]
