"""Reading and writing a shard by the positions of the whole tensor."""

import torch

from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey, TensorSpec

KEY = TensorKey("model", "weight")


def rows_of(whole):
    return LocalShard(KEY, TensorSpec.of(whole), Region(4, 12), whole[1:3])


def test_a_read_gives_the_bytes_of_those_elements():
    whole = torch.arange(16.0).view(4, 4)
    shard, part = rows_of(whole), Region(6, 9)
    assert shard.read(part).view(torch.float32).tolist() == [6, 7, 8]
    assert shard.read(part).data_ptr() == whole[1, 2].data_ptr()
    assert shard.read(part, torch.bfloat16).view(torch.bfloat16).tolist() == [6, 7, 8]


def test_a_write_changes_those_elements_of_the_live_tensor_whatever_its_strides():
    whole = torch.zeros(4, 4).T
    rows_of(whole).write(Region(6, 9), torch.tensor([1, 2, 3]))
    assert whole.flatten().tolist() == [0] * 6 + [1, 2, 3] + [0] * 7


def test_a_channels_last_shard_counts_elements_as_they_lie_in_memory():
    whole = torch.arange(24.0).view(1, 2, 3, 4)
    memory = whole.contiguous(memory_format=torch.channels_last).as_strided((24,), (1,))
    shard = LocalShard(KEY, TensorSpec.of(whole), Region(5, 17), memory[5:17], dim_order=(0, 2, 3, 1))
    assert torch.equal(shard.part_of(whole), shard.data)


def test_keys_and_specs_in_messages():
    assert str(KEY) == "weight"
    assert str(TensorKey("optimizer", "weight", "exp_avg")) == "weight (optimizer state exp_avg)"
    assert str(TensorSpec(torch.bfloat16, (2, 3))) == "bfloat16[2, 3]"
