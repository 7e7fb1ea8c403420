"""The stand-in for the standard library's `StrEnum`."""

import json

import pytest

from trainer_fsdp_fix.checkpoint.catalog.entry import Status


@pytest.mark.core
def test_a_member_prints_and_serialises_as_its_value():
    member = Status.WEIGHTS_ONLY
    assert [str(member), f"{member:<13}|", json.dumps(member)] == ["weights only", "weights only |", '"weights only"']
