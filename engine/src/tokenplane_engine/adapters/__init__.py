"""LoRA adapters: PEFT folders, and the two tiers of pages that hold their weights."""
