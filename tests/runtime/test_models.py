"""Models that cannot be used, from folders and from a Hub of our own on the loopback address."""

import http.server
import json
import threading

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load, save_file

from trainready_kernels import reference_operations
from trainready_runtime.core.devices import Compute
from trainready_runtime.core.errors import Failure
from trainready_runtime.models import hub
from trainready_runtime.verify import fine_tune
from trainready_runtime.verify.grading import Skip
from trainready_runtime.verify.smoke_model import SmokeModel, real_model, tiny_llama


def refusal(name):
    with pytest.raises(Failure) as caught:
        real_model(str(name), print)
    assert caught.value.hint
    return caught.value


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (None, "has no `config.json`"),
        ("{", "cannot be read"),
        ({"model_type": "llama", "hidden_size": "wide"}, "cannot be loaded"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}, "needs code of its own"),
        ({"model_type": "vit"}, "causal language model"),
        ({"model_type": "llama", "quantization_config": {"load_in_4bit": True}}, "already quantised"),
        ({"model_type": "llama"}, "tokenizer"),
        ({"model_type": "gpt2"}, "tokenizer"),
    ],
)
def test_a_folder_that_holds_no_usable_model(tmp_path, config, words):
    if config:
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    failure = refusal(tmp_path)
    assert failure.blame == "input"
    assert words in failure.cause


@pytest.fixture
def own_hub(tmp_path, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if "unlisted" in self.path:
                self.send_response(404 if "/tree/" in self.path else 200)
                self.end_headers()
                self.wfile.write(json.dumps({"id": "some/unlisted", "sha": "a" * 40}).encode())
                return
            status, code = (403, "GatedRepo") if "gated" in self.path else (404, "RepoNotFound")
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    place = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path, "token": False}
    monkeypatch.setattr(hub, "snapshot_download", lambda *a, **k: snapshot_download(*a, **k, **place))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "words", "hint"),
    [
        ("some/gated", "is gated", "hf auth login"),
        ("some/typo", "does not have it", "check the name"),
        ("./no/such/folder", "neither a folder nor a Hub name", "give a folder"),
    ],
)
def test_a_name_that_the_hub_does_not_serve(own_hub, name, words, hint):
    failure = refusal(name)
    assert failure.blame == "input"
    assert words in failure.cause
    assert hint in failure.hint


def test_a_mirror_that_lists_no_files_does_not_blame_the_name(own_hub):
    failure = refusal("some/unlisted")
    assert failure.blame == "machine"
    assert "does not list its files" in failure.cause
    assert "'some/unlisted'" in failure.hint and failure.hint.endswith("`--model unlisted`")


def test_an_unreachable_hub_is_the_machines_fault(own_hub):
    own_hub.shutdown()
    own_hub.server_close()
    failure = refusal("some/model")
    assert failure.blame == "machine"
    assert "could not be downloaded" in failure.cause


def test_progress_is_reported_only_when_bytes_arrive():
    messages = []
    bar = hub._reporting_bar("some/model", messages.append)
    bar(unit="it").update(1)
    bar(unit="B").update(0)
    bar(unit="B").update(2_500_000)
    assert messages == ["downloading some/model: 2.5 MB"]


@pytest.fixture
def users_model(tmp_path):
    subject = SmokeModel(
        hub.ModelFiles("mine", tmp_path, None), tiny_llama(tmp_path).rows, learning_rate=1e-3
    )
    compute = Compute(torch.device("cpu"), torch.float32, fused_attention=True)
    return fine_tune.FineTune(subject, compute, reference_operations(), events=None)


def test_weights_that_are_cut_short_are_bad_input(users_model, tmp_path):
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(Failure, match="`mine` cannot be loaded") as caught:
        users_model.check_gradients()
    assert caught.value.blame == "input"


def test_missing_weights_are_not_made_up(users_model, tmp_path):
    weights = load((tmp_path / "model.safetensors").read_bytes())
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(Failure, match=r"lack 1 of its weights, such as `model\.norm\.weight`") as caught:
        users_model.check_gradients()
    assert caught.value.blame == "input"


def test_what_does_not_fit_in_memory_is_not_loaded(users_model, monkeypatch):
    monkeypatch.setattr(fine_tune, "free_host_memory_bytes", lambda: 1000)
    with pytest.raises(Skip, match="the fp32 reference needs"):
        users_model.check_gradients()
    with pytest.raises(Failure, match="the model needs") as caught:
        users_model.check_placement()
    assert caught.value.blame == "machine"
