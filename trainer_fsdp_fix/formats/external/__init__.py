"""Readers of the checkpoints of transformers, accelerate, torch and DeepSpeed. They only locate tensors."""
