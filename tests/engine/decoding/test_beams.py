"""Beam search against transformers and against brute force, and the pages that beams and samples share."""

import pytest

from tests.support.beams import STOPS, beams, transformers_beams
from tests.support.stand_ins import Gate, Rigid
from tests.support.tiny_models import greedy, oracle, oracle_logprobs, random_tokens
from tokenplane import InvalidInputError
from tokenplane_engine import SamplingParams
from tokenplane_engine.decoding.batch import assemble, decoder_steps
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.scheduling.tree import DraftTree

PROMPT = random_tokens(21)


@pytest.mark.parametrize("width", [2, 5])
@pytest.mark.parametrize(
    "more", [{}, {"length_penalty": 0.0}, {"length_penalty": 2.0}, {"repetition_penalty": 1.5}], ids=str
)
def test_a_fixed_width_gives_transformers_beams(open_llm, tiny, width, more):
    llm, model = open_llm(kv_cache_dtype="float32"), oracle(tiny)
    for seed in range(4):
        prompt = random_tokens(5 + 9 * seed, seed)
        tokens, scores = transformers_beams(model, prompt, width, 12, STOPS, **more)
        (result,) = llm.generate([prompt], beams(width, 12, stop_token_ids=STOPS, **more))
        assert [output.token_ids for output in result.outputs] == tokens
        assert [output.score for output in result.outputs] == pytest.approx(scores, abs=1e-4)
        assert [output.finish_reason for output in result.outputs] == [
            "stop" if row[-1] in STOPS else "length" for row in tokens
        ]


@pytest.mark.parametrize("widths", [[2, 4, 8], [6, 1, 3], [1, 1, 5, 2]], ids=str)
def test_a_width_for_each_step_gives_what_brute_force_does(open_llm, tiny, widths):
    model, live = oracle(tiny), [(0.0, [])]
    for step in range(6):
        rows = [(total, tokens, oracle_logprobs(model, PROMPT + tokens)[-1]) for total, tokens in live]
        longer = [(total + gain, [*tokens, token]) for total, tokens, row in rows for token, gain in enumerate(row)]
        live = sorted(longer, reverse=True)[: widths[min(step, len(widths) - 1)]]
    (result,) = open_llm(kv_cache_dtype="float32").generate([PROMPT], beams(widths, 6, logprobs=2))
    assert [output.token_ids for output in result.outputs] == [tokens for _, tokens in live]
    for output, (total, tokens) in zip(result.outputs, live, strict=True):
        assert output.score == pytest.approx(total / 6, abs=1e-4)
        assert sum(row[token] for row, token in zip(output.logprobs, tokens, strict=True)) == pytest.approx(
            total, abs=1e-3
        )
        assert {len(row) for row in output.logprobs} <= {2, 3}


@pytest.mark.parametrize(
    "settings",
    [
        {"block_size": 4, "num_blocks": 9},
        {"block_size": 4, "num_blocks": 9, "enable_prefix_caching": False},
        {"max_num_seqs": 1},
        {"max_num_seqs": 3, "max_num_batched_tokens": 5, "block_size": 1},
        {"speculative": {"method": "ngram", "prompt_lookup_min": 1}},
        {"backend": Rigid, "num_blocks": 3, "kv_cache_dtype": "float16"},
    ],
    ids=str,
)
def test_beams_and_samples_are_the_same_however_little_room_they_have(open_llm, settings):
    prompts = [PROMPT, PROMPT[:8], [1], PROMPT]
    params = [beams(4, stop_token_ids=STOPS), greedy(12, n=5, temperature=1, seed=0), beams([2, 7]), greedy(9)]
    expected, llm = open_llm().generate(prompts, params), open_llm(**settings)
    for found, wanted in zip(llm.generate(prompts, params), expected, strict=True):
        assert [output.token_ids for output in found.outputs] == [output.token_ids for output in wanted.outputs]
    assert llm.stats().free_blocks == llm.stats().total_blocks


