"""From files to live shards: open, verify and read. Start at `source`."""
