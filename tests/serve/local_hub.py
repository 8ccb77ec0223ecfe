"""Points `huggingface_hub` at a loopback server."""

from contextlib import contextmanager

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import _http

from trainready.packages import hub


@contextmanager
def pointed_at(port, folder, monkeypatch):
    """Sets the library's constants, since it reads its environment variables only when it is imported."""
    url = f"http://127.0.0.1:{port}"
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(folder / "hf/hub"),
        "HF_TOKEN_PATH": str(folder / "hf/token"),
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    hub._configure_library.cache_clear()
    try:
        yield
    finally:
        huggingface_hub.set_client_factory(_http.default_client_factory)
