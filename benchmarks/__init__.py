"""Tokenplane beside llama.cpp and CTranslate2, on the same weights and threads, in one run."""
