"""Available memory under cgroup v1 and v2 limits, read from fake /proc and /sys/fs/cgroup files."""

from types import SimpleNamespace

import psutil
import pytest

from doit_mlbuild.execution import machine
from doit_mlbuild.recipe.settings import Settings
from doit_mlbuild.support import cgroups as cgroup_files

MIB = 1 << 20
HOST_TOTAL_BYTES = 16_000 * MIB
HOST_AVAILABLE_BYTES = 12_000 * MIB
V1_UNLIMITED = 9223372036854771712
V2_MEMBERSHIP = "0::/ci/job\n"
V1_MEMBERSHIP = "5:cpu,cpuacct:/other\n4:memory:/ci/job\n1:name=systemd:/other\n"


class FakeCgroupTree:
    def __init__(self, directory):
        self.membership_file = directory / "proc/self/cgroup"
        self.root = directory / "sys/fs/cgroup"

    def set_membership(self, text):
        self.membership_file.parent.mkdir(parents=True)
        self.membership_file.write_text(text)

    def write_v2_cgroup(self, path, *, usage, limit="max", high="max", statistics=None):
        values = {"memory.max": limit, "memory.high": high, "memory.current": usage}
        write_cgroup_files(self.root / path, values, statistics or {})

    def write_v1_cgroup(self, path, *, usage, limit=V1_UNLIMITED, statistics=None):
        values = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage}
        write_cgroup_files(self.root / "memory" / path, values, statistics or {})


def write_cgroup_files(directory, values, statistics):
    directory.mkdir(parents=True, exist_ok=True)
    for file_name, value in values.items():
        (directory / file_name).write_text(f"{value}\n")
    lines = [f"{field} {byte_count}\n" for field, byte_count in statistics.items()]
    (directory / "memory.stat").write_text("".join(lines))


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    tree = FakeCgroupTree(tmp_path)
    host_memory = SimpleNamespace(total=HOST_TOTAL_BYTES, available=HOST_AVAILABLE_BYTES)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host_memory)
    monkeypatch.setattr(cgroup_files, "MEMBERSHIP_FILE", tree.membership_file)
    monkeypatch.setattr(cgroup_files, "ROOT", tree.root)
    machine._find_cgroup_limits.cache_clear()
    yield tree
    machine._find_cgroup_limits.cache_clear()


@pytest.fixture(params=["v1", "v2"])
def write_cgroup(request, cgroups):
    """Put this process in /ci/job, and return the function that writes a cgroup of that version."""
    cgroups.set_membership(V1_MEMBERSHIP if request.param == "v1" else V2_MEMBERSHIP)
    return cgroups.write_v1_cgroup if request.param == "v1" else cgroups.write_v2_cgroup


def test_host_memory_applies_without_cgroups(cgroups):
    assert machine.get_available_memory() == HOST_AVAILABLE_BYTES


def test_available_memory_is_limit_minus_usage(write_cgroup):
    write_cgroup("ci/job", limit=2000 * MIB, usage=300 * MIB)
    assert machine.get_available_memory() == 1700 * MIB


def test_unlimited_cgroup_is_ignored(write_cgroup):
    """The default limit is "max" in v2 and V1_UNLIMITED in v1."""
    write_cgroup("ci/job", usage=300 * MIB)
    assert machine.get_available_memory() == HOST_AVAILABLE_BYTES


def test_limit_of_at_least_physical_memory_is_ignored(write_cgroup):
    write_cgroup("ci/job", limit=HOST_TOTAL_BYTES, usage=9000 * MIB)
    assert machine.get_available_memory() == HOST_AVAILABLE_BYTES


def test_host_memory_applies_when_lower_than_cgroup_headroom(write_cgroup):
    write_cgroup("ci/job", limit=15_000 * MIB, usage=300 * MIB)
    assert machine.get_available_memory() == HOST_AVAILABLE_BYTES


@pytest.mark.parametrize(
    ("ancestor_limit_mib", "ancestor_usage_mib", "expected_mib"),
    [(1000, 400, 600), (8000, 7500, 500), (8000, 400, 1700)],
    ids=["lower-limit", "usage-by-siblings", "not-tighter"],
)
def test_cgroup_with_least_headroom_applies(
    write_cgroup, ancestor_limit_mib, ancestor_usage_mib, expected_mib
):
    write_cgroup("ci", limit=ancestor_limit_mib * MIB, usage=ancestor_usage_mib * MIB)
    write_cgroup("ci/job", limit=2000 * MIB, usage=300 * MIB)
    assert machine.get_available_memory() == expected_mib * MIB


