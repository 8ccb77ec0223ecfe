import os

import pytest

from trainready.core.errors import BadInput
from trainready.packages.sources.network import open_client
from trainready.packages.sources.settings import IndexSettings, Source, read_settings


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(pip=None, uv="", **env):
        (tmp_path / "pip.conf").write_text(pip or "")
        (tmp_path / "uv.toml").write_text(uv)
        named = {"PIP_CONFIG_FILE": "pip.conf" if pip else os.devnull, "UV_CONFIG_FILE": "uv.toml"}
        return read_settings(named | env)

    return read


def test_pips_variables_outrank_its_install_section_and_that_its_global_one(read):
    pip = """[global]
index-url = https://global.test
extra_index_url =
    https://a.test
    https://b.test
proxy = proxy.test:3128
[install]
index-url = https://install.test
"""
    settings = read(pip)
    assert settings.user_sources == [Source(f"https://{name}.test") for name in ("a", "b", "install")]
    assert settings.proxy == "http://proxy.test:3128"
    assert read(pip, PIP_INDEX_URL="https://variable.test").default_index == "https://variable.test"
    assert read(pip, PIP_NO_INDEX="Yes").user_sources == []


def test_uvs_indexes_keep_their_kinds_and_logins(read, tmp_path):
    uv = """index = [
        { name = "my.own", url = "https://own.test", default = true },
        { url = "https://explicit.test", explicit = true },
        { url = "wheels", format = "flat" },
        { url = "https://extra.test" },
    ]"""
    login = {"UV_INDEX_MY_OWN_USERNAME": "me", "UV_INDEX_MY_OWN_PASSWORD": "a/b c"}
    assert read(
        uv=uv, UV_INDEX="a=https://a.test/?b=c", PIP_INDEX_URL="https://pip.test", **login
    ) == IndexSettings(
        default_index="https://me:a%2Fb%20c@own.test",
        extra_indexes=("https://a.test/?b=c", "https://extra.test"),
        wheelhouses=((tmp_path / "wheels").as_uri(),),
    )


@pytest.mark.linux
def test_the_users_uv_toml_counts_and_a_projects_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "uv").mkdir()
    (tmp_path / "uv/uv.toml").write_text('extra-index-url = ["https://user.test"]')
    (tmp_path / "uv.toml").write_text('extra-index-url = ["https://project.test"]')
    env = {"PIP_CONFIG_FILE": os.devnull, "XDG_CONFIG_HOME": str(tmp_path)}
    assert {"https://user.test", "https://project.test"} & {*read_settings(env).extra_indexes} == {
        "https://user.test"
    }
    assert read_settings(env | {"UV_NO_CONFIG": "1"}) == IndexSettings()


def test_paths_become_absolute_and_may_hold_spaces(read, tmp_path):
    (folder := tmp_path / "my, wheels").mkdir()
    settings = read(PIP_FIND_LINKS=folder.name, TRAINREADY_MIRROR=f"{folder}/", PIP_CERT="root.pem")
    assert (settings.wheelhouses, settings.certificates) == ((folder.as_uri(),), str(tmp_path / "root.pem"))
    assert settings.mirrored("https://vendor.test/whl") == f"{folder.as_uri()}/vendor.test/whl"


@pytest.mark.parametrize("file", ["pip", "uv"])
def test_a_broken_file_is_named_without_its_words(read, file):
    with pytest.raises(BadInput, match=f"cannot read the settings in {file}") as failure:
        read(**{file: "index-url = https://me:secret@own.test"})
    assert "secret" not in failure.value.message


@pytest.mark.parametrize("url", ["https://me:secret/1@own.test", "https://me:secret#1@own.test"])
def test_a_password_that_breaks_its_url_is_not_quoted(url):
    with pytest.raises(BadInput, match="not a valid URL") as failure:
        open_client(IndexSettings(default_index=url))
    assert "secret" not in failure.value.message
