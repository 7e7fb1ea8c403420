"""What is said about a file that does not match its digest."""

import pytest

from trainer_fsdp_fix.storage import checksum, files
from trainer_fsdp_fix.storage.faults import FaultKind, find_fault


@pytest.mark.parametrize("data", [b"", b"whole"])
def test_an_intact_file_has_no_fault(tmp_path, data):
    assert find_fault(tmp_path / "file", files.write_file(tmp_path / "file", data)) is None


@pytest.mark.parametrize(
    ("name", "kind", "text", "is_absent"),
    [
        ("nothing", FaultKind.MISSING, "is missing", True),
        ("folder", FaultKind.NOT_A_FILE, "is missing", True),
        ("short/below", FaultKind.NOT_A_FILE, "is missing", True),
        ("short", FaultKind.CHANGED, "has 4 bytes instead of 5", False),
        ("changed", FaultKind.CHANGED, "does not match its checksum", False),
    ],
)
def test_each_kind_of_damage(tmp_path, name, kind, text, is_absent):
    (tmp_path / "folder").mkdir()
    (tmp_path / "short").write_bytes(b"whol")
    (tmp_path / "changed").write_bytes(b"whale")
    fault = find_fault(tmp_path / name, files.write_file(tmp_path / "file", b"whole"))
    assert (fault.kind, fault.text, fault.is_absent) == (kind, text, is_absent)


def test_any_other_error_says_nothing_about_the_content(tmp_path):
    fault = find_fault(tmp_path / ("x" * 300), checksum.Digest(0, ()))
    assert (fault.kind, fault.is_absent) == (FaultKind.UNREADABLE, False)
    assert "too long" in fault.text


def test_only_the_given_blocks_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(checksum, "BLOCK", 4)
    path = tmp_path / "file"
    digest = files.write_file(path, b"aaaabbbbcc")
    path.write_bytes(b"aaaabxbbcc")
    assert [bool(find_fault(path, digest, blocks)) for blocks in ([], [0, 2], [1], None)] == [False, False, True, True]
