"""`save_state` and `load_state`, which connect a custom accelerate loop to the checkpoint manager."""
