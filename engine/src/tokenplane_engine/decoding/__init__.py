"""Chooses each request's next tokens from a step's logits, and decides when its outputs end."""
