"""Readers of what transformers, accelerate, torch and DeepSpeed write. Each only says where the pieces lie."""
