"""Forward passes and generation on a sharded model."""

from trainer_fsdp_fix.hf.inference.sharded_inference import sharded_inference

__all__ = ["sharded_inference"]  # Keeps imports from this path working.
