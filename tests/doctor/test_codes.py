from ci.finding_codes import PAGE, with_fresh_table
from tests.support.cli import REPOSITORY
from trainready.core.findings import CODES


def test_the_manual_lists_every_code():
    page = PAGE.read_text(encoding="utf-8")
    assert page == with_fresh_table(page), "run `python ci/finding_codes.py`"


def test_every_code_is_used():
    modules = [path for path in (REPOSITORY / "src/trainready").rglob("*.py") if path.name != "findings.py"]
    source = "".join(path.read_text(encoding="utf-8") for path in modules)
    assert [code for code in CODES if f'"{code}"' not in source] == []
