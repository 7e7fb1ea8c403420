"""The `trainer-fsdp-fix` command, one module for each subcommand. Slow imports wait until a command runs."""
