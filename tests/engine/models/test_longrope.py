"""With longrope, a sequence takes other rotations at all its positions once it outgrows the short context."""

import numpy as np
import pytest

from tests.support.beams import STOPS, beams, transformers_beams
from tests.support.stand_ins import Rigid
from tests.support.tiny_families import LONGROPE_SWITCH, family_oracle, save_family
from tests.support.tiny_models import VOCAB, edit_json, engine_logprobs, greedy, oracle_logprobs, random_tokens

IDS = random_tokens(70)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("longrope"), "phi3/longrope")


@pytest.mark.parametrize("settings", [{}, {"backend": Rigid}], ids=["cpu", "fixed shapes"])
def test_each_token_is_that_of_a_whole_forward_pass(open_llm, folder, settings):
    """The prompts share their first blocks, which a short sequence and a long one must not take from each other."""
    llm, model = open_llm(folder, kv_cache_dtype="float32", **settings), family_oracle(folder)
    lengths = (20, LONGROPE_SWITCH - 4, LONGROPE_SWITCH, LONGROPE_SWITCH + 1, 70)
    for _ in range(2):
        for result in llm.generate([IDS[:length] for length in lengths], greedy(7, logprobs=VOCAB)):
            (output,) = result.outputs
            for step, row in enumerate(output.logprobs):
                expected = oracle_logprobs(model, result.prompt_token_ids + output.token_ids[:step])[-1]
                np.testing.assert_allclose([row[token] for token in range(VOCAB)], expected, atol=2e-4)
    assert llm.stats().prefix_hit_tokens > 0


def test_beams_cross_the_switch_together(open_llm, folder):
    prompt = IDS[: LONGROPE_SWITCH - 3]
    (result,) = open_llm(folder, kv_cache_dtype="float32").generate([prompt], beams(3, 8, stop_token_ids=STOPS))
    tokens, scores = transformers_beams(family_oracle(folder), prompt, 3, 8, STOPS, use_cache=False)
    assert max(map(len, tokens)) > 4
    assert [output.token_ids for output in result.outputs] == tokens
    assert [output.score for output in result.outputs] == pytest.approx(scores, abs=1e-3)


def test_the_first_checkpoints_name_for_it_is_read(open_llm, folder, tmp_path):
    expected = engine_logprobs(open_llm(folder), IDS)
    scaling = family_oracle(folder).config.rope_parameters
    older = {"type": "su", "short_factor": scaling["short_factor"], "long_factor": scaling["long_factor"]}
    edit_json(save_family(tmp_path, "phi3/longrope") / "config.json", "rope_parameters", rope_scaling=older)
    np.testing.assert_array_equal(engine_logprobs(open_llm(tmp_path), IDS), expected)
