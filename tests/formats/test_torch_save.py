"""Locating the tensors in files that the real `torch.save` wrote."""

import argparse
import fractions
import io
import pickle
import zipfile

import pytest
import torch

from tests.support.stored import tensor_at
from trainer_fsdp_fix import DamagedCheckpointError
from trainer_fsdp_fix.formats import torch_save
from trainer_fsdp_fix.formats.torch_save import Placeholder
from trainer_fsdp_fix.sharding.shard import TensorSpec

BOTH_FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
BASE = torch.arange(24.0).view(4, 6)
TENSORS = {
    "whole": BASE,
    "rows": BASE[1:3],
    "columns": BASE[:, 2:5],
    "transposed": BASE.T,
    "expanded": torch.arange(3).expand(2, 3),
    "parameter": torch.nn.Parameter(BASE + 1),
    "bfloat16": BASE.bfloat16(),
    "bool": BASE > 7,
    "empty": torch.empty(0, 3),
    "scalar": torch.tensor(7.5),
}


class Items(dict):
    pass


class Entries(list):
    pass


def saved(value, zipped=True):
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=zipped)
    return buffer.getvalue()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.pt"


@BOTH_FORMATS
@pytest.mark.parametrize("before", [b"", b"another chunk"], ids=["whole file", "part of a file"])
def test_each_tensor_is_where_it_is_said_to_be(path, zipped, before):
    data = saved(TENSORS, zipped)
    path.write_bytes(before + data + before)
    places = torch_save.read(path, len(before), len(data))
    actual = {name: tensor_at(path, place) for name, place in places.items()}
    torch.testing.assert_close(actual, TENSORS, rtol=0, atol=0)
    assert {name for name, place in places.items() if place.strides} == {"columns", "transposed", "expanded"}
    assert {name: place.value for name, place in places.items() if place.value is not None} == {"scalar": 7.5}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16])
def test_types_whose_storage_is_untyped(path, dtype):
    tensor = BASE.to(dtype)[1:]
    torch.save(tensor, path)
    place = torch_save.read(path)
    assert place.spec == TensorSpec.of(tensor)
    assert torch.equal(tensor_at(path, place).float(), tensor.float())


def test_plain_data_comes_back_as_it_was(path):
    value = {"set": {1, 2}, "size": torch.Size([2, 3]), "dtype": torch.bfloat16, "nested": [(1.5, None, "a")]}
    torch.save(value, path)
    assert torch_save.read(path) == value


@BOTH_FORMATS
def test_code_in_a_file_is_not_run(path, tmp_path, zipped):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    path.write_bytes(saved(MakesAFile(), zipped))
    assert torch_save.read(path).args == (str(tmp_path / "made"), "w")
    assert not (tmp_path / "made").exists()


def test_unknown_objects_keep_their_state_and_can_be_sent_to_another_rank(path):
    torch.save([argparse.Namespace(rate=0.1), fractions.Fraction, Items(a=1), Entries([1, 2])], path)
    namespace, kind, items, entries = pickle.loads(pickle.dumps(torch_save.read(path)))
    assert (namespace.name, namespace.state) == ("argparse.Namespace", {"rate": 0.1})
    assert kind.name == "fractions.Fraction"
    assert type(items) is type(entries) is Placeholder


@BOTH_FORMATS
@pytest.mark.parametrize("kept", [0, 0.1, 0.5, 0.99])
def test_a_file_that_is_cut_short_is_damaged(path, zipped, kept):
    data = saved({"weight": torch.ones(1000)}, zipped)
    path.write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(DamagedCheckpointError, match=r"not a whole file of torch\.save"):
        torch_save.read(path)


@pytest.mark.parametrize(
    ("compression", "kept", "message"),
    [(zipfile.ZIP_DEFLATED, None, "compressed"), (zipfile.ZIP_STORED, -4, "outside its storage")],
)
def test_an_archive_that_was_repacked_is_refused(path, compression, kept, message):
    with zipfile.ZipFile(io.BytesIO(saved(BASE))) as old, zipfile.ZipFile(path, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[:kept] if "/data/" in name else old.read(name))
    with pytest.raises(DamagedCheckpointError, match=message):
        torch_save.read(path)


def test_a_missing_file_is_not_called_damaged(path):
    with pytest.raises(FileNotFoundError):
        torch_save.read(path)


def test_a_plain_pickle(path):
    data = pickle.dumps(argparse.Namespace(size=torch.Size([2])))
    path.write_bytes(data)
    assert torch_save.read_pickle(path).state == {"size": (2,)}
    path.write_bytes(data[:-3])
    with pytest.raises(DamagedCheckpointError, match="not a whole pickle"):
        torch_save.read_pickle(path)
