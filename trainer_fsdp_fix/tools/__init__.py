"""The logic behind the commands, without parsing or printing."""
