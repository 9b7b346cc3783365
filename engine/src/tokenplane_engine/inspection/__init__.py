"""Tells what a model needs of a device, from its configuration and without its weights."""
