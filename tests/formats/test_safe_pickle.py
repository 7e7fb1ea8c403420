"""Pickles that hold data and no code."""

import fractions

import numpy as np
import pytest
import torch

from trainer_fsdp_fix import CheckpointError
from trainer_fsdp_fix.formats import safe_pickle


def test_pickles_hold_data_and_no_code(tmp_path):
    (tmp_path / "good").write_bytes(safe_pickle.encode({"array": np.arange(3), "number": np.float32(2)}, "state"))
    assert safe_pickle.load(tmp_path / "good")["array"].tolist() == [0, 1, 2]
    with pytest.raises(CheckpointError, match=r"fractions\.Fraction"):
        safe_pickle.encode(fractions.Fraction(1, 2), "state")
    torch.save(fractions.Fraction(1, 2), tmp_path / "bad")
    with pytest.raises(CheckpointError, match="add_safe_globals"):
        safe_pickle.load(tmp_path / "bad")
