from ci.finding_codes import PAGE, with_fresh_table


def test_the_manual_lists_every_code():
    page = PAGE.read_text(encoding="utf-8")
    assert page == with_fresh_table(page), "run `python ci/finding_codes.py`"
