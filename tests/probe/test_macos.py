import platform

import pytest

from tests.probe.stand_ins import tool
from trainready.core import documents
from trainready.hardware.probe import macos
from trainready.hardware.snapshot import Platform

pytestmark = pytest.mark.linux

COMMON = "kern.osproductversion: 15.6\nhw.memsize: 34359738368\n"
APPLE = "machdep.cpu.brand_string: Apple M2 Pro\nhw.optional.arm64: 1\n"


@pytest.fixture
def mac(monkeypatch, tmp_path):
    def probe(machine, printed):
        tool(tmp_path / "tools", "sysctl", f"printf '{printed}'; echo 'sysctl: unknown oid' >&2; exit 1")
        monkeypatch.setenv("PATH", str(tmp_path / "tools"))
        monkeypatch.setattr(platform, "machine", lambda: machine)
        monkeypatch.setattr(platform, "release", lambda: "24.6.0")
        monkeypatch.setattr(platform, "mac_ver", lambda: ("15.5", ("", "", ""), machine))
        return macos.probe({})

    return probe


@pytest.mark.parametrize(("machine", "translated"), [("arm64", False), ("x86_64", True)])
def test_apple_silicon_gets_mps_also_under_rosetta(mac, user, machine, translated):
    snapshot = mac(machine, f"{COMMON}{APPLE}sysctl.proc_translated: {int(translated)}\n")
    assert snapshot.platform == Platform("Darwin", machine, "24.6.0", "15.6")
    assert (snapshot.cpu.translated, snapshot.memory_bytes) == (translated, 32 * 2**30)
    documents.write(user.folder / "machine.json", snapshot)
    assert user.json("plan", "--offline", "--machine", "machine.json")["backend"] == "mps"


def test_an_intel_mac_is_not_taken_for_rosetta(mac):
    cpu = mac("x86_64", f"{COMMON}hw.optional.avx2_0: 1\nhw.optional.avx512f: 0\n").cpu
    assert (cpu.translated, cpu.flags) == (False, ("avx2",))


def test_when_sysctl_prints_nonsense_python_knows_the_version(mac):
    snapshot = mac("arm64", "hw.memsize: plenty\n")
    assert (snapshot.platform.version, snapshot.memory_bytes) == ("15.5", None)
