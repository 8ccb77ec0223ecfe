from tests.runtime.conftest import one_thread, tiny_model  # noqa: F401
