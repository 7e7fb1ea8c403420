"""Puts back the two mistakes about memory layout that format 1 made."""

from trainer_fsdp_fix.backends import fsdp1, zero, zero_buffers
from trainer_fsdp_fix.backends.base import Segment
from trainer_fsdp_fix.sharding.region import EMPTY, Region


def trust_deepspeeds_table(monkeypatch):
    """Take out the fix for `round_robin_gradients`."""

    def segments(group, names):
        for param in group.params:
            if (mapping := param._hp_mapping) is None:
                yield Segment(names[id(param)], tuple(param.shape), EMPTY)
            else:
                part, place = mapping.lp_fragment_address, mapping.hp_fragment_address
                yield Segment(names[id(param)], tuple(param.shape), Region.at(part.start, part.numel), place.start)

    monkeypatch.setattr(zero_buffers, "stage_1_segments", segments)
    monkeypatch.setattr(zero.ZeROBackend, "has_diverged", lambda _: False)


def ignore_strides(monkeypatch):
    """Take out the fix for parameters that are not row-major."""
    monkeypatch.setattr(fsdp1, "_dim_order", lambda *_: ())
