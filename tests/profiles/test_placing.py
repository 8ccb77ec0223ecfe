"""Where the real profiles go, for kinds of machine and for recorded ones."""

import shlex

import pytest

from tests.profiles.parts import overlay, row
from tests.support.cli import MACHINES
from tests.support.planning import case, machine_of, manifests
from trainready.core.errors import TrainreadyError
from trainready.hardware.detect.presets import preset_machine
from trainready.hardware.manifests import load_manifests
from trainready.packages.formats import render
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

ALL = (
    "vllm", "sglang", "flash-attn", "flashinfer", "xformers", "unsloth", "trl", "ray", "verl", "fastvideo",
    "xdit", "jax", "maxtext", "megatron", "primus", "rag", "triton-server", "lm-eval",
    "sentence-transformers",
)  # fmt: skip


def plan_for(preset, *names, **request):
    return resolve(preset_machine(preset, manifests()), Request(extras=names, **request), manifests())


def placed(preset, name):
    return plan_for(preset, name).profiles[0]


@pytest.mark.slow
def test_no_profile_changes_the_main_torch_and_each_absence_has_a_remedy():
    for file in MACHINES.glob("*/*.json"):
        machine = machine_of(case(file.stem))
        plain, full = (resolve(machine, Request(extras=names), manifests()) for names in ((), ALL))
        assert [each.version for each in full.candidates] == [each.version for each in plain.candidates]
        assert len(full.profiles) == len(ALL) * bool(plain.candidates)
        assert all(each.reason and each.notes for each in full.profiles if each.place == "unavailable")


@pytest.mark.parametrize(
    ("preset", "name", "place", "told"),
    [
        ("sm_90", "trl", "shared", ""),
        ("sm_90", "vllm", "named", "it needs torch 2.14.0"),
        ("gfx942", "vllm", "named", "its own torch"),
        ("gfx1100", "unsloth", "named", "it needs torch 2.14 or older"),
        ("gfx1100", "flash-attn", "shared", "Triton kernels"),
        ("gfx950", "fastvideo", "named", "FP8 options can be used"),
        ("gfx942", "fastvideo", "named", "leave its FP8 options off"),
        ("gfx942", "primus", "container", "another project"),
        ("gfx1100", "primus", "unavailable", "it needs an Instinct MI300"),
        ("sm_90-windows", "vllm", "unavailable", "on Linux or WSL"),
        ("apple", "ray", "shared", ""),
    ],
)
def test_a_profile_gets_its_place_and_the_reason(preset, name, place, told):
    found = placed(preset, name)
    assert found.place == place
    assert told in " ".join([found.reason, *found.notes])


def test_flash_attention_is_prebuilt_where_a_wheel_fits_and_else_compiled():
    (old,) = plan_for("sm_90", "flash-attn", torch="2.9.1+cu128").candidates[0].profiles
    assert "cu12torch2.9cxx11" in old.wheel
    assert placed("sm_90", "flash-attn").build.compiled


def test_in_a_named_environment_the_profiles_choose_the_torch():
    best = plan_for("sm_90", "ray", "vllm", name="serve").candidates[0]
    assert (best.torch, [each.name for each in best.profiles]) == ("2.14.0", ["ray", "vllm"])
    assert plan_for("sm_90", "verl", "vllm", name="both").reason == "no one torch suits verl and vllm"


def test_a_container_gets_the_devices_and_groups_and_opens_no_port_to_others():
    docker, podman = map(shlex.split, placed("gfx950", "sglang").commands.values())
    assert {"/dev/kfd", "/dev/dri", "video", "127.0.0.1:30000:30000"} <= {*docker}
    assert {"/dev/kfd", "/dev/dri", "keep-groups"} <= {*podman}
    assert docker[-1].endswith("mi35x") and placed("gfx942", "sglang").image.endswith("mi30x")
    assert "--gpus all" in placed("sm_90", "triton-server").commands["docker"]


def test_another_tools_project_leaves_out_what_we_do_and_takes_no_namesake():
    text = render("pyproject", plan_for("gfx942", "fastvideo", name="video"), None)
    assert '"flashinfer-python"' in text.partition("exclude-dependencies")[2]
    assert "Not included: vllm" in render("pyproject", plan_for("gfx942", "vllm"), None)
    with pytest.raises(TrainreadyError, match="own host"):
        render("pyproject", plan_for("gfx942", "vllm", name="serve"), None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status", "told"),
    [
        (("--with", "vlm"), 2, "did you mean `vllm`?"),
        (("--without", "llamacpp"), 2, "did you mean `llama-cpp`?"),
        (("--with", "ray", "--without", "RAY"), 2, "both asked for and left out"),
        (("--name", "../up"), 2, "is not a name"),
        (("--with", "Flash_Attn, TRL"), 3, "flash-attn is not available here"),
    ],
)
def test_names_as_users_type_them(user, words, status, told):
    done = user.run("plan", "--offline", "--for", "cpu", *words, status=status)
    assert told in done.stdout + done.stderr


@pytest.mark.parametrize(
    "fields", [{"packages": ["--index-url=x"]}, {"image": "both"}, {"index": "https://mine.test"}]
)
def test_a_users_row_that_makes_no_sense_is_refused(user, fields):
    with pytest.raises(TrainreadyError, match=r"mine\.toml"):
        load_manifests(overlay(user, row("mine", **fields)))
