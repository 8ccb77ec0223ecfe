"""A proxy that asks for a login: the hint names the variable that is in effect."""

import os

import pytest

from trainready.packages.sources.network import unreachable


@pytest.mark.parametrize(
    ("variables", "scheme", "hint"),
    [
        ({"HTTPS_PROXY": "proxy:3128"}, "https", "login in HTTPS_PROXY,"),
        ({"HTTPS_PROXY": "proxy:3128", "https_proxy": "proxy:3128"}, "https", "login in https_proxy,"),
        ({"HTTPS_PROXY": "proxy:3128", "http_proxy": "proxy:3128"}, "http", "login in http_proxy,"),
        ({"all_proxy": "proxy:3128"}, "https", "login in all_proxy,"),
        ({"https_proxy": "http://bob:secret@proxy:3128"}, "https", "refused the login in https_proxy"),
        ({}, "https", "pip's `proxy` setting"),
    ],
)
def test_the_hint_leads_to_the_setting_that_is_used(monkeypatch, variables, scheme, hint):
    monkeypatch.setattr(os, "environ", variables)
    error = unreachable(f"{scheme}://index.invalid/simple", 407)
    assert hint in error.hint
    assert "secret" not in error.hint
