"""A tiny BERT whose texts are packed into steps, compared with float64."""

import numpy as np
import pytest

import tokenplane as tp
from tokenplane_conformance.harness.tiny_encoder import TinyBert, embeddings
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.rules import expect, needs

pytestmark = pytest.mark.encoder


@pytest.mark.essential
@pytest.mark.parametrize(("pooling", "trace"), [("mean", "all"), ("cls", "none")])
def test_bert(rig, pooling, trace):
    """The first two calls take steps of one size, packed differently. The last has a text longer than a step."""
    model = TinyBert(rig, pooling)
    warmup = None if rig.capabilities.capture_anytime else tp.WarmupConfig()
    with model.engine(max_num_batched_tokens=rig.rows(64), trace=trace, warmup=warmup) as llm:
        for lengths in ([37, 1, 20], [2, 3, 30, 9, 5], [70, 1, 33]):
            model.embed_and_verify(llm, [min(length, llm.max_model_len) for length in lengths])
        expect(llm.stats().trace_replays or trace == "none", "an encoder's step can be traced", llm.stats())


def test_the_same_bits_however_texts_are_packed(rig):
    needs(rig.capabilities.batch_invariant, "it does not declare batch_invariant")
    model = TinyBert(rig, "mean")
    with model.engine() as llm:
        texts = [model.tokens(min(length, llm.max_model_len)) for length in (3, 41, 1, 17)]
        together, alone = embeddings(llm, texts), np.concatenate([embeddings(llm, [text]) for text in texts])
        needs(not llm.stats().fallbacks, "kernels fall back, and the fallback makes no such promise")
    rule = "under batch_invariant, an embedding has the same bits whatever is packed beside its text"
    Estimate.exactly(alone).check(together, rule, "the embeddings")
