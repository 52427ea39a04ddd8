"""Tests the reading of cgroup limits and NUMA nodes, and the division of cores among ranks."""

import pytest

from gradwire.system.cgroup import cpu_quota, free_memory
from gradwire.system.cores import divide_cores, numa_nodes
from gradwire.system.files import read_or_empty


def _write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def test_a_settings_file_that_is_not_utf_8_is_still_read(tmp_path):
    (tmp_path / "nccl.conf").write_bytes("# réseau\nNCCL_SOCKET_IFNAME=eth0\n".encode("latin-1"))
    assert read_or_empty(tmp_path / "nccl.conf").endswith("NCCL_SOCKET_IFNAME=eth0")


def test_cgroup_v2_takes_the_tightest_ancestor(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/cpu.max": "150000 100000",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/app/memory.max": "1000",
        "sys/fs/cgroup/pod/app/memory.current": "700",
        "sys/fs/cgroup/pod/app/memory.stat": "anon 600\ninactive_file 100",
    }
    assert cpu_quota(_write_tree(tmp_path, files)) == 1.5
    assert free_memory(tmp_path) == 400


def test_cgroup_v1_in_a_container_that_sees_only_its_own_group(tmp_path):
    files = {
        "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:cpuset:/docker/abc",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    }
    assert cpu_quota(_write_tree(tmp_path, files)) == 4
    assert cpu_quota(_write_tree(tmp_path, {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1"})) is None


def test_nodes_keep_sibling_threads_together(tmp_path):
    files = {"node/node0/cpulist": "0-1,4-5", "node/node1/cpulist": "2-3,6-7"}
    files |= {f"cpu/cpu{c}/topology/thread_siblings_list": f"{c % 4},{c % 4 + 4}" for c in range(8)}
    assert numa_nodes([*range(7)], _write_tree(tmp_path, files)) == [[0, 4, 1, 5], [2, 6, 3]]
    assert numa_nodes([3, 1], tmp_path / "nothing") == [[1, 3]]


@pytest.mark.parametrize(
    ("ranks", "nodes", "quota", "cores", "threads"),
    [
        (2, [[0, 1]], None, [(0,), (1,)], 1),
        (2, [[0, 1, 2, 3, 4]], None, [(0, 1), (2, 3)], 2),
        (2, [[0, 4, 1, 5], [2, 6, 3, 7]], None, [(0, 1, 4, 5), (2, 3, 6, 7)], 4),
        (3, [[0, 4, 1, 5], [2, 6, 3, 7]], None, [(0, 4), (1, 5), (2, 6)], 2),
        (2, [[*range(8)]], 4.0, [(0, 1, 2, 3), (4, 5, 6, 7)], 2),
        (2, [[*range(4)]], 0.5, [(0, 1), (2, 3)], 1),
        (3, [[0, 1]], None, [(0, 1)] * 3, 1),
    ],
)
def test_cores_are_divided(ranks, nodes, quota, cores, threads):
    shares = divide_cores(ranks, nodes, quota)
    assert [share.cores for share in shares] == cores
    assert {share.threads for share in shares} == {threads}
