"""Finding parameters in a flat buffer that is laid out as ZeRO's are at stages 1 and 2."""

import pytest
import torch

from trainer_fsdp_fix import UnsupportedSetupError
from trainer_fsdp_fix.backends import zero_buffers
from trainer_fsdp_fix.backends.base import OptimizerParam

BUFFER = torch.arange(12.0)
# Not in the order of the buffer, as under `round_robin_gradients`.
PARAMS = {"a": BUFFER[6:].view(2, 3), "b": BUFFER[:2], "c": BUFFER[2:6].view(2, 2)}
NAMES = {id(param): name for name, param in PARAMS.items()}


def segments_in(partition):
    group = zero_buffers.Group(list(PARAMS.values()), partition.clone(), partition)
    return tuple(zero_buffers.stage_1_segments(group, NAMES))


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_the_ranks_segments_make_the_parameters(ranks):
    rebuilt = {name: torch.full_like(param, -1) for name, param in PARAMS.items()}
    for partition in BUFFER.chunk(ranks):
        for segment in segments_in(partition):
            rebuilt[segment.name].view(-1)[segment.region.slice] = partition[segment.in_param.slice]
        has_whole = zero_buffers.has_whole_tensors_only(OptimizerParam(partition, segments_in(partition)))
        assert has_whole == (ranks <= 2)
    torch.testing.assert_close(rebuilt, PARAMS, rtol=0, atol=0)


def test_a_parameter_outside_the_buffer_is_refused():
    with pytest.raises(UnsupportedSetupError, match="a no longer lies in ZeRO's flat buffer"):
        segments_in(BUFFER.clone())


def test_a_change_in_any_chunk_is_more_than_rounding(monkeypatch):
    monkeypatch.setattr(zero_buffers, "_CHUNK", 5)
    master = BUFFER / 7
    computed = master.bfloat16()
    assert zero_buffers.rounds_to(master, computed)
    computed[-1] += 1
    assert not zero_buffers.rounds_to(master, computed)
