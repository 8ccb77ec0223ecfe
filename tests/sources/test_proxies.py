"""Proxy variables as desktops and companies set them. Loopback servers stand for every host."""

import os
import sys

import httpx
import httpx2
import pytest

from ci.loopback import serve
from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.packages.sources.network import open_client
from trainready.packages.sources.settings import IndexSettings
from trainready.packages.sources.uv import Uv
from trainready_runtime.core import proxies

HARMLESS = [
    {"all_proxy": "socks://PROXY/"},
    {"ALL_PROXY": "socks4://PROXY"},
    {"all_proxy": "http://PROXY:x"},
    {"no_proxy": "localhost,.corp.example,10.0.0.0/8,fd00::/8"},
    {"NO_PROXY": "[::1], [fd00::1]:8080,fe80::/10,"},
    {"http_proxy": " PROXY "},
]


@pytest.fixture
def network(tmp_path, monkeypatch):
    """Sets variables over an HTTP proxy's. Returns a URL whose answer tells which way the request took."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    (tmp_path / "way").write_text("direct")
    with serve(tmp_path) as host, serve(tmp_path, proxy=True) as proxy:
        (folder := tmp_path / host.url.removeprefix("http://")).mkdir()
        (folder / "way").write_text("proxy")

        def configure(variables):
            for name, value in ({"http_proxy": proxy.url, "https_proxy": proxy.url} | variables).items():
                monkeypatch.setenv(name, value.replace("PROXY", proxy.url.removeprefix("http://")))
            return f"{host.url}/way"

        yield configure


@pytest.mark.parametrize("variables", HARMLESS)
def test_the_manager_uses_the_http_proxy_whatever_stands_beside_it(network, variables):
    url = network(variables)
    assert open_client(IndexSettings()).get(url).text == "proxy"


@pytest.mark.parametrize("client", [httpx, httpx2])
@pytest.mark.parametrize("variables", HARMLESS)
def test_so_does_the_hubs_client_in_an_environment_without_socks(network, variables, client, monkeypatch):
    url = network(variables)
    monkeypatch.setitem(sys.modules, "socksio", None)
    proxies.mend_environment()
    assert client.get(url).text == "proxy"


@pytest.mark.parametrize("no_proxy", ["fd00::/8,127.0.0.0/8", "a.example, 127.0.0.1", "a.example,*"])
def test_an_exempt_host_is_asked_directly_even_beside_a_broken_proxy(network, no_proxy):
    url = network({"http_proxy": "ftp://PROXY", "no_proxy": no_proxy})
    assert open_client(IndexSettings()).get(url).text == "direct"


@pytest.mark.parametrize("value", ["http://me:secret/1@PROXY", "socks4://me:secret@PROXY", "http://"])
def test_a_proxy_that_is_needed_and_unusable_is_named(network, value):
    url = network({"http_proxy": value})
    with pytest.raises(BadInput, match=r"(?i)^http_proxy ") as failure:
        open_client(IndexSettings()).get(url)
    assert "secret" not in failure.value.message
    assert proxies.first_unusable(os.environ) == failure.value.message


@pytest.mark.linux
def test_uv_gets_the_proxies_that_the_manager_takes(network, tmp_path):
    network({"HTTPS_PROXY": "http://stale.example", "all_proxy": "socks://PROXY"})
    env = Uv(Home(tmp_path), IndexSettings(), Reporter()).env
    assert env["HTTPS_PROXY"] == env["https_proxy"] != "http://stale.example"
    assert env["ALL_PROXY"] == env["HTTPS_PROXY"].replace("http:", "socks5h:")


@pytest.mark.slow
@pytest.mark.linux
def test_train_reaches_the_hub_past_gnomes_variables_or_names_the_one_at_fault(installed, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n')
    train = ["train", "--model", "some/model", "--data", "rows.jsonl", "--dry-run"]
    installed.env = {
        name: value for name, value in installed.env.items() if not name.lower().endswith("_proxy")
    }
    with serve(tmp_path, proxy=True, missing_status=404) as proxy:
        address = proxy.url.removeprefix("http://")
        installed.env |= {"HF_ENDPOINT": proxy.url, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        installed.env |= {"http_proxy": proxy.url, "https_proxy": proxy.url, "no_proxy": "fd00::/8"}
        assert "HTTP 404" in installed.run(*train, status=2, all_proxy=f"socks://{address}").stderr
        assert any(url.startswith(f"{proxy.url}/api/models/some/model") for _, url, _ in proxy.requests)
        said = installed.run(*train, status=2, http_proxy=f"socks4://{address}").stderr
        assert "http_proxy names a kind of proxy other than" in said
