"""Quantises a model with the help of sample text, so that its outputs change as little as they can."""
