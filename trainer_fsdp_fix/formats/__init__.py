"""What is in each kind of file: the manifest, safetensors, pickles and other programs' checkpoints."""
