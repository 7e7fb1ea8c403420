"""Switches a run from FSDP to DeepSpeed ZeRO when the hardware or a start-up drill calls for it."""
