"""A live model's weights under the names and in the files that transformers and PEFT use."""
