"""The manifests are checked on load, and a user's folder lies over the built-in one."""

import re

import pytest

from tests.detect.parts import geforce, linux
from tests.support.cli import REPOSITORY
from tests.support.planning import machine_of, manifests
from trainready.core.errors import BadInput
from trainready.core.findings import CODES, Finding
from trainready.core.versions import within
from trainready.hardware.detect.presets import preset_machine
from trainready.hardware.manifests import load_manifests, matches
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

PROVENANCE = 'status = "reported"\nsource = "a test"\nchecked = 2027-01-01\n'
QUIRK = f'[[quirk]]\nid = "mine"\narchs = ["gfx1100"]\nreason = "it is so"\n{PROVENANCE}'


def overlaid(folder, text):
    (folder / "mine.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_manifests(folder)


def best(name, rows):
    return resolve(preset_machine(name, rows), Request(), rows).candidates[0]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (QUIRK.replace('source = "a test"\n', ""), "source"),
        (QUIRK.replace("reported", "rumoured"), "status"),
        (QUIRK.replace("2027-01-01", '"lately"'), "checked"),
        (QUIRK + "rejcet = true", "rejcet"),
        (QUIRK + 'torch = ["two", ""]', "torch"),
        (QUIRK + 'disable = ["speed"]', "speed"),
        (QUIRK + 'torch = ["2.14", "2.9"]', "runs backwards"),
        (QUIRK * 2, "mine"),
        (QUIRK.replace("[[quirk]]", "[[quirks]]"), "quirks"),
        ("format = 2", "format 2"),
        ("[[quirk]\n", "line 1"),
        (b"\xff\xfe", "utf-8"),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_an_invalid_row_is_named_with_its_file(tmp_path, text, named):
    with pytest.raises(BadInput) as error:
        overlaid(tmp_path, text)
    path, _, cause = error.value.message.partition(" is not valid: ")
    assert path.endswith(str(tmp_path / "mine.toml"))
    assert named in cause


def test_a_folder_without_manifests_is_bad_input(tmp_path):
    with pytest.raises(BadInput, match="holds no manifest"):
        load_manifests(tmp_path / "missing")


def test_an_overlay_adds_a_row_in_front_even_from_notepad(tmp_path):
    rows = overlaid(tmp_path, f'\ufeff{QUIRK}env = {{ MINE = "1" }}\n'.replace("\n", "\r\n"))
    assert rows.quirk[1:] == manifests().quirk
    assert best("gfx1100", rows).env["MINE"] == "1"


def test_an_overlay_replaces_the_row_of_the_same_id(tmp_path):
    rows = overlaid(tmp_path, QUIRK.replace("mine", "van-gogh-gradients"))
    assert [row.id for row in rows.quirk] == [row.id for row in manifests().quirk]
    assert (best("gfx1033", manifests()).backend, best("gfx1033", rows).backend) == ("cpu", "rocm")


def test_the_documented_example_brings_a_new_torch(tmp_path):
    page = (REPOSITORY / "docs/reference/manifests.md").read_text(encoding="utf-8")
    example = next(text for text in re.findall(r"```toml\n(.*?)```", page, re.S) if "[[release]]" in text)
    assert best("sm_90", overlaid(tmp_path, example)).version == "2.17.0+cu134"


@pytest.mark.parametrize(("driver", "cuda"), [("595.71.05", "13.2"), ("570.124.06", None)])
def test_a_cuda_without_a_driver_row_still_has_a_floor(tmp_path, driver, cuda):
    release = 'id = "2.17.0"\npython = ["3.11", ""]\ntriton = "3.9"\nmacos = "14"\n'
    build = (
        'id = "cu140"\nbackend = "cuda"\nruntime = "14.0"\nindex = "https://example.org"\ndownload_mb = 1\n'
        'torch = ["2.17", ""]\nplatforms = ["linux-x86_64"]\ntargets = ["sm_90"]\n'
    )
    rows = overlaid(tmp_path, f"[[release]]\n{release}{PROVENANCE}[[build]]\n{build}{PROVENANCE}")
    plan = resolve(machine_of(linux(geforce("2330", "9.0", driver), nvml={"cuda": cuda})), Request(), rows)
    assert "cu140" in {each.build for each in plan.rejected} - {each.build for each in plan.candidates}


def test_every_build_has_a_release_and_every_quirk_a_build():
    rows = manifests()
    assert not [build.id for build in rows.build if not any(within(r.id, build.torch) for r in rows.release)]
    assert not [quirk.id for quirk in rows.quirk if not any(matches(b.id, quirk.builds) for b in rows.build)]


def test_no_device_has_two_chips():
    keys = [(chip.vendor, key) for chip in manifests().chip for key in chip.devices]
    assert len(keys) == len(set(keys))


def test_the_finding_codes_are_those_that_the_source_uses():
    files = [path for path in (REPOSITORY / "src/trainready").rglob("*.py") if path.name != "findings.py"]
    source = "".join(path.read_text(encoding="utf-8") for path in files)
    assert set(re.findall(r'Finding\(\s*(?:code=)?"([\w-]+)"', source)) <= set(CODES)
    assert not [code for code in CODES if f'"{code}"' not in source]
    with pytest.raises(ValueError, match="made-up"):
        Finding("made-up", "info", "message", "advice")
