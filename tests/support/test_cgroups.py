"""The default memory limit and the number of threads follow a container's limits."""

import functools
import math

import psutil
import pytest

from pennylane_qntk.support import cgroups, memory
from pennylane_qntk.support import threads as workers

MIB = 2**20
VERSION_1 = "5:cpuset:/\n4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/other\n0::/\n"

SYSTEMS = {
    "version 2 container": ("0::/\n", {"memory.max": 64 * MIB, "cpu.max": "150000 100000"}, 64 * MIB, 2),
    "version 2 without limits": (
        "0::/\n",
        {"memory.max": "max", "cpu.max": "max 100000"},
        math.inf,
        math.inf,
    ),
    "version 2 job whose parent is tighter": (
        "0::/slurm/job:7/step\n",
        {
            "slurm/job:7/step/memory.max": "max",
            "slurm/job:7/memory.max": 32 * MIB,
            "slurm/memory.max": 64 * MIB,
            "slurm/other/memory.max": MIB,
            "slurm/job:7/step/cpu.max": "800000 100000",
            "slurm/cpu.max": "300000 100000",
        },
        32 * MIB,
        3,
    ),
    "version 2 throttled": ("0::/a\n", {"a/memory.high": MIB, "a/cpu.max": "1000 100000"}, MIB, 1),
    "version 1 container that sees its group at the top": (
        VERSION_1,
        {"memory/memory.limit_in_bytes": 16 * MIB, "cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 50},
        16 * MIB,
        4,
    ),
    "version 1 on the host": (
        VERSION_1,
        {
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/docker/abc/memory.limit_in_bytes": 8 * MIB,
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100,
            "cpu,cpuacct/docker/abc/cpu.cfs_quota_us": 500,
            "cpu,cpuacct/docker/abc/cpu.cfs_period_us": 100,
        },
        8 * MIB,
        5,
    ),
    "no control groups": (None, {}, math.inf, math.inf),
}


def set_up(root, membership, files):
    contents = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": membership} if membership else {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_tightest_limit_is_found_and_followed(system, tmp_path, monkeypatch):
    membership, files, size, cores = SYSTEMS[system]
    set_up(tmp_path, membership, files)
    assert (cgroups.allowed_bytes(tmp_path), cgroups.allowed_cores(tmp_path)) == (size, cores)

    monkeypatch.setattr(memory, "allowed_bytes", functools.partial(cgroups.allowed_bytes, tmp_path))
    assert memory.default_limit.__wrapped__() == min(size, psutil.virtual_memory().total) // 2

    monkeypatch.setattr(workers, "allowed_cores", functools.partial(cgroups.allowed_cores, tmp_path))
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 64)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    assert workers.usable_cores() == min(cores, 64)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "64")
    assert workers.usable_cores() == 64
