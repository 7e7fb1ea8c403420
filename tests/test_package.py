"""Importing the package."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.integration


def test_importing_the_package_patches_nothing():
    script = """
import sys, trainer_fsdp_fix as package
assert "torch" not in sys.modules
import accelerate, transformers, transformers.trainer
from torch.distributed.fsdp._flat_param import FlatParamHandle
owners = (transformers.Trainer, transformers.HfArgumentParser, transformers.trainer, accelerate.Accelerator,
          accelerate.state.AcceleratorState, FlatParamHandle)
before = [dict(vars(owner)) for owner in owners]
[getattr(package, name) for name in package.__all__]
assert before == [dict(vars(owner)) for owner in owners]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
