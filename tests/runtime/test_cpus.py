"""The default number of threads, on a machine of 64 CPUs whose /proc and /sys are made up."""

import os

import pytest

import roicomp as rc
from roicomp.runtime.cpus import usable_cpus
from tests.children import in_child

ROOT_MOUNT = "20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
V2 = "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "31 20 0:27 {} /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"


def v1_quota(quota, group=""):
    return {f"cpu,cpuacct/{group}cpu.cfs_{name}_us": n for name, n in (("quota", quota), ("period", 100000))}


CGROUPS = {
    "v2 container": ("0::/", V2, {"cpu.max": "250000 100000"}, 3),
    "v2 fraction": ("0::/", V2, {"cpu.max": "1000 100000"}, 1),
    "v2 unlimited": ("0::/", V2, {"cpu.max": "max 100000"}, 64),
    "v2 more than the machine": ("0::/", V2, {"cpu.max": "9900000 100000"}, 64),
    "v2 ancestor": ("0::/a/b/c", V2, {"a/cpu.max": "4 1", "a/b/cpu.max": "8 1", "z/cpu.max": "1 1"}, 4),
    "v1 container": ("4:cpu,cpuacct:/docker/a\n3:cpuset:/", V1.format("/docker/a"), v1_quota(200000), 2),
    "v1 escaped": (r"4:cpu,cpuacct:/a\x2db", V1.format(r"/a\134x2db"), v1_quota(200000), 2),
    "v1 beside v2": ("4:cpu,cpuacct:/job\n0::/", V2 + V1.format("/"), v1_quota(500000, "job/"), 5),
    "v1 unlimited": ("4:cpu,cpuacct:/", V1.format("/"), v1_quota(-1), 64),
    "v1 another's": ("4:cpu,cpuacct:/mine", V1.format("/other"), v1_quota(100000), 64),
    "garbled": ("nonsense", V2, {}, 64),
}


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize("name", CGROUPS)
def test_a_cpu_quota(tmp_path, monkeypatch, name):
    groups, mounts, quotas, expected = CGROUPS[name]
    files = {"proc/self/cgroup": groups, "proc/self/mountinfo": ROOT_MOUNT + mounts.rstrip()}
    for path, text in (files | {f"sys/fs/cgroup/{path}": text for path, text in quotas.items()}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert usable_cpus(tmp_path) == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert usable_cpus(tmp_path) == min(expected, 3)


@pytest.mark.parametrize(
    ("value", "expected"), [("6", 6), (" 4,2", 4), ("500", 64), ("", 64), ("0", 64), ("-1", 64), ("many", 64)]
)
def test_omp_num_threads(tmp_path, monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert usable_cpus(tmp_path) == expected


def test_a_process_starts_with_that_many_threads_and_may_ask_for_more():
    def body():
        print(rc.get_num_threads())
        rc.set_num_threads(3)
        print(rc.get_num_threads())

    assert in_child(body, OMP_NUM_THREADS=1).split() == ["1", "3"]
