"""Getting a build, with the real llama.cpp behind stand-ins for the GPU builds."""

import json
import os
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from ci.loopback import serve
from tests.llamacpp.parts import RADEON, VULKAN, programs, server_script, write_build
from tests.support.llama import publish_as_prebuilt, put_on_path, real_llama
from trainready.core import documents
from trainready.core.errors import TrainreadyError
from trainready.env.build import compute_node
from trainready.env.build.context import InstallContext
from trainready.env.inspect import contents
from trainready.env.store.evidence import Check
from trainready.env.store.generation import InstallOutcome
from trainready.env.store.state import active_generation
from trainready.hardware.detect.presets import preset_machine
from trainready.install.llamacpp import fetch_for_node
from trainready.install.llamacpp_choice import llama_candidates
from trainready.llamacpp import installer, provide, store
from trainready.llamacpp.provide import local_llama, require_llama
from trainready.packages.sources import download
from trainready.resolve.request import Request

pytestmark = [pytest.mark.slow, pytest.mark.linux]


def kinds(result):
    return [device.kind for device in result.verified.build.devices]


def without_gpu_compilers(bench):
    recipes = [replace(each, tools=("no-such-compiler",)) for each in bench.manifests.llama_recipe[:-1]]
    bench.manifests = replace(bench.manifests, llama_recipe=(*recipes, bench.manifests.llama_recipe[-1]))


def test_a_prebuilt_is_verified_once_and_then_left_alone(bench):
    archive = bench.publish("linux-cpu", programs(), file="flat.zip")
    theirs = write_build(bench.home.llama / "builds/mine")
    first = bench.provide()
    assert (theirs / "llama-server").exists()
    assert "Verifying llama.cpp" in bench.heard.text
    archive.unlink()
    assert bench.provide() == first and not bench.heard.lines
    assert require_llama(bench.home, bench.heard) == first.verified.build


def test_vulkan_replaces_a_build_that_would_silently_run_on_the_cpu(bench):
    bench.preset = "gfx1100-linux"
    bench.publish("linux-rocm", programs(""))
    bench.publish("linux-vulkan", programs(VULKAN))
    assert kinds(bench.provide()) == ["Vulkan"]
    assert "warning: llama.cpp: skipped the ROCm prebuilt" in bench.heard.text
    assert "it lists no GPU" in bench.heard.text


def test_a_build_that_computes_wrongly_does_not_count(bench):
    bench.publish("linux-cpu", programs(more="--rope-freq-base 2"))
    result = bench.provide()
    assert not result.verified and "it computes wrongly" in result.failure.details


def test_the_cpu_comes_last_and_with_a_warning(bench):
    bench.preset = "gfx1100-linux"
    without_gpu_compilers(bench)
    bench.publish("linux-cpu", programs())
    assert kinds(bench.provide()) == []
    assert "warning: llama.cpp runs on the CPU" in bench.heard.text
    assert "a ROCm build from source: it takes no-such-compiler" in bench.heard.text
    bench.publish("linux-rocm", programs(RADEON))
    assert kinds(bench.provide()) == ["ROCm"]
    assert len(list(bench.home.llama.glob("builds/*"))) == 1


def test_a_working_gpu_build_is_replaced_only_by_one_as_good(bench):
    bench.preset = "gfx1100-linux"
    bench.publish("linux-rocm", programs(RADEON))
    old = bench.provide().verified
    bench.manifests = replace(bench.manifests, llama=(replace(bench.manifests.llama[0], id="b20000"),))
    bench.publish("linux-rocm", programs(""))
    bench.publish("linux-vulkan", programs(VULKAN))
    bench.publish("linux-cpu", programs())
    assert bench.provide(reverify=True).verified.build == old.build
    bench.publish("linux-rocm", programs(RADEON))
    assert bench.provide().verified.tag == "b20000"


