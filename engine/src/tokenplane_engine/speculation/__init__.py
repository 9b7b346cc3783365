"""Speculative decoding: a drafter proposes the next tokens, and one step of the model verifies them."""
