"""Memory limits, and disks that fill up."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import COMMAND
from tests.support.fake_machine import needs_bubblewrap
from trainready.train.silence import Silence
from trainready_runtime.core.cgroups import CgroupLimits, read_cgroup_limits

NESTED = {
    "v2": {
        "membership": "0::/slurm/job/task\n",
        "slurm/memory.max": "9000\n",
        "slurm/memory.stat": "anon 8500\nfile 400\n",
        "slurm/job/memory.max": "1000\n",
        "slurm/job/memory.stat": "anon 100\n",
        "slurm/job/cpu.max": "150000 100000\n",
        "slurm/job/task/memory.max": "max\n",
        "other/memory.max": "1\n",
    },
    "v1": {
        "membership": "4:memory:/slurm/job\n2:cpu,cpuacct:/job\n1:pids:/other\n0::/\n",
        "memory/slurm/memory.limit_in_bytes": "1000\n",
        "memory/slurm/memory.stat": "rss 0\ntotal_rss 500\ntotal_cache 400\n",
        "memory/slurm/job/memory.limit_in_bytes": "9223372036854771712\n",
        "memory/other/memory.limit_in_bytes": "1\n",
        "cpu,cpuacct/job/cpu.cfs_quota_us": "200000\n",
        "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
    },
}


@pytest.mark.parametrize("files", NESTED.values(), ids=NESTED)
def test_the_tightest_limit_of_nested_cgroups_counts(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_cgroup_limits(tmp_path, tmp_path / "membership") == CgroupLimits(2, 1000, 500)


def test_a_silence_is_reported_as_it_doubles_but_slow_steps_are_not():
    now = [0]
    silence = Silence(lambda: now[0])
    warned = []
    for now[0] in range(0, 20_000, 100):
        if silence.warning("training"):
            warned.append(now[0])
        if now[0] in (1300, 2600, 3900):
            silence.heard()
    assert warned == [600, 1200, 7800, 11700, 19500]


@pytest.mark.linux
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_the_runtime_says_why_it_failed_when_its_log_is_on_a_full_disk():
    script = (
        "import traceback; from trainready_runtime.jobs.channel import Channel; "
        "channel = Channel.take_stdout(); "
        "traceback.print_stack(); print('text', flush=True); channel.notice('still here')"
    )
    with Path("/dev/full").open("wb") as full:
        done = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=full, check=True)
    assert b"still here" in done.stdout


@pytest.mark.linux
@needs_bubblewrap
def test_a_full_output_disk_is_named(trainer):
    (disk := trainer.folder / "disk").mkdir()
    small = ["bwrap", "--dev-bind", "/", "/", "--size", "4096", "--tmpfs", disk, *COMMAND]
    train = ("train", "--model", "some/model", "--data", "data.jsonl", "--output", disk / "out")
    error = trainer.json(*train, command=small, status=1)["error"]
    assert error["message"] == f"the disk that holds {disk / 'out'} is full"
    assert "`--output`" in error["hint"]
