"""`trainready studio` in a process of its own, and a client that has its token."""

import json
import re
import time
from contextlib import contextmanager

import httpx

from trainready.core.home import Home

TIMEOUT_SECONDS = 240


class Studio:
    def __init__(self, user, child):
        self.user, self.child, self.work = user, child, user.folder / "work"
        line = child.stdout.readline()
        assert line, child.stderr.read()
        self.address, self.url, self.token = re.search(r"((http://\S+)/\?token=(\w+))", line).groups()
        self.stranger = httpx.Client(
            base_url=self.url, trust_env=False, verify=False, timeout=TIMEOUT_SECONDS
        )

    def send(self, method, path, headers=(), **options):
        headers = {"Authorization": f"Bearer {self.token}", **dict(headers)}
        return self.stranger.request(method, f"/api/{path}", headers=headers, **options)

    def get(self, path, /, status=200, **query):
        return _answer(self.send("GET", path, params=query), status)

    def post(self, path, /, status=200, **body):
        return _answer(self.send("POST", path, content=json.dumps(body)), status)

    def upload(self, name, content, status=200):
        return _answer(self.send("POST", "upload", params={"name": name}, content=content), status)


def _answer(response, status):
    assert response.status_code == status, response.text
    return response.json() if status == 200 else response.json()["error"]


@contextmanager
def started(user, *arguments, **variables):
    if user.home.exists():  # one that a fixture has put together
        Home(user.home).marker.touch()
    with user.start("studio", "--no-browser", "--port", 0, *arguments, **variables) as child:
        try:
            studio = Studio(user, child)
            with studio.stranger:
                yield studio
        finally:
            child.terminate()
            said = child.communicate(timeout=60)[1]
        assert "Traceback" not in said, said


def until(ask, holds=bool):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not holds(value := ask()):
        assert time.monotonic() < deadline, value
        time.sleep(0.03)
    return value


def second_click(locator):
    """Clicks as the second half of a double click does, whose first half has changed the button."""
    locator.hover()
    locator.page.mouse.down(click_count=2)
    locator.page.mouse.up(click_count=2)
