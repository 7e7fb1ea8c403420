"""Places that hold named objects: a prefix in a bucket, or a folder that is used like one."""
