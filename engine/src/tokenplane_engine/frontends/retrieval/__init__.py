"""Implements the routes for retrieval: embeddings, as OpenAI has them, and reranking, as Jina, Cohere and vLLM do."""
