"""Pickles that hold data and no code."""

import argparse
import fractions

import numpy as np
import pytest
import torch

from trainer_fsdp_fix import CheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.formats import safe_pickle


def test_pickles_hold_data_and_no_code(tmp_path):
    (tmp_path / "good").write_bytes(safe_pickle.encode({"array": np.arange(3), "number": np.float32(2)}, "state"))
    assert safe_pickle.load(tmp_path / "good")["array"].tolist() == [0, 1, 2]
    with pytest.raises(CheckpointError, match=r"fractions\.Fraction"):
        safe_pickle.encode(fractions.Fraction(1, 2), "state")
    torch.save(fractions.Fraction(1, 2), tmp_path / "bad")
    with pytest.raises(CheckpointError, match="add_safe_globals"):
        safe_pickle.load(tmp_path / "bad")


def test_classes_are_allowed_only_from_the_named_packages(tmp_path):
    path, value = tmp_path / "new/state.pt", argparse.Namespace(rank=4)
    safe_pickle.save(value, path, "state", packages=["argparse"])
    assert safe_pickle.load(path, packages=["argparse"]) == value
    for packages in ([], ["fractions"]):
        with pytest.raises(UnsupportedSetupError, match=r"argparse\.Namespace"):
            safe_pickle.load(path, packages=packages)


def test_a_function_of_a_named_package_is_not_allowed():
    with pytest.raises(UnsupportedSetupError, match=r"numpy\.save"):
        safe_pickle.encode(np.save, "state", packages=["numpy"])


def test_what_cannot_be_pickled_is_named():
    with pytest.raises(UnsupportedSetupError, match="the scheduler cannot be pickled"):
        safe_pickle.encode({"factor": lambda step: 1}, "the scheduler")


def test_the_scripts_own_allow_list_counts_and_is_left_as_it_was(tmp_path):
    with torch.serialization.safe_globals([argparse.Namespace, np.ndarray]):
        before = set(torch.serialization.get_safe_globals())
        safe_pickle.save(argparse.Namespace(rank=4), tmp_path / "state", "state")
        assert safe_pickle.load(tmp_path / "state").rank == 4
        assert set(torch.serialization.get_safe_globals()) == before


def test_a_fingerprint_depends_on_values_and_not_on_memory():
    matrix, row = torch.arange(6.0).view(2, 3), [1.5]

    def fingerprint(*values):
        return safe_pickle.fingerprint(values, "state")

    assert fingerprint(matrix, row, row) == fingerprint(matrix.T.contiguous().T, [1.5], [1.5])
    others = [matrix, matrix + 1, matrix.view(3, 2), matrix.view(torch.int32)]
    assert len(set(map(fingerprint, others))) == len(others)
