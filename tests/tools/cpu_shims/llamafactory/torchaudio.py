"""Stands in for torchaudio, which LLaMA-Factory imports and does not use for text."""
