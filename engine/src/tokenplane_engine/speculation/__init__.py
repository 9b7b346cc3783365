"""Speculative decoding: drafters guess the next tokens, and one pass of the model verifies them."""
