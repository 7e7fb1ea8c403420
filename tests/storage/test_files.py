import numpy as np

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
