"""Verification, mostly in a child process. `TRAINREADY_TEST_DEVICE=cuda` runs these on a GPU."""

import importlib.util
import json
import signal
import subprocess
import sys

import pytest

from tests.runtime.jobs import Listener, save_tiny_model
from tests.runtime.running import COMMAND, DEVICE, Run, job, run_runtime, warm_runtime
from tests.support.llama import real_llama
from tests.support.models import SMOL, real_model
from trainready.llamacpp.server import running
from trainready_runtime.core.errors import Failure
from trainready_runtime.verify.grading import Grader
from trainready_runtime.verify.smoke import SmokeTest

pytestmark = pytest.mark.slow

ABSENT = set() if importlib.util.find_spec("torchvision") else {"torchvision"}  # its check is then skipped
KERNELS = ["rms_norm", "rope", "head_norm", "swiglu", "linear_cross_entropy"]
FOUR_BIT = ["bitsandbytes_import", "four_bit_product", "four_bit_training"]
# On the CPU, the test of install.sh verifies the second.
REAL_MODELS = [SMOL] if DEVICE == "cpu" else [SMOL, "distilbert/distilgpt2"]
WITHOUT_TRITON = {"triton": "not wanted"}  # its interpreter is slow


def assert_failed(run, check, words, blame="build"):
    assert run.status == 1
    assert run.with_status("failed") == [check]
    assert words in run.checks[check]["detail"]
    assert (run.outcome["passed"], run.outcome["blame"]) == (False, blame)
    assert run.outcome["cause"] == f"`{check}` failed: {run.checks[check]['detail']}"


def assert_passed_without(run, feature, words, checks):
    assert run.outcome["passed"], run.outcome
    assert words in run.switched_off[feature]
    for name in checks:
        assert (run.checks[name]["status"], run.checks[name]["detail"]) == (
            "skipped",
            run.switched_off[feature],
        )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("Zoë's home")


@pytest.fixture(scope="module")
def smoke_gguf(tmp_path_factory):
    return tmp_path_factory.mktemp("specimen") / "new"


@pytest.fixture(scope="module")
def passing_run(folder, smoke_gguf):
    places = dict.fromkeys(["HOME", "USERPROFILE", "TMPDIR", "XDG_CACHE_HOME"], str(folder))
    return run_runtime("noisy_library", "no_network", env=places, specimen=str(smoke_gguf))


@pytest.fixture(scope="module")
def run_warm(tmp_path_factory):
    with warm_runtime(tmp_path_factory.mktemp("warm")) as run:
        yield run


def test_a_working_environment_passes_every_check(passing_run):
    assert passing_run.status == 0, passing_run.stderr
    assert passing_run.outcome == {
        "format": 1, "event": "finished", "passed": True, "blame": None, "cause": "", "hint": ""
    }  # fmt: skip
    assert set(passing_run.with_status("passed")) | {"bf16", *ABSENT} == {
        *["imports", "device", "model", "bf16", "attention", "triton_import", *KERNELS, *FOUR_BIT],
        *["adapter_gradients", "placement", "training", "adapter_reload", "gguf_export", "generation"],
        *["delta_net", "experts", "sliced_attention", "images", "torchvision"],
    }
    assert passing_run.switched_off == {}
    losses = [step["loss"] for step in passing_run.of_kind("step")]
    assert losses[-1] <= 0.8 * losses[0]


def test_the_facts_fill_the_evidence_record(passing_run):
    facts = passing_run.facts
    assert (facts["device"], facts["attention"], facts["model_revision"]) == (DEVICE, "fused", None)
    assert facts["kernels"] == ("interpreter" if DEVICE == "cpu" else "triton")
    assert facts["versions"].keys() >= {"python", "torch", "triton", "transformers", "peft", "bitsandbytes"}
    for name in "arch", "device_name", "model", "dtype", "tokens_per_second", "peak_memory_bytes":
        assert facts[name]


def test_each_check_is_announced_with_its_feature(passing_run):
    current, features = None, {}
    for event in passing_run.events:
        if event["event"] == "check_started":
            current = event["name"]
            features[current] = event["feature"]
        elif event["event"] == "check_finished":
            assert event["name"] == current
    assert {name: feature for name, feature in features.items() if feature and name != "bf16"} == {
        **dict.fromkeys(["triton_import", *KERNELS], "triton"),
        **dict.fromkeys(FOUR_BIT, "four_bit"),
        "attention": "fused_attention",
        "delta_net": "delta_net",
        "experts": "experts",
    }


