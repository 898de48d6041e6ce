"""The machine's memory, as read from copies of /proc and /sys."""

import pytest

from grt_trust.os.machine_memory import machine_memory

GIB = 1 << 30
MEMINFO = f"MemTotal: {32 << 20} kB\nMemAvailable:   {20 << 20} kB\nSwapFree: 0 kB\n"
V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


@pytest.mark.parametrize(
    ("files", "total", "available"),
    [
        ({}, 32, 20),
        ({"proc/meminfo": MEMINFO.replace("SwapFree: 0", f"SwapFree: {1 << 20}")}, 32, 21),
        ({"proc/self/cgroup": "0::/a\n", f"{V2}/a/memory.max": "max\n"}, 32, 20),
        (
            {
                "proc/self/cgroup": "0::/a/b\n",
                f"{V2}/a/b/memory.max": 16 * GIB,
                f"{V2}/a/b/memory.current": GIB,
                f"{V2}/a/memory.max": 8 * GIB,
                f"{V2}/a/memory.current": 7 * GIB,
                f"{V2}/a/memory.stat": f"anon 5\nactive_file {GIB}\ninactive_file {2 * GIB}\n",
            },
            8,
            4,
        ),
        (  # In a container, the group's files are at the top, whatever its path.
            {
                "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/1f\n0::/\n",
                f"{V1}/other/memory.limit_in_bytes": GIB,
                f"{V1}/memory.limit_in_bytes": 6 * GIB,
                f"{V1}/memory.usage_in_bytes": 3 * GIB,
                f"{V1}/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}\n",
            },
            6,
            4,
        ),
    ],
)
def test_the_tightest_limit_counts(tmp_path, files, total, available):
    for name, text in ({"proc/meminfo": MEMINFO} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert machine_memory(tmp_path) == (total * GIB, available * GIB)


def test_without_proc_the_c_library_is_asked(tmp_path):
    assert machine_memory(tmp_path).total >= machine_memory().total > 0
