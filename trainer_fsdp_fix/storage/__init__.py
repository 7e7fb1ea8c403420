"""Files and folders on one disk: durable writes, checksums and atomic renames."""
