"""Presents a live model and optimizer as this rank's shards, with one module for each way of sharding them."""
