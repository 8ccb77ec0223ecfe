"""A stand-in for search engines: a proxy on loopback that answers by itself and forwards nothing."""

import html
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

from ddgs import DDGS

from tests.support.indexes import private_authority

ANSWERING_HOST = "html.duckduckgo.com"
RESULT = '<div class="result__body"><h2>{}</h2><a href="{}">{}</a></div>'
PAGES = [
    ("LoRA &lt;b> explained", "https://example.org/lora", "LoRA trains two small matrices."),
    ("A trap", "javascript:alert(1)", "This one has no web address."),
    ("Low-rank adaptation in Köln", "https://docs.example.com/rank", "The rank sets their size."),
]


class Handler(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        if self.path != f"{ANSWERING_HOST}:443" or self.server.engine.is_down:
            return self.send_error(502)
        self.send_response(200)
        self.end_headers()
        with suppress(OSError), self.server.tls.wrap_socket(self.connection, server_side=True) as secure:
            Handler(secure, self.client_address, self.server)
        return None

    def do_GET(self):
        (query,) = parse_qs(urlsplit(self.path).query)["q"]
        self.server.engine.queries.append(query)
        results = "".join(RESULT.format(*map(html.escape, page)) for page in PAGES)
        body = f"<html><body>{results}</body></html>".encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def search_engine(folder):
    """Yields the `queries` that it got, the switch `is_down`, and the `variables` that send ddgs to it."""
    root, certificate = private_authority(folder, [f"DNS:{ANSWERING_HOST}"])
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        proxy = f"http://127.0.0.1:{server.server_port}"
        # A release of ddgs in which an engine ignores the proxy must fail here, before any search.
        engines = DDGS(proxy=proxy)._get_engines("text", "auto")
        assert {engine.http_client.client.proxy for engine in engines} == {proxy}

        variables = dict.fromkeys(("DDGS_PROXY", "HTTPS_PROXY", "https_proxy"), proxy)
        variables |= {"NO_PROXY": "", "no_proxy": "", "SSL_CERT_FILE": str(root)}
        server.engine = SimpleNamespace(queries=[], is_down=False, variables=variables)
        server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.tls.load_cert_chain(certificate)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server.engine
        finally:
            server.shutdown()