@pytest.mark.parametrize("environment_has_it", [True, False])
def test_the_runtime_archive_is_fetched_only_where_the_environments_cuda_will_not_do(
    bench, environment_has_it
):
    bench.preset = "sm_89-linux"
    found = '[ -e "${LD_LIBRARY_PATH%%:*}/libcudart.so.13" ] && echo "  CUDA0: L4 (9 MiB, 9 MiB free)"'
    bench.publish("linux-cuda13", programs(f"$({found})"))
    bench.publish("linux-cuda13", {"libcudart.so.13": ""}, runtime=True)
    wheels = contents.site_packages(bench.home.current) / "nvidia/cu13/lib"
    wheels.mkdir(parents=True)
    (wheels / ("libcudart.so.13" if environment_has_it else "libcudart.so.12")).touch()
    (library,) = bench.provide().verified.build.libraries
    assert (library == str(wheels)) == environment_has_it
    assert len(list(bench.home.llama.glob("builds/*"))) == (1 if environment_has_it else 2)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("hash", "arrived with the wrong hash"),
        ("cut", "cannot reach 127.0.0.1"),
        ("half", "is not a whole archive"),
        ("path", "holds llama/../../stray, which leads outside its folder"),
        ("empty", "holds no llama-server"),
    ],
)
def test_a_bad_archive_is_named_and_costs_nothing(bench, monkeypatch, fault, said):
    bench.publish("linux-cpu", programs())
    old = bench.provide().verified
    bench.manifests = replace(bench.manifests, llama=(replace(bench.manifests.llama[0], id="b20000"),))
    files = (
        {"README": ""} if fault == "empty" else programs() | ({"../../stray": ""} if fault == "path" else {})
    )
    archive = bench.publish("linux-cpu", files, **({"sha256": "0" * 64} if fault == "hash" else {}))
    if fault == "half":
        archive.write_bytes(half := archive.read_bytes()[:100])
        sha256 = download.digest_of(archive).hexdigest()
        bench.publish("linux-cpu", files, sha256=sha256).write_bytes(half)
    monkeypatch.setattr(download, "PAUSES", (0,))
    with serve(bench.mirror, cut_after=50 if fault == "cut" else None, ranges=False) as mirror:
        monkeypatch.setenv("TRAINREADY_MIRROR", mirror.url)
        assert bench.provide().verified.build == old.build
    assert said in bench.heard.text.partition("warning: ")[2]
    assert not list(bench.home.root.rglob("stray"))
    assert require_llama(bench.home, bench.heard) == old.build


def test_one_on_path_is_tried_before_compiling(bench, monkeypatch):
    assert local_llama(bench.home, bench.heard) is None
    assert bench.provide().deferred
    monkeypatch.setenv("PATH", os.pathsep.join([real_llama().folder, os.environ["PATH"]]))
    assert bench.provide(may_compile=True).verified.build == real_llama()


def test_an_export_that_goes_without_it_is_told_why(bench, tmp_path, monkeypatch):
    folder = write_build(tmp_path / "on path")
    (folder / "llama-server").write_text("#!/bin/sh\necho 'libgomp.so.1: cannot open it' >&2; exit 127")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", os.pathsep.join([str(folder), os.environ["PATH"]]))
        assert local_llama(bench.home, bench.heard) is None
    assert "libgomp.so.1" in bench.heard.text.partition("warning: ")[2]

    bench.publish("linux-cpu", programs())
    bench.provide().verified.build.program("llama-server").unlink()
    assert local_llama(bench.home, bench.heard) is None
    assert "warning: the installed llama.cpp cannot be used" in bench.heard.text


def test_a_smoke_test_without_its_gguf_is_not_blamed_on_llama_cpp(bench, monkeypatch):
    generation = active_generation(bench.home)
    shutil.rmtree(generation.smoke_gguf)
    failed = replace(generation.evidence(), checks=(Check("gguf_export", "failed", detail="no kernels"),))
    monkeypatch.setattr(installer, "verify_generation", lambda *_: failed)
    bench.publish("linux-cpu", programs())
    failure = bench.provide().failure
    assert failure.message.endswith("has no GGUF file: no kernels")
    assert failure.hint == "trainready doctor --fix"


