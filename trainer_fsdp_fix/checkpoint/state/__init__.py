"""The stateful items that a checkpoint is made of. Each module saves and loads one kind."""
