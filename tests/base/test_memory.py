import pytest

from unskew.base.memory import free_memory

MACHINE = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:   5000 kB\nSwapFree: 1000 kB\n"}
LIMITS = "Max data size   {}   unlimited   bytes\nMax address space   {}   unlimited   bytes\n"
USED = {"proc/self/status": "Name:\tpython\nVmSize:\t  30 kB\nVmData:\t  10 kB\n"}


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 6000 * 1024),
        (USED | {"proc/self/limits": LIMITS.format(20480, "unlimited")}, 10 * 1024),
        (USED | {"proc/self/limits": LIMITS.format("unlimited", 51200)}, 20 * 1024),
        (
            {
                "proc/self/cgroup": "0::/pod/job\n",
                "sys/fs/cgroup/pod/job/memory.max": "max\n",
                "sys/fs/cgroup/pod/memory.max": "900\n",
                "sys/fs/cgroup/pod/memory.current": "800\n",
                "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 200\nactive_file 100\n",
            },
            400,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/docker/1\n4:memory:/docker/1\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "900\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "200\n",
            },
            700,
        ),
    ],
)
def test_the_tightest_limit_counts(tmp_path, files, free):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path) == free