def test_what_libraries_print_goes_to_stderr(passing_run):
    assert "from Python" in passing_run.stderr
    assert "from a native library" in passing_run.stderr


def test_nothing_is_left_behind(passing_run, folder):
    assert list(folder.iterdir()) == []


def test_llama_cpp_gives_the_expected_tokens_for_the_smoke_gguf(passing_run, smoke_gguf):
    assert sorted(path.name for path in smoke_gguf.iterdir()) == ["smoke.gguf", "smoke.json"], (
        passing_run.stderr
    )
    asked = json.loads((smoke_gguf / "smoke.json").read_bytes())
    assert (asked["format"], len(asked["expected"])) == (1, 8)
    assert len(set(asked["expected"])) > 1
    request = {"prompt": asked["prompt"], "n_predict": 8, "temperature": 0, "return_tokens": True}
    with running(real_llama(), ["--model", str(smoke_gguf / "smoke.gguf")]) as server:
        assert server.client.post("/completion", json=request).json()["tokens"] == asked["expected"]


def test_an_orphaned_runtime_ends_and_cleans_up(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdin.write(job())
        process.stdin.close()
        while json.loads(process.stdout.readline())["event"] != "check_started":
            pass
        process.stdout.close()
        assert process.wait(timeout=120) == 1
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("text", ["", "[]", job(format=2), job(device="tpu"), job(archs=None)])
def test_a_malformed_job_is_refused(text):
    run = run_runtime(stdin=text)
    assert (run.status, run.outcome["blame"], run.stderr) == (2, "input", "")


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ("wrong_kernel_gradient", "rms_norm", "the gradient of `weight`"),
        ("nan_in_kernel", "rope", "is NaN"),
        ("kernel_writes_nothing", "swiglu", "never written"),
        ("loss_kernel_counts_ignored_tokens", "linear_cross_entropy", "is off by"),
    ],
)
def test_a_wrong_kernel_fails_the_run(run_warm, fault, check, words):
    run = run_warm(fault)
    assert_failed(run, check, words)
    assert "trainready install --no-kernels" in run.outcome["hint"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("missing:torch", "torch is not installed"),
        ("broken:transformers", "transformers cannot be imported: OSError: libtransformers.so"),
        ("missing:peft", "peft is not installed"),
    ],
)
def test_a_package_with_no_fallback_fails_the_run(fault, words):
    assert_failed(run_runtime(fault), "imports", words)


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ("optimizer_does_nothing", "training", "the loss did not fall by a fifth"),
        ("optimizer_writes_nan", "training", "the loss is nan at step 2"),
        ("adapter_saved_wrongly", "adapter_reload", "reloaded adapter is off by"),
    ],
)
def test_a_fault_with_no_fallback_fails_the_run(run_warm, fault, check, words):
    assert_failed(run_warm(fault, disabled=WITHOUT_TRITON), check, words)


def test_a_bug_of_ours_is_not_blamed_on_the_build(run_warm):
    assert_failed(
        run_warm("bug_in_the_trainer", disabled=WITHOUT_TRITON),
        "training",
        "KeyError: 'rank'",
        blame="internal",
    )


def test_a_model_that_learns_slowly_passes_unless_it_learns_nothing(run_warm, tmp_path):
    model = str(save_tiny_model(tmp_path / "model", "llama"))
    run = run_warm("optimizer_is_slow", model=model, disabled=WITHOUT_TRITON)
    assert run.outcome["passed"], run.outcome
    assert 0.8 < run.checks["training"]["error"] < 1
    stuck = run_warm("optimizer_does_nothing", model=model, disabled=WITHOUT_TRITON)
    assert_failed(stuck, "training", "the loss did not fall:")


def test_wrong_adapter_gradients_fail_the_run(run_warm):
    run = run_warm("wrong_gradient_in_the_model", disabled=WITHOUT_TRITON)
    assert_failed(run, "adapter_gradients", "up_proj.lora_")


def test_another_build_than_the_plans_is_named(tmp_path):
    planned, name = ("cuda", "CUDA") if DEVICE == "rocm" else ("rocm", "ROCm")
    listener = Listener(lambda event: None)
    grader = Grader(listener, {}, abort=pytest.fail)
    with pytest.raises(Failure, match=f"`device` failed: the plan is for {name}, but torch") as caught:
        SmokeTest(json.loads(job(device=planned)), listener, grader, tmp_path).run()
    run = Run(1, listener.events, "")
    assert (caught.value.blame, run.with_status("failed")) == ("build", ["device"])
    assert "device" not in run.facts


