"""Seeded random engines and requests, in which each feature is drawn with no regard to the others."""

from typing import Any, NamedTuple

import numpy as np

from tests.support import tiny_drafters as toy
from tokenplane import LoraCacheConfig
from tokenplane_engine import Prompt

LONGEST = 72
"""Of a prompt and its output."""
_WORDS = list(range(toy.FIRST, toy.FIRST + toy.WORDS))
_SCHEMA = {"type": "object", "properties": {"a": {"enum": ["bcdefg", "fghi"]}}, "additionalProperties": False}


class Ask(NamedTuple):
    prompt: Any
    params: dict
    lora: Any
    cancel_at: int | None
    """The number of the device's read at which it is cancelled."""


def draw_settings(rng):
    """Those that may change only the speed. The pools are small, so that requests push each other out."""
    block_size, sequences = rng.choice([1, 4, 7, 16]), rng.choice([2, 5, 16])
    return {
        "block_size": block_size,
        "num_blocks": -(-rng.choice([LONGEST, 2 * LONGEST, 8 * LONGEST]) // block_size),
        "max_num_seqs": sequences,
        "max_num_batched_tokens": rng.choice([16, 40, 256]),
        "enable_prefix_caching": rng.random() < 0.8,
        "trace": rng.choice(["none", "decode_only", "all"]),
        "threads": rng.choice([1, 1, 2]),
        "lora_cache": LoraCacheConfig(total_num_pages=rng.choice([1, 2, 3])),
    }


def draw_ask(rng, adapters, hidden_size):
    tokens = toy.sentences(1, 40, rng.randrange(3))[0].tolist()[: rng.randint(1, 40)]
    tokens += rng.choices(_WORDS, k=rng.randrange(6))
    features = [
        (0.25, {"beam_width": rng.choice([2, 3, [1, 4, 2]])}),
        (0.35, {"temperature": rng.choice([0.5, 1.3]), "top_p": rng.choice([None, 0.9])}),
        (0.15, {"n": 3}),
        (0.25, rng.choice([{"json_schema": _SCHEMA}, {"grammar": "start: /[b-k]{3,30}/"}])),
        (0.3, {"logprobs": 3}),
        (0.15, {"prompt_logprobs": 1}),
        (0.2, rng.choice([{"repetition_penalty": 1.3}, {"frequency_penalty": 0.4}, {"logit_bias": {_WORDS[3]: 2}}])),
        (0.2, rng.choice([{"stop": ["fg", "lm"]}, {"stop_token_ids": _WORDS[5:6], "min_tokens": 2}])),
        (0.1, {"ignore_eos": True}),
        (0.1, {"lm_head": 0}),
    ]
    params = {"temperature": 0, "seed": rng.randrange(1000), "max_tokens": rng.randint(2, LONGEST - len(tokens))}
    for chance, feature in features:
        params |= feature if rng.random() < chance else {}
    given = {"cache_salt": rng.choice(["", "", "", "other"])}
    if rng.random() < 0.1:
        row = np.random.default_rng(rng.randrange(2)).normal(size=(1, hidden_size))
        given |= {"embeddings": row, "embedding_mask": np.arange(len(tokens)) == min(5, len(tokens) - 1)}
    cancel_at = rng.randrange(1, 120) if rng.random() < 0.2 else None
    return Ask(Prompt(token_ids=tokens, **given), params, rng.choice([None, None, *adapters]), cancel_at)
