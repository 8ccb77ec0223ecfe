"""The manager and install.sh each refuse a bad bundle, and change nothing."""

import hashlib
import io
import stat
import tarfile
import zipfile

import pytest

from tests.bundle.parts import files_in, write_sums
from tests.support import indexes
from tests.support.cli import COMMAND, REPOSITORY
from trainready.bundle import archives
from trainready.bundle.layout import Label
from trainready.core import archives as extraction
from trainready.core import documents
from trainready.core.errors import BadInput
from trainready.packages.lock import lockfile
from trainready.packages.sources.files import File

pytestmark = [pytest.mark.slow, pytest.mark.linux]

TORCH = "wheels/torch-2.13.0+cpu-py3-none-any.whl"


@pytest.fixture(
    params=[[*COMMAND, "install"], ["dash", str(REPOSITORY / "install.sh")]], ids=["manager", "script"]
)
def refusal(request, user):
    def refuse(path, status):
        before = set(user.folder.rglob("*"))
        said = user.run("--backend", "cpu", "--from", path, command=request.param, status=status).stderr
        assert set(user.folder.rglob("*")) == before
        return said

    return refuse


@pytest.fixture
def folder(user):
    folder = user.folder / "a bündle"
    wheel = indexes.torch("2.13.0+cpu").write(folder / "wheels")
    indexes.Package("trainready", "1").write(folder / "wheels")
    (folder / "bin").mkdir()
    (folder / "bin/uv").touch()
    file = File("torch", "2.13.0+cpu", wheel.as_uri(), hashlib.sha256(wheel.read_bytes()).hexdigest())
    (folder / "pylock.toml").write_text(lockfile.dumps(lockfile.Lock("3.12", (file,)), "wheels"))
    about = {"created": "", "trainready": "1", "platform": "linux-x86_64", "gpus": (), "python": "3.12"}
    label = Label(**about, build="cpu", backend="cpu", torch_version=file.version, python_included=False)
    documents.write(folder / "bundle.json", label)
    write_sums(folder)
    return folder


@pytest.mark.parametrize("name", [TORCH, "bin/uv", "bundle.json"])
def test_a_damaged_or_missing_file_is_named(refusal, folder, name):
    (folder / name).write_text("other")
    assert f"{name} is damaged" in refusal(folder, 1)
    archives.pack(files_in(folder), packed := folder.with_name("packed.tar.gz"))
    assert f"{name} is damaged" in refusal(packed, 1)
    (folder / name).unlink()
    assert f"{name} is missing" in refusal(folder, 1)


def test_the_sums_must_be_whole(refusal, folder):
    sums = folder / "SHA256SUMS"
    text = sums.read_text()
    sums.write_text("".join(line for line in text.splitlines(keepends=True) if TORCH not in line))
    assert f"{TORCH} is missing from the bundle's SHA256SUMS" in refusal(folder, 1)
    sums.write_text(f"{text}nonsense\n")
    assert "SHA256SUMS is damaged" in refusal(folder, 1)
    sums.unlink()
    assert "is not a bundle" in refusal(folder, 2)


@pytest.mark.parametrize("name", ["cut.tar.gz", "cut.zip"])
def test_an_archive_cut_short(refusal, folder, name):
    archives.pack(files_in(folder), path := folder.with_name(name))
    path.write_bytes(path.read_bytes()[:400])
    assert f"{name} is not a whole archive" in refusal(path, 1)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../escaped", tarfile.REGTYPE),
        ("top/../../escaped", tarfile.REGTYPE),
        ("{folder}/escaped", tarfile.REGTYPE),
        ("top/link", tarfile.SYMTYPE),
        ("top/link", tarfile.LNKTYPE),
    ],
)
def test_no_member_leads_outside(refusal, user, name, kind):
    member = tarfile.TarInfo(name.format(folder=user.folder))
    member.type, member.linkname = kind, "" if kind == tarfile.REGTYPE else str(user.folder / "mirror")
    with tarfile.open(user.folder / "bad.tar", "w") as tar:
        tar.addfile(member, io.BytesIO())
    entry = zipfile.ZipInfo(member.name)
    entry.external_attr = (0o644 | (stat.S_IFREG if kind == tarfile.REGTYPE else stat.S_IFLNK)) << 16
    with zipfile.ZipFile(user.folder / "bad.zip", "w") as archive:
        archive.writestr(entry, member.linkname)
    for path in ("bad.tar", "bad.zip"):
        assert "is a link or leads outside the bundle" in refusal(path, 2)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_MEMBERS"])
def test_an_archive_past_a_limit_is_not_unpacked(folder, monkeypatch, limit):
    archives.pack(files_in(folder), path := folder.with_name("large.zip"))
    monkeypatch.setattr(extraction, limit, 3)
    with pytest.raises(BadInput, match="unpacks to more than"):
        extraction.extract(path, folder.with_name("unpacked"), "")
    assert not folder.with_name("unpacked").exists()


def test_the_script_has_the_same_limit(user, folder):
    text = (REPOSITORY / "install.sh").read_text()
    (script := user.folder / "small.sh").write_text(text.replace(f"-le {extraction.MAX_BYTES} ", "-le 100 "))
    archives.pack(files_in(folder), path := folder.with_name("large.tar"))
    assert (
        "unpacks to more than 64 GiB" in user.run(script, "--from", path, command=["dash"], status=2).stderr
    )
    assert not user.home.exists()
