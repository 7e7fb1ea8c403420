"""Switches a run from FSDP to DeepSpeed ZeRO when the hardware or a failed smoke test calls for it."""