@pytest.mark.parametrize("params", [beams(6, 3), greedy(3, n=6, temperature=1)], ids=["beams", "samples"])
def test_the_prompt_is_run_once_and_its_pages_are_shared(open_llm, params):
    llm = open_llm(enable_prefix_caching=False, block_size=16, num_blocks=6 + 6)
    assert len(llm.generate([random_tokens(6 * 16 + 5)], params)[0].outputs) == 6
    assert (llm.stats().computed_tokens, llm.stats().preemptions) == (6 * 16 + 5 + 2 * 6, 0)


def test_a_stop_string_ends_a_beam_and_a_stream_gets_each_beam_whole(open_llm):
    llm = open_llm()
    letters = dict.fromkeys(llm.generate("abcd", greedy(1))[0].prompt_token_ids[1:], 8.0)
    params = beams(4, 8, stop=["ab", "c"], logit_bias=letters, prompt_logprobs=0)
    (result,), pieces = llm.generate("hi", params), list(llm.stream("hi", params))
    assert [(p.index, p.text, p.token_ids) for p in pieces] == [(o.index, o.text, o.token_ids) for o in result.outputs]
    assert "stop" in {output.finish_reason for output in result.outputs}
    assert not any(stop in output.text for output in result.outputs for stop in params.stop)
    assert result.prompt_logprobs == llm.generate("hi", greedy(1, prompt_logprobs=0))[0].prompt_logprobs


def test_a_cancelled_search_gives_its_beams_so_far(open_llm):
    gate = Gate()
    llm = open_llm(extensions=[gate])
    handle = llm.submit(PROMPT, beams(3, 50))
    gate.reached.wait(60)
    handle.cancel()
    gate.opened.set()
    found, expected = handle.result(60).outputs, llm.generate([PROMPT], beams(3, 2))[0].outputs
    assert [(o.token_ids, o.finish_reason) for o in found] == [(o.token_ids, "cancelled") for o in expected]
    assert llm.stats().free_blocks == llm.stats().total_blocks


@pytest.mark.parametrize(
    "given", [{"beam_width": 0}, {"beam_width": []}, {"beam_width": [2, 300]}, {"temperature": 0.5}, {"n": 2}], ids=str
)
def test_what_cannot_go_with_beams_is_refused_by_name(given):
    with pytest.raises(InvalidInputError, match=next(iter(given))):
        SamplingParams(**{"beam_width": 2} | given)


def test_decoder_steps_list_the_entries_that_need_them_in_request_order():
    steps = decoder_steps([(5, 3), (2, 1), (7, 2)], 1)
    assert [[slot for slot, _ in step] for step in steps] == [[5, 2, 7], [5, 7], [5]]
    assert decoder_steps([(9, 5), (1, 2)], 2) == [
        [(9, range(2)), (1, range(2))],
        [(9, range(2, 4))],
        [(9, range(4, 5))],
    ]
    assert decoder_steps([], 1) == []
    with pytest.raises(ValueError, match="entry 4 has 0"):
        decoder_steps([(4, 0)], 1)


def test_the_assembly_gives_each_slot_its_rows_and_the_inputs_of_its_mode():
    prefilling, scored, drafted, tree = (
        TokenSequence([1, 2, 3, 4]),
        TokenSequence([5, 6, 7]),
        TokenSequence([8]),
        DraftTree([[1, 2], [3]]),
    )
    drafted.append(9)
    batch = assemble([Chunk(prefilling, 0, 3, 0), Chunk(scored, 0, 3, 3), Chunk(drafted, 1, 4, 4, tree)], 4)
    assert [entry[1:] for entry in batch.entries] == [
        (0, 0, 0, 0, 0, None, 4),
        (3, 0, 3, 2, 0, None, None),
        (6, 3, 4, 0, 1, tree, None),
    ]
    assert batch.steps == [[(batch.entries[1], range(3)), (batch.entries[2], range(4))]]
