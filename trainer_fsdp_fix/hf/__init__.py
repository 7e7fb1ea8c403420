"""Everything that touches transformers, accelerate and PEFT."""
