"""Which checkpoints exist, what state each is in, and which to resume or keep. Nothing here changes a file."""
