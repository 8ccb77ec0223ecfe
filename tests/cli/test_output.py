"""The whole output is pinned, so that any change of wording shows as a diff."""

import json
import sys

import pytest

from tests.support.cli import machine_file


def test_plan_for_a_card_beside_an_igpu(user):
    done = user.run("plan", "--offline", "--machine", machine_file("r9700-two-linux-igpu-last"))
    assert (
        done.stdout
        == """\
System     Ubuntu 24.04.4 LTS, x86_64, glibc 2.39
CPU        AMD Ryzen 9 9950X 16-Core Processor, 16 cores, 123.4 GiB of memory
GPU 0-1    AMD Radeon AI PRO R9700, gfx1201, 31.9 GiB, selected
GPU 2      AMD Radeon Graphics, gfx1036, 61.7 GiB shared, not used
ROCm       7.14.0 on the system; an environment brings its own
Build      torch 2.15.0+rocm10.2.0 for ROCm 10.2, on Python 3.12 or another supported one
Why        the newest torch that runs on 2 x gfx1201, with Triton and bitsandbytes
With       Triton 3.9, bitsandbytes, transformers, PEFT
Size       about 1.9 GB to download
Sets       TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1
           HIP_VISIBLE_DEVICES=0,1
Fallbacks  2.14.0+rocm10.1.0, 2.13.0+rocm10.0.0, 2.12.0+rocm7.14.0 and 3 more
llama.cpp  b11669: the ROCm prebuilt (on the environment's libraries), about 240 MB
           fallbacks: the ROCm prebuilt (on the system's libraries), the Vulkan prebuilt and 6 more

info: the integrated gfx1036 is left out: it can crash work on the card [integrated-gpu-skipped]
  nothing to do
"""
    )


def test_plan_for_a_denied_device_keeps_the_gpu_and_names_the_command(user):
    done = user.run("plan", "--offline", "--machine", machine_file("rx7900xtx-linux-kfd-denied"))
    assert "for ROCm" in done.stdout
    assert done.stdout.endswith("""
error: this user may not open `/dev/kfd`, which torch needs to reach the GPU [device-permission]
  join the group that `ls -l /dev/kfd` shows, then log in again; most often:
    sudo usermod -aG render,video "$USER"
""")


def test_a_refusal_has_status_3(user):
    done = user.run("plan", "--machine", machine_file("alpine-musl-container"), status=3)
    assert "no current torch runs here: torch is built for glibc, and this system has musl" in done.stdout


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("mi250x-linux-several-rocms-uuid-mask", {"rocm_version": "6.4.3", "cuda_version": None}),
        ("r9700-two-linux-igpu-last", {"rocm_version": "7.14.0"}),
        ("h100-linux-driver-580", {"rocm_version": None, "cuda_version": "13.0"}),
    ],
)
def test_detect_reports_the_runtime_versions(user, name, facts):
    assert facts.items() <= user.json("detect", "--machine", machine_file(name)).items()


def test_a_live_snapshot_replays_to_the_same_machine(user):
    (user.folder / "here.json").write_text(user.run("snapshot").stdout)
    assert user.json("detect", "--machine", "here.json") == user.json("detect")
    assert not user.home.exists()


@pytest.mark.parametrize("command", [["verify"], ["env"], ["run", "--", "python"]])
def test_without_an_environment_the_next_command_is_named(user, command):
    done = user.run(*command, status=1)
    assert done.stderr == f"error: no environment is installed in {user.home}\n\nhint: trainready install\n"


@pytest.mark.linux
def test_output_to_a_full_disk_is_an_error(user):
    done = user.run("-c", '"$0" -m trainready snapshot >/dev/full', sys.executable, command=["sh"], status=1)
    assert done.stderr.startswith("error: the disk is full\n")


def test_an_error_is_a_json_document_too(user):
    assert user.json("verify", status=1)["error"]["hint"] == "trainready install"
    assert "--frobnicate" in user.json("plan", "--frobnicate", status=2)["error"]["message"]


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["instal"],
        ["install", "--frobnicate"],
        ["plan", "--torch", "2;rm"],
        ["plan", "--gpu", "99"],
        ["run"],
    ],
)
def test_bad_arguments_have_status_2_and_a_hint(user, arguments):
    assert "\nhint: " in user.run(*arguments, status=2).stderr
    assert not user.home.exists()


def test_a_snapshot_cannot_drive_the_terminal(user):
    snapshot = json.loads(machine_file("h100-linux-driver-580").read_text())
    snapshot["nvml"]["gpus"][0]["name"] = "[bold]H100\x1b[2J"
    (user.folder / "m.json").write_text(json.dumps(snapshot))
    assert "[bold]H100[2J, sm_90" in user.run("detect", "--machine", "m.json").stdout


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [(["--help"], "msgspec rich"), (["plan", "--offline"], "httpx filelock uv packaging")],
)
def test_quick_commands_import_nothing_slow(user, arguments, unwanted):
    done = user.run(*arguments, command=[sys.executable, "-X", "importtime", "-m", "trainready"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", *unwanted.split()}
