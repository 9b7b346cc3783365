"""Each method of speculation on a device whose largest buffer is smaller than the drafters' matrices."""

import pytest

from tests.engine.speculation.drafts import METHODS, TRAINED, drafts_of
from tests.support import tiny_drafters as toy
from tests.support.stand_ins import limited
from tests.support.tiny_models import greedy, tokens_of

LIMIT = 15_000
"""It holds 14 rows of logits. ReDrafter's beams, and EAGLE's features of a prompt, then take several passes."""


@pytest.mark.parametrize("method", METHODS)
def test_a_drafter_drafts_what_it_does_with_no_limit(open_llm, monkeypatch, speaker, options, method):
    prompts = toy.sentences(3, 18, seed=3).tolist()
    size = {"max_verify_tree_size": 4} if method in TRAINED else {"num_speculative_tokens": 3}
    speculative = options[method] | {"adaptive": False, **size}
    seen, runs = drafts_of(monkeypatch), []
    for backend in ("reference", limited(LIMIT)):
        llm = open_llm(speaker, backend=backend, speculative=speculative, fallback=False, block_size=4, num_blocks=29)
        runs.append((tokens_of(llm.generate(prompts, greedy(10))), list(seen)))
        seen.clear()
        assert llm.stats().accepted_tokens > 0
    assert runs[1] == runs[0]


@pytest.mark.parametrize("method", METHODS)
def test_the_default_drafts_shrink_to_the_logits_that_fit(open_llm, speaker, options, method):
    prompts = toy.sentences(1, 30, seed=7).tolist()
    llm = open_llm(speaker, backend=limited(LIMIT), speculative=options[method] | {"adaptive": False}, fallback=False)
    expected = open_llm(speaker, backend="reference").generate(prompts, greedy(12))
    assert tokens_of(llm.generate(prompts, greedy(12))) == tokens_of(expected)
    assert llm.stats().accepted_tokens > 0
