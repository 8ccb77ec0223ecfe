import pytest

pytest.importorskip("torch")

from ci import models_page


def test_the_table_of_supported_models_is_current():
    page = models_page.PAGE.read_text(encoding="utf-8")
    assert page == models_page.render(), "run `python -m ci.models_page`"
