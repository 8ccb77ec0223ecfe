import pytest
import torch

from tests.runtime.jobs import Place, save_tiny_model


@pytest.fixture(autouse=True)
def one_thread():
    """Uses one thread.

    Tiny matmuls gain nothing from more, which would spin on another test worker's core.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """By default cuDNN rounds an fp32 convolution's inputs to TF32, and the references run on the CPU."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def place(tmp_path, tiny_model):
    return Place(tmp_path, tiny_model)
