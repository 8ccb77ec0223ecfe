import pytest
import torch

from tests.kernels.mode import EMULATED_GPU, INTERPRETED
from tests.support.triton_mode import DEVICE, HAS_TRITON, choose_triton_mode
from trainready_kernels import reference_operations, triton_operations


@pytest.fixture
def kernels(monkeypatch):
    if not HAS_TRITON:
        pytest.skip("Triton is not installed")
    if not EMULATED_GPU:
        choose_triton_mode(monkeypatch)
    return triton_operations()


@pytest.fixture(params=["triton", "reference"])
def operations(request):
    return request.getfixturevalue("kernels") if request.param == "triton" else reference_operations()


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(params=["own tiles", "Hopper's tiles"] if INTERPRETED else ["own tiles"])
def attention_tiles(request, kernels, monkeypatch):
    """The interpreter can also run the tiles of the largest GPUs."""
    if request.param != "own tiles":
        for module in "score_gradient", "window_gradient":
            monkeypatch.setattr(f"trainready_kernels.{module}.shared_memory_bytes", lambda _: 2**20)


@pytest.fixture(autouse=True)
def seeded_on_the_device():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield


def pytest_collection_modifyitems(config, items):
    """The emulator gets the tests that can launch a kernel. Of those that run in each dtype it gets bf16."""
    if not EMULATED_GPU:
        return
    unwanted = {"reference", "plain"}
    if not config.getoption("all_dtypes"):
        unwanted |= {"float16", "float32"}  # they would nearly double the time

    def is_wanted(item):
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        names = {str(value).removeprefix("torch.") for value in parameters}
        return {"kernels", "operations", "products"} & set(item.fixturenames) and not names & unwanted

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
