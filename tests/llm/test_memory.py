"""The host's spare memory, from made-up files of a machine and its containers."""

import pytest

from smalti.llm._memory import host_spare_bytes

MACHINE = {"proc/meminfo": "MemTotal:  900 kB\nMemAvailable:  500 kB\nSwapFree:  12 kB"}


def version_2(folder, limit):
    files = {"max": limit, "current": 4000, "stat": "anon 3700\nactive_file 100\ninactive_file 200"}
    return {f"sys/fs/cgroup/{folder}/memory.{name}": text for name, text in files.items()}


def version_1(limit):
    stat = "active_file 1\ninactive_file 2\ntotal_active_file 100\ntotal_inactive_file 200"
    files = {"limit_in_bytes": limit, "usage_in_bytes": 4000, "stat": stat}
    return {f"sys/fs/cgroup/memory/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("groups", "files", "spare"),
    [
        ("0::/", {}, 512 * 1024),
        ("0::/", version_2("", 9000), 5300),
        ("0::/pod/job", {**version_2("pod/job", "max"), **version_2("pod", 6000)}, 2300),
        ("2:cpu:/box\n1:memory:/box\n0::/", version_1(9000), 5300),
        ("1:memory:/", version_1(1 << 62), 512 * 1024),
    ],
    ids=["no group", "a container", "a group above", "version 1", "no limit"],
)
def test_a_containers_limit_counts(tmp_path, groups, files, spare):
    for name, text in {**MACHINE, "proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_spare_bytes(tmp_path) == spare
