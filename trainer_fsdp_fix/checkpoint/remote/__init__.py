"""The remote tier: checkpoints in a bucket or on a second filesystem. Start at `tier`; `upload` has the protocol."""
