import shlex
import sys

import pytest

from tests.probe.stand_ins import PWSH, needs_pwsh, tool
from trainready.hardware.probe import libraries, linux, tools
from trainready.hardware.snapshot import DisplayAdapter, Nvml, NvmlGpu, Platform, Snapshot

pytestmark = pytest.mark.linux

BARE = Snapshot(Platform("Linux", "x86_64"))
HEADER = "| NVIDIA-SMI 581.57   Driver Version: 581.57   CUDA Version: 13.0 |"
CARD = "581.57, GPU-0a1b-2c, 16303, NVIDIA GeForce RTX 5080"
CMDLETS = r"""
function Get-CimInstance { $cards | ForEach-Object { [pscustomobject]$_ } }
function Get-ItemProperty { [CmdletBinding()] param($LiteralPath)
    if ($LiteralPath -match '\\Enum\\(.+)') { @{ Driver = $Matches[1] } }
    else { @{ 'HardwareInformation.qwMemorySize' = $sizes[$LiteralPath -replace '.*\\Class\\'] } }
}
$sizes = @{ number = 24GB; bytes = [BitConverter]::GetBytes(16GB); short = [byte[]](0, 0, 0, 128) }
"""


@pytest.fixture
def programs(tmp_path, monkeypatch):
    if "error" not in (tools.run_together({"": [sys.executable, libraries.__file__, "nvml"]})[""].stdout):
        pytest.skip("this machine's own NVML answers")
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    return lambda name, body: tool(tmp_path, name, body)


def smi(rows, old=False):
    new = "echo 'Field compute_cap is not valid'; exit 2" if old else f"echo '{rows}'"
    return f"case $1 in *compute_cap) {new} ;; --query*) echo '{rows}' ;; *) echo '{HEADER}' ;; esac"


@pytest.mark.slow
@needs_pwsh
@pytest.mark.parametrize(
    "cards",
    [{}, {"number": 24 * 2**30}, {"bytes": 16 * 2**30, "short": 2**31, "unlisted": 4293918720}],
    ids=["none", "one", "several"],
)
def test_adapters_ps1_lists_what_wmi_and_the_registry_hold(programs, cards):
    name = "Microsoft 基本显示适配器"
    rows = [
        f"@{{Name='{name}'; PNPDeviceID='{key}'; DriverVersion='1'; AdapterRAM=4293918720}}" for key in cards
    ]
    prelude = shlex.quote(f"$cards = @({', '.join(rows)}){CMDLETS}")
    programs("powershell.exe", f'exec {PWSH} "$1" "$2" "$3" {prelude}"$4"')
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tools, "DEADLINE_SECONDS", 120)  # for a busy machine
        found = tools.with_tools(BARE, amd=False, nvidia=False, adapters=True).display_adapters
    assert found == tuple(DisplayAdapter(name, key, "1", memory) for key, memory in cards.items())
    assert '"' not in tools.ADAPTERS_SCRIPT.read_text()


@pytest.mark.parametrize(
    ("body", "capability", "memory"),
    [
        (smi(f"{CARD}, 12.0"), "12.0", 16303 * 2**20),
        (smi(CARD, old=True), None, 16303 * 2**20),
        (smi(f"{CARD.replace('16303', '[N/A]')}, [N/A]"), None, None),
    ],
)
def test_nvidia_smi_answers_where_nvml_cannot_be_loaded(programs, body, capability, memory):
    programs("nvidia-smi", body)
    gpu = NvmlGpu("NVIDIA GeForce RTX 5080", capability, memory, "GPU-0a1b-2c")
    assert tools.with_tools(BARE, amd=False, nvidia=True).nvml == Nvml("581.57", "13.0", (gpu,))


@pytest.mark.parametrize(
    ("body", "error"),
    [("exit 1", "exit status 1"), ("echo what", "gave no list"), ("exec sleep 9", "no answer")],
)
def test_a_failed_listing_leaves_its_trace(programs, monkeypatch, body, error):
    monkeypatch.setattr(tools, "DEADLINE_SECONDS", 0.2 if "sleep" in body else 120)
    programs("powershell.exe", body)
    assert error in tools.with_tools(BARE, amd=False, nvidia=False, adapters=True).adapters_error


def test_when_nvidia_smi_fails_too_the_error_is_nvmls(programs):
    programs("nvidia-smi", "echo 'NVIDIA-SMI has failed'; exit 9")
    assert "NVML" in tools.with_tools(BARE, amd=False, nvidia=True).nvml.error


@pytest.mark.slow
def test_powershell_is_waited_for_only_until_nvml_lists_a_gpu(programs, tmp_path, monkeypatch):
    monkeypatch.setattr(tools, "DEADLINE_SECONDS", 120)
    programs("powershell.exe", """sleep 1; echo '[{"name": "late"}]'""")
    options = {"amd": False, "nvidia": True, "adapters": True, "nvml_suffices": True}
    assert tools.with_tools(BARE, **options).display_adapters == (DisplayAdapter("late"),)
    programs("powershell.exe", f"sleep 60; touch {tmp_path}/waited")
    programs("nvidia-smi", smi(f"{CARD}, 12.0"))
    assert tools.with_tools(BARE, **options).nvml.gpus
    assert not (tmp_path / "waited").exists()


@pytest.mark.parametrize(
    ("drivers", "only"),
    [
        (["nv_dispi", "amdgpio2", "iigd_dch"], True),
        (["nv_dispi", "u0419283"], False),
        (["nv_dispi", "iigd_dch_d"], False),
        ([], False),
    ],
)
def test_another_vendors_driver_means_that_nvml_does_not_suffice(tmp_path, monkeypatch, drivers, only):
    for name in drivers:
        (tmp_path / f"{name}.inf_amd64_0123456789abcdef").mkdir()
    monkeypatch.setattr(linux, "WINDOWS_DRIVERS", tmp_path)
    assert linux._only_nvidia() is only
