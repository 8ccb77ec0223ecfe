"""A loopback stand-in for the Hub's models: the search, and each model's `config.json`."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

COMMIT = "1" * 40


@dataclass
class Model:
    config: dict
    downloads: int
    task: str = "text-generation"
    gated: bool = False


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        if url.path == "/api/models":
            return self.search({name: values[0] for name, values in parse_qs(url.query).items()})
        name, action = re.match(r"(?:/api/models)?/([^/]*/?[^/]*)/?([^/]*)", url.path).groups()
        if not (model := self.server.models.get(name)):
            return self.answer({}, 401, "RepoNotFound")
        # As on the Hub, anyone may list a gated model's files.
        if action == "tree":
            size = len(json.dumps(model.config))
            return self.answer([{"type": "file", "path": "config.json", "size": size, "oid": COMMIT}])
        if action != "resolve":
            return self.answer({"id": name, "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]})
        return self.answer({}, 401, "GatedRepo") if model.gated else self.answer(model.config)

    do_HEAD = do_GET

    def search(self, query):
        if query["search"] == "outage":
            return self.answer({}, 403)
        found = [
            {"id": name, "downloads": model.downloads, "gated": model.gated and "manual"}
            for name, model in self.server.models.items()
            if query["search"] in name and query["pipeline_tag"] == model.task
        ]
        return self.answer(found)

    def answer(self, value, status=200, error=""):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@contextmanager
def hub_with(models):
    """Serves the models, and yields the address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.models = models
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
