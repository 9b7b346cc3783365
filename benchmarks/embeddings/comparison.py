"""Finds each peer's fastest settings, and then times the engines in turns."""

import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from benchmarks.embeddings.work import MAX_TOKENS, MODEL, mixed_texts
from benchmarks.models import CACHE
from benchmarks.speed.process import Call, started
from tokenplane import Array
from tokenplane_engine.checkpoints.source import find_model

Settings = dict[str, Any]

_TEXTS, _TRIAL_TEXTS, _WARM_UP_TEXTS = 512, 192, 32
_FINALISTS = 3
"""A trial is short and noisy, so this many of a peer's settings run in every round. Its best median counts."""
_LEAST_COSINE = 0.9999
_CHOICES: dict[str, dict[str, tuple[Any, ...]]] = {
    "ONNX Runtime": {"graph": ("exported", "Attention", "MultiHeadAttention"), "batch_tokens": (128, 256, 512, 2048)},
    "llama.cpp": {"file_type": ("F32", "F16"), "flash_attention": (False, True), "batch_tokens": (64, 128, 256, 512)},
}


def measure_embeddings(threads: int, rounds: int) -> dict[str, Any]:
    folder, texts = find_model(MODEL), mixed_texts(_TEXTS)
    entrants: list[tuple[str, Settings]] = [("Tokenplane", {})]
    for peer in _CHOICES:
        entrants += [(peer, settings) for settings in _finalists(peer, folder, threads, texts)]
    with ExitStack() as stack:
        calls = [stack.enter_context(_worker(threads)) for _ in entrants]
        for call, (engine, settings) in zip(calls, entrants, strict=True):
            _open(call, engine, folder, threads, settings)
            call("seconds", texts=texts)
        vectors = [np.array(call("vectors")) for call in calls]
        results: list[dict[str, Any]] = [
            {"engine": engine, "settings": settings, "difference": difference(engine, own, vectors[0]), "rates": []}
            for (engine, settings), own in zip(entrants, vectors, strict=True)
        ]
        for _ in range(rounds):
            for call, result in zip(calls, results, strict=True):
                result["rates"].append(len(texts) / call("seconds", texts=texts))
    results.sort(key=lambda result: median(result["rates"]))
    fastest = {result["engine"]: result for result in results}
    return {"lengths": _lengths(folder, texts), "engines": {name: fastest[name] for name in ("Tokenplane", *_CHOICES)}}


def difference(engine: str, vectors: Array, ours: Array) -> float:
    """Return the largest difference in any element of two engines' unit vectors. Raise if they do not agree."""
    cosines = (vectors * ours).sum(axis=1)
    if not cosines.min() >= _LEAST_COSINE:
        raise RuntimeError(f"{engine} disagrees on text {cosines.argmin()}: the cosine is {cosines.min():.5f}")
    return float(abs(vectors - ours).max())


def _finalists(peer: str, folder: Path, threads: int, texts: list[str]) -> list[Settings]:
    timed = []
    with _worker(threads) as call:
        for settings in _all_settings(peer, threads):
            _open(call, peer, folder, threads, settings)
            call("seconds", texts=texts[-_WARM_UP_TEXTS:])
            rate = _TRIAL_TEXTS / call("seconds", texts=texts[:_TRIAL_TEXTS])
            print(f"  {peer}, {settings}: {rate:.0f} texts/s", file=sys.stderr)
            timed.append((rate, settings))
    timed.sort(key=lambda trial: -trial[0])
    return [settings for _, settings in timed[:_FINALISTS]]


def _all_settings(peer: str, threads: int) -> Iterator[Settings]:
    """The threads either share each batch, or each is a replica that runs batches of its own."""
    choices = _CHOICES[peer] | {"replicas": tuple({1, threads})}
    for values in itertools.product(*choices.values()):
        yield dict(zip(choices, values, strict=True))


def _worker(threads: int) -> AbstractContextManager[Call]:
    # The tokenizers library would otherwise use every core.
    return started("benchmarks.embeddings.worker", environment=os.environ | {"RAYON_NUM_THREADS": str(threads)})


def _open(call: Call, engine: str, folder: Path, threads: int, settings: Settings) -> None:
    cache = CACHE / MODEL.split("/")[-1]
    cache.mkdir(parents=True, exist_ok=True)
    call("open", engine=engine, folder=str(folder), cache=str(cache), threads=threads, settings=settings)


def _lengths(folder: Path, texts: list[str]) -> list[int]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    return [len(encoding.ids) for encoding in tokenizer.encode_batch(texts)]
