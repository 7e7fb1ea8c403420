"""Ranks working together: agreement, storage domains and the transfer of bytes."""
