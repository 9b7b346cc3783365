"""Embeddings of texts of mixed length, against ONNX Runtime and llama.cpp."""
