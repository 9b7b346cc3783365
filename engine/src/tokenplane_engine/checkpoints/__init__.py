"""Finds and reads a model's files. The readers know file formats, and no model family.

Model folders are data: nothing in them is run.
"""
