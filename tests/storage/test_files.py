"""Writing, reading and linking single files."""

import os

import numpy as np
import pytest

from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.checksum import BLOCK


def test_checksums_do_not_depend_on_how_a_file_was_written(tmp_path):
    data = np.random.default_rng(0).bytes(BLOCK + 1000)
    writer = files.FileWriter(tmp_path / "file", len(data))
    for part in (data[:7], data[7 : BLOCK + 1], data[BLOCK + 1 :]):
        writer.write(part)
    digest = writer.finish()
    assert len(digest.checksums) == 2
    assert digest == files.sync_and_checksum(tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == data


def test_writing_over_a_hard_link_leaves_the_other_name_alone(tmp_path):
    old, new = tmp_path / "old", tmp_path / "folder/new"
    assert files.link_if_intact(old, new, files.write_file(old, b"frozen"))
    assert os.path.samefile(old, new)
    before = files.stamp(new)
    files.write_file(new, b"thawed")
    assert (old.read_bytes(), new.read_bytes()) == (b"frozen", b"thawed")
    assert files.stamp(old) == before != files.stamp(new)


def test_a_changed_or_missing_file_is_not_linked(tmp_path):
    digest = files.write_file(tmp_path / "changed", b"frozen")
    (tmp_path / "changed").write_bytes(b"frozem")
    for name in ("changed", "missing"):
        assert not files.link_if_intact(tmp_path / name, tmp_path / "new", digest)
    assert files.stamp(tmp_path / "new") is None


def test_a_read_fills_the_whole_buffer_or_fails(tmp_path):
    (tmp_path / "file").write_bytes(b"0123456789")
    buffer = bytearray(4)
    files.read_into(tmp_path / "file", 6, memoryview(buffer))
    assert buffer == b"6789"
    with pytest.raises(OSError, match="ends too early"):
        files.read_into(tmp_path / "file", 7, memoryview(buffer))


def test_a_walk_is_sorted_and_lists_links_only_on_request(tmp_path):
    for name in ("b", "a/inner", ".hidden"):
        files.write_file(tmp_path / name, b"")
    (tmp_path / "link").symlink_to("b")
    assert list(files.walk(tmp_path)) == [".hidden", "a/inner", "b"]
    assert list(files.walk(tmp_path, links=True)) == [".hidden", "a/inner", "b", "link"]
