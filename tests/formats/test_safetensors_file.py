"""Our headers against the safetensors library, in both directions."""

import json
import struct

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support.stored import tensor_at
from trainer_fsdp_fix import DamagedCheckpointError
from trainer_fsdp_fix.formats.safetensors_file import DTYPES, encode_header, read_header
from trainer_fsdp_fix.sharding.shard import TensorSpec

TENSORS = {
    **{name: torch.arange(8).view(2, 4).to(dtype) for name, dtype in DTYPES.items()},
    "scalar": torch.tensor(3.0, dtype=torch.float64),
    "empty": torch.empty(0, 2),
    "naïve/name": torch.ones(2),
}


def bytes_of(tensor):
    return bytes(tensor.flatten().view(torch.uint8).tolist())


def contents(tensors):
    return {name: (tensor.dtype, tensor.shape, bytes_of(tensor)) for name, tensor in tensors.items()}


def test_the_library_reads_what_we_write(tmp_path):
    path, header = tmp_path / "file", encode_header({name: TensorSpec.of(tensor) for name, tensor in TENSORS.items()})
    path.write_bytes(header + b"".join(map(bytes_of, TENSORS.values())))
    assert len(header) % 8 == 0
    assert contents(load_file(path)) == contents(TENSORS)
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_we_read_what_the_library_writes(tmp_path):
    path = tmp_path / "file"
    save_file(TENSORS, path, {"format": "pt"})
    assert contents({name: tensor_at(path, place) for name, place in read_header(path).items()}) == contents(TENSORS)


def test_a_file_that_is_cut_anywhere_is_damaged(tmp_path):
    path = tmp_path / "file"
    save_file({"weight": torch.ones(3)}, path)
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(DamagedCheckpointError, match="not a whole safetensors file"):
            read_header(path)


@pytest.mark.parametrize(
    "change",
    [{"data_offsets": [-4, 4]}, {"data_offsets": [0, 4]}, {"data_offsets": [0]}, {"dtype": "F7"}, {"shape": None}],
)
def test_a_malformed_entry_is_damaged(tmp_path, change):
    header = json.dumps({"weight": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], **change}}).encode()
    (tmp_path / "file").write_bytes(struct.pack("<Q", len(header)) + header + bytes(8))
    with pytest.raises(DamagedCheckpointError):
        read_header(tmp_path / "file")
