import fractions

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer_fsdp_fix import CheckpointError
from trainer_fsdp_fix.checkpoint.lifecycle.retention import expired
from trainer_fsdp_fix.formats import safe_pickle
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


def test_pickles_hold_data_and_no_code(tmp_path):
    (tmp_path / "good").write_bytes(safe_pickle.encode({"array": np.arange(3), "number": np.float32(2)}, "state"))
    assert safe_pickle.load(tmp_path / "good")["array"].tolist() == [0, 1, 2]
    with pytest.raises(CheckpointError, match=r"fractions\.Fraction"):
        safe_pickle.encode(fractions.Fraction(1, 2), "state")
    torch.save(fractions.Fraction(1, 2), tmp_path / "bad")
    with pytest.raises(CheckpointError, match="add_safe_globals"):
        safe_pickle.load(tmp_path / "bad")


@given(st.lists(st.integers(0, 9), unique=True), st.integers(1, 5), st.sets(st.integers(0, 9), max_size=2))
def test_retention_keeps_the_protected_and_the_newest(names, limit, protected):
    old = expired(names, limit, protected)
    kept = [name for name in names if name not in old]
    assert protected & set(names) <= set(kept)
    assert len(kept) == max(min(limit, len(names)), len(protected & set(names)))
    assert old == [name for name in names if name not in protected][: len(old)]
