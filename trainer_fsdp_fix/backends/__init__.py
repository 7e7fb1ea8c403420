"""Live models and optimizers as pieces, one module for each way of sharding them."""
