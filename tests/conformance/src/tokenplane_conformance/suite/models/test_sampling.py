"""A tiny model whose tokens stay on the device. Under `overlaps_steps`, its steps overlap too.

The other tests of models ask for every log-probability, and so make the engine read the logits of each step.
"""

import numpy as np
import pytest

from tokenplane_conformance.harness.tiny_model import VOCABULARY, TinyModel, small_engine
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.rules import expect
from tokenplane_engine import SamplingParams

SCORED = "a model's log-probabilities are those of float64, for the tokens that it drew"
DRAWN = "a token is among the top k of float64, after the bias and the penalties for the tokens before it"


def request(rig, number):
    """A large bias leaves a few tokens, so that only the penalties keep an output from repeating one."""
    favoured = rig.rng.permutation(VOCABULARY)[:6].tolist()
    edits = {"logit_bias": dict.fromkeys(favoured, 20), "presence_penalty": 2, "frequency_penalty": 1}
    draw = {"temperature": 1, "top_k": 2, "seed": number} if number % 2 else {"temperature": 0}
    length = int(rig.rng.integers(4, 9))
    return SamplingParams(max_tokens=length, ignore_eos=True, logprobs=3, **draw, **(edits if number % 3 else {}))


@pytest.mark.sampling
def test_drawn_tokens_and_their_penalties_carry_over_from_step_to_step(rig):
    model, (settings, unit) = TinyModel(rig, "llama"), small_engine(rig)
    params = [request(rig, number) for number in range(6)]
    with model.engine(**settings) as llm:
        results = llm.generate([model.tokens(max(1, unit - rig.rng.integers(0, 3))) for _ in params], params)
        exact, slack = model.expected(llm, results)
    for number, (result, own, rows) in enumerate(zip(results, params, exact, strict=True)):
        (output,), times = result.outputs, np.zeros(VOCABULARY)
        for token, reported, row in zip(output.token_ids, output.logprobs, rows[-own.max_tokens :], strict=True):
            what = f"token {int(times.sum())} of request {number}"
            found = np.array(list(reported.values()))
            Estimate(row[list(reported)], np.full(len(found), slack)).check(found, SCORED, what)
            edited = row - own.presence_penalty * (times > 0) - own.frequency_penalty * times
            edited[list(own.logit_bias or {})] += 20
            better = np.count_nonzero(edited > edited[token] + 2 * slack)
            expect(better < (own.top_k or 1), DRAWN, f"{better} tokens are likelier than {what}")
            times[token] += 1
