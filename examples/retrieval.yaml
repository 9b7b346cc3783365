# The server for retrieval.py: tokenplane serve --config examples/retrieval.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
max-model-len: 1024
embedding-model:
  embedder: sentence-transformers/all-MiniLM-L6-v2
rerank-model:
  reranker: cross-encoder/ms-marco-MiniLM-L6-v2