def test_a_lack_of_memory_is_the_machines_fault_and_switches_nothing_off(run_warm):
    run = run_warm("kernel_runs_out_of_memory")
    assert_failed(run, "rms_norm", "out of memory", blame="machine")
    assert run.switched_off == {}


def test_wrong_generation_is_a_failed_check_and_training_still_passes(run_warm):
    run = run_warm("generation_forgets_the_prompt", disabled=WITHOUT_TRITON)
    assert (run.with_status("failed"), run.outcome["passed"]) == (["generation"], True)
    assert "the logit of a generated token is off by" in run.checks["generation"]["detail"]


def test_packages_with_a_fallback_may_be_broken(tmp_path):
    run = run_runtime("broken:triton", "broken:bitsandbytes", "missing:gguf", specimen=str(tmp_path))
    assert run.with_status("failed") == ["gguf_export"]
    assert "No module named 'gguf'" in run.checks["gguf_export"]["detail"]
    assert_passed_without(run, "triton", "libtriton.so", ["triton_import", *KERNELS, "delta_net", "experts"])
    assert_passed_without(run, "four_bit", "libbitsandbytes.so", FOUR_BIT)
    assert run.facts["kernels"] == "reference"
    assert not run.facts["versions"].keys() & {"triton", "bitsandbytes"}


def test_features_that_raise_or_are_wrong_use_their_fallbacks(run_warm):
    run = run_warm("kernel_cannot_compile", "attention_gives_zeros", "bf16_raises", "four_bit_decodes_nan")
    assert_passed_without(run, "triton", "ptxas does not know this GPU", KERNELS[1:])
    assert_passed_without(run, "fused_attention", "is off by 1,", ["attention"])
    assert_passed_without(run, "bf16", "no bf16 product here", ["bf16"])
    assert_passed_without(run, "four_bit", "for one token is NaN", FOUR_BIT[1:])
    assert (run.facts["kernels"], run.facts["attention"]) == ("reference", "math")
    assert run.facts["dtype"] == ("fp32" if DEVICE == "cpu" else "fp16")


def test_a_wrong_delta_rule_switches_off_only_its_own_kernels(run_warm):
    run = run_warm("delta_rule_forgets_the_state", disabled={"four_bit": "not wanted"})
    assert_passed_without(run, "delta_net", "is off by", ["delta_net"])
    assert run.switched_off.keys() == {"delta_net"}


def test_a_wrong_grouped_matmul_switches_off_only_the_experts_kernels(run_warm):
    run = run_warm(
        "grouped_matmul_skips_an_expert", disabled={"four_bit": "not wanted", "delta_net": "nor this"}
    )
    assert_passed_without(run, "experts", "is NaN", ["experts"])
    assert run.switched_off.keys() == {"experts"}


def test_disabled_features_are_not_tried():
    disabled = {part: f"{part} crashed" for part in ("triton", "fused_attention", "bf16", "four_bit")}
    run = run_runtime("broken:triton", "broken:bitsandbytes", "attention_gives_zeros", disabled=disabled)
    assert run.outcome["passed"], run.outcome
    assert run.switched_off == {}
    assert {name: run.checks[name]["detail"] for name in set(run.with_status("skipped")) - ABSENT} == {
        **dict.fromkeys(["triton_import", *KERNELS, "delta_net", "experts"], "triton crashed"),
        **dict.fromkeys(FOUR_BIT, "four_bit crashed"),
        "attention": "fused_attention crashed",
        "bf16": "bf16 crashed",
    }


@pytest.mark.skipif(sys.platform == "win32", reason="no signals")
def test_a_feature_that_ruins_the_device_asks_for_a_new_process(run_warm):
    run = run_warm("kernel_ruins_the_device")
    assert run.status == -signal.SIGABRT
    assert run.of_kind("check_started")[-1]["feature"] == "triton"
    assert "illegal memory access" in run.switched_off["triton"]


@pytest.mark.parametrize("name", REAL_MODELS)
def test_a_real_model_passes(name):
    model = real_model(name)
    run = run_runtime(model=model)
    assert run.outcome["passed"], run.outcome
    assert set(run.with_status("skipped")) <= {"bf16", *ABSENT}
    assert run.facts["model"] == model
    assert len(run.facts["model_revision"] or "") == (40 if model == name else 0)
