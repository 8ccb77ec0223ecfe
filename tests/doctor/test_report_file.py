"""`doctor --report FILE` replaces an earlier report, and anything else only with consent."""

from pathlib import Path

SNAPSHOT = Path(__file__).parents[1] / "stored/format-1/snapshot.json"


def test_a_report_does_not_replace_the_users_file_unasked(user):
    file = user.folder / "notes.txt"
    file.write_text("mine")
    words = ("doctor", "--machine", SNAPSHOT, "--report", file)
    assert "notes.txt is not a trainready report" in user.run(*words, status=2).stderr
    assert file.read_text() == "mine"

    assert "Wrote" in user.run(*words, "--yes").stderr
    assert "Wrote" in user.run(*words).stderr
