"""The model, the texts, and how a peer's user would batch them."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from queue import SimpleQueue

import numpy as np

from tokenplane import Array

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256
"""The model's limit. Every engine cuts a longer text to it."""
_FEWEST_WORDS, _MOST_WORDS = 4, 200

Tokens = list[int]
Replica = Callable[[list[Tokens]], Array]
"""It gives the mean hidden state of each text of a batch."""


def mixed_texts(count: int) -> list[str]:
    """Return passages of Python's language reference, from queries to whole chunks. Their lengths are log-uniform."""
    words = [word for name in sorted(topics) for word in topics[name].split() if word.strip(".,").isalpha()]
    rng = random.Random(0)
    texts = []
    for _ in range(count):
        length = round(math.exp(rng.uniform(math.log(_FEWEST_WORDS), math.log(_MOST_WORDS))))
        start = rng.randrange(len(words) - length)
        texts.append(" ".join(words[start : start + length]))
    return texts


def sorted_batches(lengths: Sequence[int], batch_tokens: int) -> Iterator[list[int]]:
    """Group the texts' numbers, longest first. A padded batch has at most `batch_tokens`, or else one text."""
    order = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    while order:
        count = max(1, batch_tokens // lengths[order[0]])
        yield order[:count]
        order = order[count:]


def embed_in_batches(texts: list[Tokens], batch_tokens: int, replicas: Sequence[Replica]) -> Array:
    """Give each batch to a replica that is free, and return unit vectors in the order of the texts."""
    free: SimpleQueue[Replica] = SimpleQueue()
    for replica in replicas:
        free.put(replica)

    def run(batch: list[int]) -> Array:
        replica = free.get()
        try:
            return replica([texts[number] for number in batch])
        finally:
            free.put(replica)

    batches = list(sorted_batches([len(text) for text in texts], batch_tokens))
    with ThreadPoolExecutor(len(replicas)) as executor:
        means = np.concatenate(list(executor.map(run, batches)))
    means = means[np.argsort(np.concatenate(batches))]
    return np.asarray(means / np.linalg.norm(means, axis=1, keepdims=True))
