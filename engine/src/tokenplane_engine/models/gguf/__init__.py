"""What GGUF files of all families have in common: their usual keys, their tensors' names, and those tensors' forms."""
