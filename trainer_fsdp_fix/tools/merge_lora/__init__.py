"""What `export --merge-lora` does: writes a base model with a checkpoint's LoRA adapter merged into its weights.

- `adapter` reads the adapter, and refuses those that no merge can reproduce.
- `base` finds the base model's files, and builds the model that was trained, on the meta device.
- `layers` has PEFT put the adapter on that model, and describes how to compute each merged weight.
- `sources` finds the stored values that those computations need, and checks them.
- `write` streams the result to files. Only then is anything merged, one layer at a time.

peft is optional, so it is imported inside the functions that use it.
"""

from trainer_fsdp_fix.tools.merge_lora.write import write_merged_model

__all__ = ["write_merged_model"]