def test_unrelated_cgroups_are_ignored(write_cgroup):
    write_cgroup("ci/job", limit=2000 * MIB, usage=300 * MIB)
    for path in ("other", "ci/sibling", "ci/job/child"):
        write_cgroup(path, limit=100 * MIB, usage=0)
    assert machine.get_available_memory() == 1700 * MIB


def test_container_without_cgroup_namespace_reads_limit_at_root(write_cgroup):
    """/proc/self/cgroup has the host's path, /ci/job, but that cgroup is mounted at the root."""
    write_cgroup(".", limit=2000 * MIB, usage=300 * MIB)
    assert machine.get_available_memory() == 1700 * MIB


def test_container_with_cgroup_namespace_reads_limit_at_root(cgroups):
    cgroups.set_membership("0::/\n")
    cgroups.write_v2_cgroup(".", limit=2000 * MIB, usage=300 * MIB)
    assert machine.get_available_memory() == 1700 * MIB


def test_hybrid_hierarchy_uses_v1_memory_controller(cgroups):
    cgroups.set_membership(V1_MEMBERSHIP + V2_MEMBERSHIP)
    cgroups.write_v1_cgroup("ci/job", limit=2000 * MIB, usage=300 * MIB)
    assert machine.get_available_memory() == 1700 * MIB


@pytest.mark.parametrize(
    ("limit", "high", "expected_mib"),
    [
        ("max", 1000 * MIB, 700),
        (2000 * MIB, 1000 * MIB, 700),
        (2000 * MIB, 3000 * MIB, 1700),
        # Usage can exceed memory.high. The deficit reduces the job scheduler's budget.
        ("max", 200 * MIB, -100),
    ],
)
def test_lower_of_memory_high_and_memory_max_applies(cgroups, limit, high, expected_mib):
    cgroups.set_membership(V2_MEMBERSHIP)
    cgroups.write_v2_cgroup("ci/job", limit=limit, high=high, usage=300 * MIB)
    assert machine.get_available_memory() == expected_mib * MIB


@pytest.mark.parametrize("limit_name", ["limit", "high"])
def test_v2_page_cache_is_available_but_shared_memory_is_not(cgroups, limit_name):
    statistics = {
        "anon": 700 * MIB,
        "file": 1200 * MIB,
        "shmem": 100 * MIB,
        "inactive_anon": 800 * MIB,
        "inactive_file": 900 * MIB,
        "active_file": 200 * MIB,
        "workingset_activate_file": 12345,
    }
    cgroups.set_membership(V2_MEMBERSHIP)
    cgroups.write_v2_cgroup(
        "ci/job", usage=1900 * MIB, statistics=statistics, **{limit_name: 2000 * MIB}
    )
    assert machine.get_available_memory() == 1200 * MIB


def test_v1_page_cache_is_read_from_hierarchical_totals(cgroups):
    statistics = {
        "inactive_file": 50 * MIB,
        "active_file": 10 * MIB,
        "total_cache": 1200 * MIB,
        "total_inactive_file": 900 * MIB,
        "total_active_file": 200 * MIB,
    }
    cgroups.set_membership(V1_MEMBERSHIP)
    cgroups.write_v1_cgroup("ci/job", limit=2000 * MIB, usage=1900 * MIB, statistics=statistics)
    assert machine.get_available_memory() == 1200 * MIB


def test_usage_and_page_cache_are_read_on_every_call(cgroups):
    cgroups.set_membership(V2_MEMBERSHIP)
    cgroups.write_v2_cgroup("ci/job", limit=2000 * MIB, usage=300 * MIB)
    assert machine.get_available_memory() == 1700 * MIB
    cgroups.write_v2_cgroup(
        "ci/job", limit=2000 * MIB, usage=1500 * MIB, statistics={"active_file": 100 * MIB}
    )
    assert machine.get_available_memory() == 600 * MIB


@pytest.mark.parametrize(
    ("membership", "files", "expected_count"),
    [
        (V2_MEMBERSHIP, {"ci/job/cpu.max": "max 100000"}, 64),
        (V2_MEMBERSHIP, {"ci/cpu.max": "250000 100000", "ci/job/cpu.max": "800000 100000"}, 3),
        (V2_MEMBERSHIP, {"cpu.max": "50000 100000"}, 1),
        (V1_MEMBERSHIP, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        (
            V1_MEMBERSHIP,
            {"cpu/other/cpu.cfs_quota_us": "400", "cpu/other/cpu.cfs_period_us": "100"},
            4,
        ),
    ],
)
def test_default_job_count_follows_cpu_quota(
    cgroups, monkeypatch, membership, files, expected_count
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    cgroups.set_membership(membership)
    for name, value in files.items():
        write_cgroup_files((cgroups.root / name).parent, {name.rpartition("/")[2]: value}, {})
    assert Settings().jobs == expected_count
