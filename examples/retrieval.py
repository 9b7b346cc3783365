"""Answers a question from a few documents: it indexes them, searches, reranks, and asks a chat model.

Start one server for all three models, and then run this with `pip install openai numpy`:

tokenplane serve --config examples/retrieval.yaml
python examples/retrieval.py "Which bird makes the longest migration?"
"""

import argparse
import os
from typing import Any

import numpy as np
import numpy.typing as npt
from openai import OpenAI

DOCUMENTS = [
    "The Arctic tern makes the longest migration of any bird, from the Arctic to the Antarctic and back.",
    "Many birds migrate in autumn, and find their way by the sun and the stars.",
    "The ostrich is the largest bird. It cannot fly, but it runs faster than any other.",
    "Monarch butterflies migrate from Canada to the mountains of Mexico.",
    "Sourdough bread rises because wild yeast in the dough gives off carbon dioxide.",
    "Water boils at a lower temperature on a mountain, where the air pressure is lower.",
    "The Moon's gravity is the main cause of the tides.",
    "A violin has four strings, which are tuned in fifths.",
]
CANDIDATES = 4
"""How many documents the search hands to the reranker, which is slower and more exact."""


def embed(client: OpenAI, model: str, texts: list[str]) -> npt.NDArray[np.float64]:
    """Return a unit vector for each text."""
    vectors = np.array([item.embedding for item in client.embeddings.create(model=model, input=texts).data])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def rerank(client: OpenAI, model: str, question: str, documents: list[str]) -> str:
    """Return the document that answers the question best. OpenAI has no such route, so its client has no method."""
    body = {"model": model, "query": question, "documents": documents, "top_n": 1}
    response: Any = client.post("/rerank", body=body, cast_to=object)
    best: int = response["results"][0]["index"]
    return documents[best]


def answer(client: OpenAI, model: str, question: str, source: str) -> str | None:
    """Have the chat model answer from one document."""
    prompt = f"{source}\n\nUsing the text above, answer in one sentence: {question}"
    reply = client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": prompt}], temperature=0, max_tokens=40
    )
    return reply.choices[0].message.content


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a question from a few documents.")
    parser.add_argument("question")
    parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
    arguments = parser.parse_args()
    question = arguments.question

    with OpenAI(base_url=arguments.base_url, api_key=os.environ.get("TOKENPLANE_API_KEY", "unused")) as client:
        chat_model = client.models.list().data[0].id
        index = embed(client, "embedder", DOCUMENTS)
        similarities = index @ embed(client, "embedder", [question])[0]
        candidates = [DOCUMENTS[place] for place in np.argsort(-similarities)[:CANDIDATES]]
        source = rerank(client, "reranker", question, candidates)
        print("Source:", source)
        print("Answer:", answer(client, chat_model, question, source))


if __name__ == "__main__":
    main()
