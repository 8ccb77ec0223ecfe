"""Reads datasets from a loopback stand-in for the Hub, and prints the rows or the failure of each.

A process of its own, because the Hub's client takes its address from the environment as it is imported.
"""

import hashlib
import json
import os
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROOT, COMMIT = Path(sys.argv[1]), "1" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = re.match(
            r"(?:/api)?/datasets/org/([^/]+)/?([^/]*)/?[^/]*/?(.*)", unquote(urlsplit(self.path).path)
        )
        name, action, file = route.groups() if route else ("none", "", "")
        folder, error, body = ROOT / name, None, b""
        if not folder.is_dir():
            error = "GatedRepo" if name == "gated" else "RepoNotFound"
        elif action in ("", "revision"):
            body = json.dumps({"id": f"org/{name}", "sha": COMMIT}).encode()
        elif action == "resolve" and (folder / file).is_file():
            body = (folder / file).read_bytes()
        elif action in ("tree", "paths-info") and not file:
            files = [
                {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": COMMIT}
                for f in folder.iterdir()
            ]
            body = json.dumps(files if action == "tree" else []).encode()
        else:
            error = "EntryNotFound"
        self.send_response(404 if error else 200)
        headers = {
            "X-Repo-Commit": COMMIT,
            "ETag": hashlib.sha1(body).hexdigest(),
            "Content-Length": len(body),
        }
        for header, value in (headers | {"X-Error-Code": error or ""}).items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


def main():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.update(
        HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
        HF_HOME=str(ROOT / "home"),
        HF_HUB_OFFLINE="0",
        USE_TORCH="0",
    )
    import datasets

    from trainready_runtime.core.errors import Failure
    from trainready_runtime.core.settings import Settings
    from trainready_runtime.data.image_sources import ImageStore
    from trainready_runtime.data.reading import ReadOptions
    from trainready_runtime.data.records import BadRow
    from trainready_runtime.data.sources import read_sources

    # Both would contact other hosts.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.USE_PARQUET_EXPORT = False

    def with_image_width(part, record):
        if "image" not in record.content:
            return record
        try:
            return ImageStore(ROOT / "images", fetch=False).add(record.content["image"], part).width
        except BadRow as bad:
            return bad.problem

    for name in sys.argv[2:]:
        try:
            [rows] = read_sources([name], Settings(), ReadOptions(len, print), ROOT, lambda _: None)
            print(json.dumps([with_image_width(*each) for each in rows]))
        except Failure as failure:
            print(json.dumps(failure.cause))


main()
