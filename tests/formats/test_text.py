import re
import subprocess
import sys

import pytest
import tomli
from msgspec.structs import replace

from tests.support.cli import MACHINES
from tests.support.planning import case, plan_of
from trainready.core.errors import BadInput, NoPlan
from trainready.packages.formats import render

KINDS = ("dockerfile", "pyproject")


def with_candidate(name, **changes):
    plan = plan_of(case(name))
    return replace(plan, candidates=(replace(plan.candidates[0], **changes),))


def instructions(text):
    return [line for line in text.splitlines() if not line.startswith("#")]


def test_every_machine_with_a_plan_gets_a_project_for_its_torch():
    plans = [plan for path in MACHINES.glob("*/*.json") if (plan := plan_of(case(path.stem))).candidates]
    assert len(plans) > 50
    for plan in plans:
        project, candidate = tomli.loads(render("pyproject", plan, None))["project"], plan.candidates[0]
        assert project["dependencies"][0].endswith(f"=={candidate.version}")
        assert project["requires-python"].startswith(f"=={candidate.pythons[0]}.*")


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("strix-halo-linux-small-carveout", "--device /dev/kfd --device /dev/dri -v"),
        ("strix-halo-wsl-librocdxg", "--device /dev/dxg -v /usr/lib/wsl:/usr/lib/wsl"),
        ("h100-linux-driver-580", "--gpus all -v"),
        ("jetson-agx-thor-jetpack-7", "--runtime nvidia"),
        ("arc-b580-linux", "--device /dev/dri -v"),
        ("cpu-vm-virtual-display-with-toolkit", "-v"),
    ],
)
def test_the_run_command_passes_the_gpu(name, flags):
    assert f"#   docker run --rm -it {flags} " in render("dockerfile", plan_of(case(name)), None)


def test_one_of_two_nvidia_cards_is_passed_by_its_uuid():
    plan = plan_of(case("h100-linux-driver-580"))
    gpus = tuple(replace(plan.gpus[0], uuid=f"GPU-{number}abc") for number in range(2))
    masked = replace(plan.candidates[0], env={"CUDA_VISIBLE_DEVICES": "1"})
    plan = replace(plan, machine=replace(plan.machine, gpus=gpus), selected=(1,), candidates=(masked,))
    text = render("dockerfile", plan, None)
    assert """--gpus '"device=GPU-1abc"' """ in text
    assert "CUDA_VISIBLE_DEVICES" not in text


def test_an_image_takes_the_variables_but_not_the_hosts_mask():
    plan = with_candidate("r9700-two-linux-igpu-last", env={"HIP_VISIBLE_DEVICES": "0,1", "NOTE": 'a "$b"'})
    image, project = (render(kind, plan, None) for kind in KINDS)
    assert r'ENV NOTE="a \"\$b\""' in instructions(image)
    assert "HIP_VISIBLE_DEVICES" not in "".join(instructions(image))
    assert "Hide them with -e HIP_VISIBLE_DEVICES" in image
    assert "#   HIP_VISIBLE_DEVICES=0,1\n" in project


def test_a_project_says_which_variable_to_unset():
    plan = plan_of(case("strix-halo-linux-override-as-gfx1100"))
    assert "# Unset HSA_OVERRIDE_GFX_VERSION" in render("pyproject", plan, None)


def test_a_python_that_torch_fails_on_is_ruled_out():
    plan = with_candidate("h100-linux-driver-580", pythons=("3.13",))
    assert tomli.loads(render("pyproject", plan, None))["project"]["requires-python"] == "==3.13.*,!=3.13.8"


@pytest.mark.parametrize(
    "name", ["strix-halo-windows-adrenalin-only", "apple-m2-pro-macos-15", "jetson-agx-orin-jetpack-6"]
)
def test_no_image_is_written_that_cannot_serve(name):
    with pytest.raises(BadInput) as refusal:
        render("dockerfile", plan_of(case(name)), None)
    assert refusal.value.hint.startswith("trainready plan --format pyproject")


@pytest.mark.parametrize("kind", KINDS)
def test_no_plan_is_an_error(kind):
    with pytest.raises(NoPlan):
        render(kind, plan_of(case("alpine-musl-container")), None)


@pytest.mark.parametrize("kind", KINDS)
def test_source_builds_are_named_as_left_out(kind):
    text = render(kind, plan_of(case("mi50-linux-new-system-rocm")), None)
    assert "# Not included: bitsandbytes" in text
    assert "bitsandbytes" not in "".join(instructions(text))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("end", ["\n", "\r", "\u2028", "\0\n"])
def test_text_from_a_snapshot_stays_a_comment(kind, end):
    plain, text = plan_of(case("h100-linux-driver-580")), f"GPU-1{end}RUN false{end}key = 1"
    machine = replace(plain.machine, gpus=(replace(plain.gpus[0], name=text, uuid=text),))
    masked = replace(plain.candidates[0], env=plain.candidates[0].env | {"CUDA_VISIBLE_DEVICES": text})
    written = render(kind, replace(plain, machine=machine, candidates=(masked,)), None)
    assert re.search("(?m)^# .*RUN false", written)
    assert instructions(written) == instructions(render(kind, plain, None))


@pytest.mark.parametrize("kind", KINDS)
def test_no_login_is_written(kind):
    plan = with_candidate(
        "arc-b580-linux",
        index="https://me:sec@ret@wheels.example/xpu",
        requirements=("extra @ https://me:secret@wheels.example/extra-1-py3-none-any.whl",),
    )
    text = render(kind, plan, None)
    assert re.findall(r"https://([^/]*)", text) == ["wheels.example"] * 2


def test_writing_loads_nothing_for_the_network():
    script = (
        "import sys, trainready.packages.formats; "
        "print({'httpx', 'trainready.packages.lock'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
