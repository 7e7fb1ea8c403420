import pytest

from trainer_fsdp_fix.distributed.host_memory import host_memory


@pytest.mark.parametrize(
    ("line", "root", "names", "cache"),
    [
        ("0::/job/step", ".", ("memory.max", "memory.current"), "inactive_file"),
        ("4:cpu,memory:/job/step", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_inactive_file"),
    ],
)
def test_the_limit_of_an_enclosing_cgroup_counts(tmp_path, line, root, names, cache):
    (tmp_path / "cgroup").write_text(f"2:pids:/other\n{line}\n")
    for folder, limit in (("job/step", "max"), ("job", "1000")):
        (tmp_path / root / folder).mkdir(parents=True, exist_ok=True)
        for name, text in zip((*names, "memory.stat"), (limit, "700", f"anon 600\n{cache} 100"), strict=True):
            (tmp_path / root / folder / name).write_text(text + "\n")
    assert host_memory(tmp_path / "cgroup", tmp_path) == (1000, 400)
