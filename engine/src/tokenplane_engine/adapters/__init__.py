"""Reads LoRA adapters from PEFT folders, and caches their weights in a host tier and a device tier of pages."""
