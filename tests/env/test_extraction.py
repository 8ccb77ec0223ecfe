import tarfile

import pytest

from trainready.core.archives import extract
from trainready.core.errors import BadInput

pytestmark = pytest.mark.linux


def archive(path, *members):
    """Each is a name, `name -> target` for a symbolic link, or `name => target` for a hard one."""
    with tarfile.open(path, "w") as tar:
        for name, *link in map(str.split, members):
            member = tarfile.TarInfo(name)
            if link:
                member.type, member.linkname = (
                    {"->": tarfile.SYMTYPE, "=>": tarfile.LNKTYPE}[link[0]],
                    link[1],
                )
            tar.addfile(member)
    return path


def test_the_links_of_shared_libraries_are_kept(tmp_path):
    members = [
        "./top/lib/a.so.1",
        "./top/lib/a.so -> a.so.1",
        "top/bin/a -> ../lib/a.so",
        "top/b => ./top/lib/a.so.1",
    ]
    extract(archive(tmp_path / "a.tar", *members), tmp_path / "out", "", links=True)
    assert (tmp_path / "out/top/bin/a").resolve() == tmp_path / "out/top/lib/a.so.1"
    assert (tmp_path / "out/top/b").is_file()


@pytest.mark.parametrize(
    "members",
    [
        ["../stray"],
        ["top/link -> ../.."],
        ["link -> /tmp"],
        ["here -> .", "up -> here/.."],
        ["top/link -> ..", "top/link/more -> ../.."],
        ["top/link -> ..", "copy => top/link"],
        ["copy => ../stray"],
    ],
)
def test_nothing_leads_outside(tmp_path, members):
    with pytest.raises(BadInput, match="leads outside its folder"):
        extract(archive(tmp_path / "a.tar", "top/first", *members), tmp_path / "out", "", links=True)
    assert not (tmp_path / "out").exists()
