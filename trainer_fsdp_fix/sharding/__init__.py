"""Shards of named tensors, and the arithmetic on their regions. No I/O and no collectives."""
