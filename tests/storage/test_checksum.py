"""Checksums of blocks, against xxhash on slices of the same bytes."""

import pytest
import xxhash

from trainer_fsdp_fix.storage import checksum

BLOCK = 16


@pytest.mark.parametrize("size", [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK, 3 * BLOCK + 5])
@pytest.mark.parametrize("step", [1, 7, 100])
def test_a_stream_and_a_file_give_the_hash_of_each_block(tmp_path, monkeypatch, size, step):
    monkeypatch.setattr(checksum, "BLOCK", BLOCK)
    monkeypatch.setattr(checksum, "_READ_STEP", step)
    data, path, stream = bytes(range(size)), tmp_path / "file", checksum.Checksums()
    expected = tuple(xxhash.xxh3_64_hexdigest(data[start : start + BLOCK]) for start in range(0, size, BLOCK))
    for start in range(0, size, step):
        stream.update(data[start : start + step])
    assert stream.digest() == (size, expected)
    path.write_bytes(data)
    assert tuple(checksum.block_checksum(path, index, size) for index in range(checksum.block_count(size))) == expected
