import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainready.core.errors import Unreachable
from trainready.core.reporter import redact
from trainready.packages.sources.listing import Listings, files_on_page
from trainready.packages.sources.network import open_client
from trainready.packages.sources.settings import IndexSettings, Source

INDEX = Source("https://vendor.test/whl/cu130")
WHEEL = "torch-2.14.1%2Bcu130-cp312-cp312-manylinux_2_28_x86_64.whl"


def listings(**settings):
    return Listings(open_client(IndexSettings(**settings)), IndexSettings(**settings))


def test_links_are_relative_or_absolute_with_or_without_a_hash(httpx_mock):
    page = f"""<a href="../{WHEEL}#sha256=ABC" data-core-metadata="sha256=1">a</a>
        <a href="https://files.test/{WHEEL.replace("312", "311")}">b</a>
        <a href="{WHEEL.replace("312", "310")}" data-yanked="">c</a>
        <a href="{WHEEL.replace("14.1", "14.0")}">d</a> <a href="file:///etc/{WHEEL}">e</a> <a>f</a>"""
    httpx_mock.add_response(url=f"{INDEX.url}/torch/", html=page)
    files = listings().files(INDEX, "Torch", "2.14.1+cu130")
    assert [
        (file.url.removesuffix(file.url.rpartition("/")[2]), file.sha256, file.has_metadata) for file in files
    ] == [
        (f"{INDEX.url}/", "abc", True),
        ("https://files.test/", None, False),
    ]


@pytest.mark.parametrize("status", [403, 404])
def test_a_missing_name_is_no_failure(httpx_mock, status):
    httpx_mock.add_response(status_code=status)
    assert listings().files(INDEX, "torch") == []


def test_a_server_that_failed_is_not_asked_again(httpx_mock):
    httpx_mock.add_exception(httpx.ConnectError("certificate verify failed"))
    reader = listings()
    for name in ("torch", "triton"):
        with pytest.raises(Unreachable, match=r"cannot reach vendor\.test") as failure:
            reader.files(INDEX, name)
    assert "SSL_CERT_FILE" in failure.value.hint
    assert len(httpx_mock.get_requests()) == 1


def test_a_mirrored_page_that_links_to_the_vendor_stays_on_the_mirror(httpx_mock):
    httpx_mock.add_response(html=f'<a href="https://files.test/whl/{WHEEL}">a</a>')
    reader = listings(mirror="https://me:secret@mirror.test/m")
    (file,) = reader.files(Source(reader.settings.mirrored(INDEX.url)), "torch")
    assert file.url == f"https://mirror.test/m/files.test/whl/{WHEEL}"


def test_a_login_goes_to_its_own_server_only(httpx_mock):
    httpx_mock.add_response(is_reusable=True)
    reader = listings(extra_indexes=("https://me:s%40cret@mine.test/simple",))
    for source in (*reader.settings.user_sources, INDEX):
        reader.files(source, "torch")
    assert [request.headers.get("Authorization") for request in httpx_mock.get_requests()] == [
        "Basic bWU6c0BjcmV0",
        None,
    ]


def test_credentials_are_redacted():
    text = "GET https://me:p@ss@host/x.whl?X-Amz-Signature=abc failed; see https://token@host/"
    assert redact(text) == "GET https://host/x.whl failed; see https://host/"


@given(
    st.lists(
        st.sampled_from(["../", "%2F", "%5C", "..", "/", "\\", "[", "#", "?", "//", "a-1-py3-none-any.whl"])
    )
)
def test_no_link_names_a_file_outside_the_wheelhouse(pieces):
    page = f'<a href="{"".join(pieces)}">a</a><a href="x%2F..%2Fa-1-py3-none-any.whl">b</a>'
    names = [file.filename for file in files_on_page(page, f"{INDEX.url}/a/")]
    assert names[-1] == "a-1-py3-none-any.whl"
    assert not any("/" in name or "\\" in name or name == ".." for name in names)


def test_one_failing_index_does_not_condemn_its_neighbour_on_that_server(httpx_mock):
    httpx_mock.add_response(url="https://vendor.test/private/torch/", status_code=401)
    httpx_mock.add_response(url=f"{INDEX.url}/torch/", html=f'<a href="{WHEEL}">a</a>')
    reader, private = listings(), Source("https://me:wrong@vendor.test/private")
    assert reader.offered(private, "torch") == []
    assert "login" in reader.failure_of(private.url).hint
    assert len(reader.files(INDEX, "torch")) == 1


def test_a_mirror_that_has_moved_is_followed(httpx_mock):
    moved = "https://new.test/vendor.test/whl/cu130/torch/"
    httpx_mock.add_response(status_code=301, headers={"Location": moved})
    httpx_mock.add_response(url=moved, html=f'<a href="{WHEEL}">a</a>')
    reader = listings(mirror="https://old.test")
    (file,) = reader.files(Source(reader.settings.mirrored(INDEX.url)), "torch")
    assert file.url == moved + WHEEL
