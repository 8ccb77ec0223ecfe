"""Only a closed pipe of our own ends a command in silence. Other calls fail with the same error numbers."""

import errno
import os
import signal
import subprocess

import pytest

from tests.support.cli import COMMAND
from trainready.cli import guarded


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EPIPE])
def test_the_same_error_from_another_call_is_reported(code, capfd, monkeypatch):
    def command():
        raise OSError(code, "The request is not supported")

    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert guarded(command) == 1
    assert "error: The request is not supported\n" in capfd.readouterr().err


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_has_left_ends_the_command_in_silence(user, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [*COMMAND, "list", "--json"],
        env=user.env | {"PYTHONUNBUFFERED": unbuffered},
        stdout=writer,
        stderr=subprocess.PIPE,
        check=False,
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
