import fractions

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer_fsdp_fix import CheckpointError
from trainer_fsdp_fix.storage import files, pickles, retention


def test_checksums_do_not_depend_on_how_a_file_was_written(tmp_path):
    data = np.random.default_rng(0).bytes(files.BLOCK + 1000)
    writer = files.FileWriter(tmp_path / "file", len(data))
    for part in (data[:7], data[7 : files.BLOCK + 1], data[files.BLOCK + 1 :]):
        writer.write(part)
    digest = writer.finish()
    assert len(digest.checksums) == 2
    assert digest == files.adopt(tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == data


def test_pickles_hold_data_and_no_code(tmp_path):
    (tmp_path / "good").write_bytes(pickles.encode({"array": np.arange(3), "number": np.float32(2)}, "state"))
    assert pickles.load(tmp_path / "good")["array"].tolist() == [0, 1, 2]
    with pytest.raises(CheckpointError, match=r"fractions\.Fraction"):
        pickles.encode(fractions.Fraction(1, 2), "state")
    torch.save(fractions.Fraction(1, 2), tmp_path / "bad")
    with pytest.raises(CheckpointError, match="add_safe_globals"):
        pickles.load(tmp_path / "bad")


@given(st.lists(st.integers(0, 9), unique=True), st.integers(1, 5), st.sets(st.integers(0, 9), max_size=2))
def test_retention_keeps_the_protected_and_the_newest(names, limit, protected):
    expired = retention.expired(names, limit, protected)
    kept = [name for name in names if name not in expired]
    assert protected & set(names) <= set(kept)
    assert len(kept) == max(min(limit, len(names)), len(protected & set(names)))
    assert expired == [name for name in names if name not in protected][: len(expired)]
