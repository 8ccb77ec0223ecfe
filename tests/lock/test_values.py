import pytest
import tomli
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from packaging.pylock import Pylock

from tests.support.planning import case, machine_of
from trainready.packages.lock import lockfile
from trainready.packages.lock.lockfile import Lock
from trainready.packages.lock.target import Target
from trainready.packages.sources.files import File

LINUX = machine_of(case("h100-linux-driver-580")).system


@st.composite
def files(draw):
    name = draw(st.from_regex(r"[a-z]{1,5}(-[a-z0-9]{1,3})?", fullmatch=True))
    version = draw(st.sampled_from(["1.0", "2.14.0+rocm10.1.0", "0.29.0a0", "3.8.0.post1"]))
    place = draw(st.sampled_from(["https://vendor.test/whl", "file:///h%C3%B6m%20e"]))
    stem = f"{name.replace('-', '_')}-{version.replace('+', '%2B')}"
    url = f"{place}/{stem}{draw(st.sampled_from(['.tar.gz', '-py3-none-any.whl']))}"
    sha256 = draw(st.binary(min_size=32, max_size=32)).hex()
    return File(name, version, url, sha256, draw(st.none() | st.integers(0, 10**10)))


@pytest.mark.slow
@given(st.lists(files(), unique_by=lambda file: file.name))
def test_a_lock_is_standard_and_reads_back_as_written(tmp_path_factory, files):
    lock = Lock("3.12", tuple(sorted(files, key=lambda file: file.name)))
    path = tmp_path_factory.getbasetemp() / "pylock.toml"
    path.write_text(lockfile.dumps(lock), encoding="utf-8")
    assert lockfile.read(path) == lock
    assert len(Pylock.from_dict(tomli.loads(lockfile.dumps(lock))).packages) == len(files)


@given(
    st.integers(28, 40).filter(lambda glibc: glibc not in (29, 30)),  # uv has no name for those two
    st.lists(
        st.tuples(st.sampled_from([311, 312]), st.integers(17, 42), st.sampled_from(["x86_64", "aarch64"]))
    ),
)
def test_the_best_wheel_is_the_newest_that_the_system_can_load(glibc, offered):
    def wheel(python, level, arch):
        return File("a", "1", f"https://vendor.test/a-1-cp{python}-cp{python}-manylinux_2_{level}_{arch}.whl")

    sdist = File("a", "1", "https://vendor.test/a-1.tar.gz")
    fitting = [each for each in offered if each[0] == 312 and each[1] <= glibc and each[2] == "x86_64"]
    target = Target(replace(LINUX, libc=f"glibc 2.{glibc}"), "3.12")
    best = target.best([sdist, *(wheel(*each) for each in offered)])
    assert best == (wheel(*max(fitting)) if fitting else sdist)
