"""Ranks working together: collectives that share failures, which ranks share a disk, and moving bytes."""
