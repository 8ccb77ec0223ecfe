import sys
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest

from tests.data.tiny import learnt, shown
from trainready_runtime.core.errors import Failure

HEADER = ["prompt", "completion"]


@pytest.fixture
def save(tmp_path):
    def save(sheets, change=None):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        if change:
            change(book)
        book.save(tmp_path / "d.XLSX")
        return tmp_path / "d.XLSX"

    return save


def test_every_visible_sheet_with_rows_is_read(load, refused, save):
    sheets = {
        "Notes": [["About this file"], ["by", "us"]],
        "May": [[], [None, "Our data"], [], [None, *HEADER], [None, "q", "a"], [], [None, "q", "b"]],
        "Empty": [],
        "June": [["Question", "Answer"], ["q", "c"]],
        "Old": [HEADER, ["q", "old"]],
    }
    path = save(sheets, lambda book: setattr(book["Old"], "sheet_state", "hidden"))
    corpus = load(path)
    assert learnt(corpus) == ["a<|e|>", "b<|e|>", "c<|e|>"]
    assert corpus.samples(2)[1]["where"] == "d.XLSX, sheet `May`, row 7"
    assert corpus.notices == [
        "d.XLSX, sheet `May`: 1 line above the header skipped, starting `Our data`",
        "d.XLSX, sheet `Old` was skipped, because it is hidden",
        "d.XLSX, sheet `Notes`, row 2: the columns `by`, `us` match no known row format, "
        "so that sheet was skipped",
    ]
    assert learnt(load(path, subset="Old")) == ["old<|e|>"]
    assert "match no known row format | name them with" in refused(path, subset="Notes")
    assert refused(path, subset="July").startswith("d.XLSX has no sheet `July`")


def test_sheets_may_be_splits(load, save):
    path = save({"Train": [HEADER, ["q", "a"]], "Test": [HEADER, ["q", "b"]]})
    assert (learnt(load(path)), learnt(load(path, split="test"))) == (["a<|e|>"], ["b<|e|>"])


def test_cells_are_read_as_they_are_shown(load, save):
    day = date(2024, 1, 2)
    cells = [
        (42, "General", "42"), (0.1 + 0.2, "General", "0.3"), (1e-7, "General", "0.0000001"),
        (4006381333931, "General", "4006381333931"), (True, "General", "TRUE"), ("007", "@", "007"),
        (7, "000", "007"), (1.5, "0.00", "1.50"), (2.5, "0", "3"), (0.155, "0.0%", "15.5%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"), (-5, "#,##0;(#,##0)", "(5)"),
        (3, "#,##0.00\\ [$€-407]", "3.00 €"), (1500, "0.00E+00", "1500"),
        (day, "yyyy-mm-dd", "2024-01-02"), (day, "mm-dd-yy", "2024-01-02"), (day, "dd/mm/yyyy", "02/01/2024"),
        (day, "mmmm d, yyyy", "January 2, 2024"), (time(14, 5), "h:mm AM/PM", "2:05 PM"),
        (datetime.combine(day, time(13, 4)), "yyyy-mm-dd hh:mm", "2024-01-02 13:04"),
        (timedelta(hours=26), "[h]:mm:ss", "26:00:00"),
    ]  # fmt: skip

    def set_formats(book):
        for row, (_, code, _) in enumerate(cells, 2):
            book["S"].cell(row, 2).number_format = code

    path = save({"S": [HEADER, *(["q", value] for value, _, _ in cells)]}, set_formats)
    assert learnt(load(path)) == [f"{text}<|e|>" for _, _, text in cells]


def test_a_merged_cell_belongs_to_each_of_its_rows(load, save):
    path = save({"S": [HEADER, ["q", "a"], ["r"]]}, lambda book: book["S"].merge_cells("B2:B3"))
    assert shown(load(path)) == shown(load("prompt,completion\nq,a\nr,a\n", "d.csv"))


def test_an_environment_without_the_reader_says_how_to_add_it(load, save, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(Failure) as caught:
        load(save({"S": [HEADER]}))
    assert caught.value.hint == "trainready add python-calamine"