def test_a_given_build_that_fails_leaves_the_old_one(bench, tmp_path):
    bench.publish("linux-cpu", programs())
    old = bench.provide().verified
    folder = write_build(tmp_path / "mine")
    (folder / "llama-server").write_text(
        "#!/bin/sh\necho 'libgomp.so.1: cannot open shared object' >&2; exit 127"
    )
    assert "the system lacks libgomp.so.1" in bench.provide(str(folder)).failure.message
    assert (store.read(bench.home).wanted, store.read(bench.home).verified) == ("auto", old)


def test_a_named_back_end_that_cannot_be_had_leaves_the_old_one(bench):
    bench.preset = "gfx1100-linux"
    bench.publish("linux-rocm", programs(RADEON))
    old = bench.provide().verified
    bench.publish("linux-cpu", programs(), sha256="0" * 64)
    result = bench.provide("cpu", reverify=True)
    assert (result.verified, result.deferred, "the hash" in result.failure.details) == (old, False, True)
    assert (store.read(bench.home).wanted, store.read(bench.home).verified) == ("auto", old)


def test_a_lost_library_is_noticed_wherever_the_archive_had_it(bench):
    bench.publish("linux-cpu", programs() | {"lib/libggml.so": "code"})
    verified = bench.provide().verified
    next(bench.home.llama.rglob("libggml.so")).unlink()
    assert store.damage(verified, active_generation(bench.home)).endswith("libggml.so is gone")


def test_leaving_it_out_is_remembered(bench):
    bench.provide("none")
    with pytest.raises(TrainreadyError, match="`--without llama-cpp` left out"):
        require_llama(bench.home, bench.heard)


def project(body):
    return {
        "CMakeLists.txt": """cmake_minimum_required(VERSION 3.20)
project(stand_in CXX)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
if(NOT DEFINED GGML_METAL OR NOT DEFINED LLAMA_BUILD_UI)
  message(FATAL_ERROR "the flags did not arrive")
endif()
add_executable(llama-server main.cpp)
add_executable(llama-quantize main.cpp)
""",
        "main.cpp": f"#include <unistd.h>\nint main(int, char** words) {{ {body} }}\n",
    }


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_source_is_compiled_on_demand_with_a_log_and_only_once(bench):
    bench.publish_source(project("no such code"))
    waiting = bench.provide()
    assert waiting.deferred and "the first command that needs it compiles it" in waiting.failure.hint
    assert not (bench.home.llama / "tools").exists()
    failure = bench.provide(may_compile=True).failure
    assert "it did not compile" in failure.details
    assert "main.cpp" in Path(failure.hint.split(" is in ")[1].split(";")[0]).read_text()

    bench.publish_source(project(f'return execv("{real_llama().program("llama-server")}", words);'))
    built = bench.provide(may_compile=True).verified
    assert built.build.origin == "source" and "Compiling llama.cpp with" in bench.heard.text
    assert str(bench.home.llama / "tools") in (bench.home.llama / "source-cpu.log").read_text()
    (bench.home.llama / "llama.json").write_text("damaged")
    assert bench.provide().verified.build == built.build and "Compiling" not in bench.heard.text


def codes(user, *arguments):
    return [each["code"] for each in user.json("doctor", *arguments)["findings"] if "llama" in each["code"]]


