"""A fault that the user can fix keeps the GPU's plan, and its fix suits the machine."""

import pytest

from tests.detect.parts import DOCKER, PODMAN, adapter, arc, geforce, linux, nvidia_module, pci, radeon, wsl
from tests.support.planning import codes, plan_of
from trainready.core.findings import errors_in

RADEON = radeon("744c", "gfx1100")
UNLISTED = pci("10de", "2684", "nvidia"), nvidia_module("595.71.05")
IN_WINDOWS = adapter("10de", "2684", driver="32.0.15.9571")
NO_LIBRARY = {"nvml": {"error": "libnvidia-ml.so.1: cannot open shared object file"}}
MISMATCH = {"nvml": {"error": "Driver/library version mismatch"}}
NO_KFD = {"devices": {"/dev/kfd": None}}
RENDER_DENIED = {"devices": {"/dev/dri/renderD128": "denied"}}
CONTROL_DENIED = {"devices": {"/dev/nvidiactl": "denied"}}

FAULTS = {
    "render node": (linux(RADEON, RENDER_DENIED), "device-permission", "-aG render,video"),
    "docker's user": (linux(RADEON, RENDER_DENIED, DOCKER), "device-permission", "stat -c %g"),
    "podman's user": (linux(RADEON, RENDER_DENIED, PODMAN), "device-permission", "keep-groups"),
    "intel node": (linux(arc("e20b"), RENDER_DENIED), "device-permission", "-aG render,video"),
    "nvidia node": (linux(geforce("2684", "8.9"), CONTROL_DENIED), "device-permission", "-aG video"),
    "podman, amd": (linux(RADEON, NO_KFD, PODMAN), "device-not-passed", "podman run --device /dev/kfd"),
    "unmarked sandbox": (linux(RADEON, NO_KFD), "device-not-passed", "--device /dev/kfd"),
    "podman, nvidia": (linux(*UNLISTED, NO_LIBRARY, PODMAN), "device-not-passed", "nvidia.com/gpu=all"),
    "vfio": (linux(pci("10de", "2684", "vfio-pci")), "driver-missing", "train in that VM"),
    "no kfd node": (linux(pci("1002", "744c", "amdgpu")), "driver-missing", "dmesg"),
    "no libraries": (linux(*UNLISTED, NO_LIBRARY), "driver-missing", "the whole of NVIDIA's driver"),
    "dropped by its driver": (linux(pci("10de", "1b38", None)), "driver-missing", "after the 580 series"),
    "update": (linux(*UNLISTED, MISMATCH), "driver-mismatch", "sudo reboot"),
    "no bus": (linux(nvidia_module("595.71.05"), MISMATCH), "driver-mismatch", "sudo reboot"),
    "driver inside wsl": (wsl(IN_WINDOWS, MISMATCH), "driver-mismatch", "remove NVIDIA's driver"),
    "wsl's libraries": (wsl(IN_WINDOWS, NO_LIBRARY), "wsl-runtime-missing", "wsl --update"),
    "wsl container": (wsl(IN_WINDOWS, NO_LIBRARY, DOCKER), "device-not-passed", "--gpus all"),
    "wsl 1": (wsl(IN_WINDOWS, devices={"/dev/dxg": None}), "wsl-runtime-missing", "--set-version"),
}


@pytest.mark.parametrize(("snapshot", "code", "fix"), FAULTS.values(), ids=FAULTS)
def test_the_one_error_names_its_fix(snapshot, code, fix):
    plan = plan_of(snapshot)
    (error,) = errors_in(plan.findings)
    assert (error.code, fix in error.fix) == (code, True), error
    assert plan.candidates[0].backend != "cpu"
    assert "probe-failed" not in codes(plan)


def test_a_second_card_without_its_driver_is_only_a_warning():
    plan = plan_of(linux(geforce("2684", "8.9"), pci("10de", "2204", "vfio-pci", slot=2)))
    assert (plan.selected, codes(plan)["driver-missing"]) == ((0,), "warning")


def test_a_container_trains_on_the_gpu_that_it_was_given():
    plan = plan_of(linux(DOCKER, radeon("1586", "gfx1151", 30), pci("10de", "2684", "nvidia", slot=2)))
    assert (plan.candidates[0].backend, codes(plan)) == ("rocm", {})
