"""Lets Axolotl, which takes CUDA for granted, run on CPU ranks. Nothing here concerns saving or loading."""

import sys
from unittest import mock

import wrapt

# Its Triton kernels for reinforcement learning, which every run imports.
sys.modules["axolotl.monkeypatch.trainer.utils"] = mock.MagicMock()


@wrapt.when_imported("accelerate.parallelism_config")
def _build_meshes_on_the_cpu(module):
    upstream = module.ParallelismConfig.build_device_mesh
    module.ParallelismConfig.build_device_mesh = lambda config, _device_type: upstream(config, "cpu")
