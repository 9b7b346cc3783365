"""Safetensors checkpoints that are quantised already: AWQ, GPTQ, compressed-tensors, FP8 and MXFP4.

A configuration lists the schemes that a checkpoint uses, and each module's tensors say which of them it has. So the
patterns with which a configuration names modules are never run, and no reader needs to know a model's classes.
"""
