"""Forward passes and generation on a sharded model."""
