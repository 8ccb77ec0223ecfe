"""The Python tool, in the real sandbox."""

import psutil
import pytest

from trainready.studio import python_sandbox
from trainready.studio.tool import Cancelled


def run(code):
    return python_sandbox.TOOL.run({"code": code}, lambda: False)


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        ("import math\nprint(f'{math.sqrt(7921):.1f}')", "89.0"),
        ("def double(x):\r\n    return 2 * x\r\n\r\ndouble(2**70)  # large\r\n", str(2**71)),
        ("word = 'größe'; word[::-1]", "'eßörg'"),
        ("print('first')\n(1 +\n 2), 4", "first\n(3, 4)"),
        ("import re\nre.findall('\\d', 'a1')", "['1']"),
        ("result = 5", "The code printed nothing. Use print() to see a value."),
    ],
)
def test_what_is_printed_and_the_last_value_come_back(code, printed):
    assert run(code) == (True, printed, ())


@pytest.mark.parametrize(
    ("code", "parts"),
    [
        ("print('so far')\n1 / 0", ["so far", "line 2", "ZeroDivisionError"]),
        ("print(", ["SyntaxError"]),
        ("import numpy", ["No module named 'numpy'", "Use plain Python"]),
        ("text = 'x' * 2**29", ["MemoryError", "The limit is 256 MiB."]),
        ("import time\ntime.sleep(60)", ["TimeoutError", "The limit is"]),
        ("while True:\n    try:\n        while True: pass\n    except BaseException: pass", ["The limit is"]),
        (5, ["`code` must be a string"]),
    ],
)
def test_a_failure_names_its_cause(code, parts, monkeypatch):
    if "The limit is" in parts:
        monkeypatch.setattr(python_sandbox, "MAX_SECONDS", 0.2)
    succeeded, text, _ = run(code)
    assert (succeeded, [part for part in parts if part not in text]) == (False, []), text


def test_a_traceback_quotes_the_code_as_it_was_written():
    assert run("x = 0\nprint(1 / x)").text.splitlines()[2:4] == ["    print(1 / x)", "          ~~~~~"]


def test_a_long_output_is_cut_and_its_error_kept():
    text = run("for i in range(20_000): print(i)\nraise ValueError('the end')").text
    assert (text[:4], "[cut]" in text, text[-19:]) == ("0\n1\n", True, "ValueError: the end")
    assert len(text) < python_sandbox.MAX_RESULT_LENGTH


def test_files_variables_and_the_network_are_out_of_reach(tmp_path, monkeypatch):
    (file := tmp_path / "diary").write_text("private")
    monkeypatch.setenv("DIARY", "private")
    monkeypatch.chdir(tmp_path)
    refusals = {
        f"open({str(file)!r}).read()": "PermissionError",
        "open('diary', 'w').write('gone')": "PermissionError",
        f"import os\nos.listdir({str(tmp_path)!r})": "PermissionError",
        "import pathlib\npathlib.Path('diary').unlink()": "PermissionError",
        "import os\nos.getenv('DIARY')": "not supported",
        "import socket": "ModuleNotFoundError",
        "import urllib.request": "ModuleNotFoundError",
        "import subprocess": "ModuleNotFoundError",
    }
    for code, refusal in refusals.items():
        succeeded, text, _ = run(code)
        assert (succeeded, refusal in text, "private" in text) == (False, True, False), text
    assert file.read_text() == "private"


def test_each_call_starts_afresh():
    run("kept = 1")
    assert "NameError" in run("kept").text


def test_stopping_ends_the_sandbox(monkeypatch):
    monkeypatch.setattr(python_sandbox, "MAX_SECONDS", 3600)
    with pytest.raises(Cancelled):
        python_sandbox.run("while True: pass", lambda: True)
    workers = [child for child in psutil.Process().children() if child.name().startswith("monty")]
    assert [worker for worker in workers if worker.status() != psutil.STATUS_ZOMBIE] == []
