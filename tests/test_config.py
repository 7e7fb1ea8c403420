"""Values of `FSDPSafeConfig`."""

import torch

from trainer_fsdp_fix.config import parse_dtype


def test_dtypes():
    assert {parse_dtype(name) for name in ("BF16", "torch.bfloat16", torch.bfloat16)} == {torch.bfloat16}
