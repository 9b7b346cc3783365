"""Puts a model's weights on a device."""