def test_install_and_doctor_from_the_command_line(installed):
    assert codes(installed) == ["llama-cpp-missing"]
    mine = write_build(installed.folder / "my llama/build/bin")
    adopted = installed.json("install", "--llama-cpp", "my llama")
    assert (adopted["changed"], adopted["llama_cpp"]["folder"]) == (False, str(mine))
    assert codes(installed) == []

    (mine / "llama-server").write_text(server_script() + "# updated\n")
    assert codes(installed) == ["llama-cpp-broken"]
    assert codes(installed, "--fix") == []

    (mine / "llama-server").write_text("#!/bin/sh\nexit 3")
    refused = installed.run("install", "--llama-cpp", mine, status=1)
    assert "will not do: it does not start: status 3" in refused.stderr and installed.active() == 1

    assert "does not work on" in installed.run("plan", "--offline", "--llama-cpp", "metal", status=3).stdout
    assert "left out" in installed.run("install", "--without", "llama-cpp").stdout
    assert codes(installed) == []
    assert put_on_path(installed).json("install", "--with", "llama-cpp")["llama_cpp"]["origin"] == "path"
    publish_as_prebuilt(installed)
    assert installed.json("install", "--llama-cpp", "auto")["llama_cpp"]["origin"] == "prebuilt"


def test_an_archive_with_no_hash_on_record_is_checked_against_githubs(bench):
    archive = bench.publish("linux-cpu", programs(), sha256=None)
    assert "the hash of llama-" in bench.provide("cpu").failure.details

    answer = (
        bench.mirror / "api.github.com/repos/ggml-org/llama.cpp/releases/tags" / bench.manifests.llama[0].id
    )
    answer.parent.mkdir(parents=True)
    for digest, cause in [(None, "no hash is published"), ("sha256:" + "0" * 64, "does not have the hash")]:
        answer.write_text(json.dumps({"assets": [{"name": archive.name, "digest": digest}]}))
        assert cause in bench.provide("cpu").failure.details
    digest = f"sha256:{download.digest_of(archive).hexdigest()}"
    answer.write_text(json.dumps({"assets": [{"name": archive.name, "digest": digest}]}))
    assert bench.provide().verified.build.origin == "prebuilt"


def test_a_compute_node_verifies_what_the_login_node_has_unpacked(bench, monkeypatch):
    archive = bench.publish("linux-cpu", programs())
    monkeypatch.setattr(provide, "load_manifests", lambda _: bench.manifests)
    plan, generation = bench.plan(), active_generation(bench.home)
    compute_node.mark(generation, compute_node.Node("cpu"))
    context = InstallContext(bench.home, plan.machine, bench.heard)
    fetch_for_node(
        context,
        llama_candidates(plan, "auto", bench.manifests),
        InstallOutcome(generation, None, changed=True),
    )
    archive.unlink()
    assert store.read(bench.home).verified is None
    assert local_llama(bench.home, bench.heard).origin == "prebuilt"


@pytest.mark.parametrize(("get", "wanted"), [(require_llama, "rocm"), (local_llama, "auto")])
def test_a_login_node_runs_on_its_cpu_and_leaves_the_compute_nodes_their_gpu(bench, monkeypatch, get, wanted):
    bench.preset = "gfx1100-linux"
    archives = [bench.publish("linux-rocm", programs(RADEON)), bench.publish("linux-cpu", programs())]
    monkeypatch.setattr(provide, "load_manifests", lambda _: bench.manifests)
    plan, generation = bench.plan(), active_generation(bench.home)
    record = replace(generation.record(), request=Request(), candidate=plan.candidates[0], archs=("gfx1100",))
    documents.write(generation.record_file, record)
    compute_node.mark(generation, compute_node.Node(bench.preset))
    steps = replace(llama_candidates(plan, "auto", bench.manifests), wanted=wanted)
    fetch_for_node(
        InstallContext(bench.home, plan.machine, bench.heard),
        steps,
        InstallOutcome(generation, None, changed=True),
    )
    for archive in archives:
        archive.unlink()

    def devices_on(preset):
        monkeypatch.setattr(provide, "detect", lambda *_: preset_machine(preset, bench.manifests))
        return [device.kind for device in get(bench.home, bench.heard).devices]

    assert devices_on("cpu") == []
    assert devices_on("gfx1100") == ["ROCm"]
    assert devices_on("cpu") == []
    assert store.read(bench.home).verified.build.devices
