"""Reads GGUF, the one-file model format of llama.cpp.

The `gguf` package is imported inside functions: it brings in YAML and SentencePiece, which other models do not need.
"""

from tokenplane_engine.checkpoints.gguf.reader import GgufFile, read_gguf

__all__ = ["GgufFile", "read_gguf"]
