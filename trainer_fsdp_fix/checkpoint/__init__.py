"""Saving and loading on all ranks, independent of transformers and accelerate. Start at `manager`."""
