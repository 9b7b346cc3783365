"""Long generations, and many requests at once, through the engine."""

import math
from functools import partial
from typing import Any

from tokenplane_conformance.envelope import ranges
from tokenplane_conformance.envelope.subject import Dimension, Shape, Subject
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.harness.tiny_hybrids import HYBRIDS
from tokenplane_conformance.harness.tiny_model import VOCABULARY, TinyModel, small_engine
from tokenplane_engine import SamplingParams

_PROMPT = 5


class _SlimLlama(TinyModel):
    """One layer, with two heads on each chip, since the oracle's attention grows with the square of the length."""

    def _build(self, hidden: int, size: int) -> None:
        chips = self._rig.chips
        self.config |= {"num_hidden_layers": 1, "num_attention_heads": 2 * chips, "num_key_value_heads": chips}
        super()._build(hidden, size)


def generate(family: str, rig: Rig, shape: Shape) -> None:
    """Tokens are drawn, since a greedy random model soon repeats one, and a wrong position then changes nothing."""
    model = HYBRIDS.get(family, _SlimLlama)(rig, family)
    requests, block = shape["requests"], rig.capabilities.default_block_size
    settings, unit = small_engine(rig, block, chunk=max(64, requests), sequences=requests)
    length = unit * math.ceil((_PROMPT + shape["tokens"]) / unit)
    length = max(length, settings["max_model_len"])
    model.config["max_position_embeddings"] = length
    settings |= {"max_model_len": length, "num_blocks": settings["max_num_seqs"] * length // block}
    params = [
        SamplingParams(temperature=2, seed=seed, max_tokens=shape["tokens"], ignore_eos=True, logprobs=VOCABULARY)
        for seed in rig.rng.integers(2**31, size=requests).tolist()
    ]
    with model.engine(**settings) as llm:
        model.verify(llm, llm.generate([model.tokens(_PROMPT) for _ in params], params), greedy=False)


def _subject(family: str, tokens: ranges.Range, **fields: Any) -> Subject:
    dimensions = {"tokens": Dimension(tokens, 3), "requests": Dimension(ranges.REQUESTS, 1)}
    return Subject(name=family, dimensions=dimensions, attempt=partial(generate, family), **fields)


SUBJECTS = [
    _subject("llama", ranges.TOKENS),
    *(_subject(family, ranges.RECURRENT_TOKENS, feature="recurrent", swept=["tokens"]) for family in HYBRIDS),
]
