import pytest

from dfbnet.engines import cores

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("", {"cpu.max": "200000 100000\n"}, 2),
        ("", {"cpu.max": "50000 100000\n"}, 1),
        ("", {"cpu.max": "max 100000\n"}, None),
        ("a/b", {"a/cpu.max": "250000 100000\n", "a/b/cpu.max": "800000 100000\n"}, 3),
        ("", V1 | {"cpu/cpu.cfs_quota_us": "400000\n"}, 4),
        ("", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, None),
        ("", {}, None),
    ],
)
def test_the_quota_is_the_tightest_of_the_control_groups(tmp_path, group, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": f"0::/{group}\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cpu_quota(tmp_path) == expected


def test_two_cpus_of_a_large_host_count_as_two(monkeypatch):
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(cores, "cpu_quota", lambda _: 2)
    assert cores.usable_cores() == 2
