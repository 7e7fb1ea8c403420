"""From stateful items to files: plan, snapshot, write and index. Start at `pending`."""
