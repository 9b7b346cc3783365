"""Speculation changes speed only."""

import itertools
import shutil
from collections import Counter

import numpy as np
import pytest

from tests.engine.speculation.drafts import METHODS, PROMPT, TRAINED, drafts_of
from tests.support import tiny_drafters as toy
from tests.support.command import run
from tests.support.distributions import exact_distribution
from tests.support.sound_backends import Plain
from tests.support.stand_ins import Fault, Rigid
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_models import (
    VOCAB,
    edit_json,
    greedy,
    oracle,
    oracle_logits,
    random_tokens,
    tokens_of,
)
from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError, hookimpl
from tokenplane_engine import SamplingParams
from tokenplane_engine.decoding.distribution import Truncation
from tokenplane_engine.decoding.sampling import Sampling
from tokenplane_engine.speculation.draft import DraftModel
from tokenplane_engine.speculation.pacing import Pace


@pytest.fixture(scope="module")
def adapter(speaker, tmp_path_factory):
    return save_adapter(speaker, tmp_path_factory.mktemp("adapter"), strength=0.01)


def random_requests(rng, adapter):
    stem = toy.sentences(1, 40, int(rng.integers(100)))[0].tolist()
    choices = [
        {}, {}, {"temperature": 1.0, "seed": 3}, {"temperature": 1.5, "top_p": 0.9, "seed": 4, "n": 2},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.2}, {"stop": ["hij", "d"], "min_tokens": 9},
        {"stop_token_ids": [toy.FIRST + 3], "min_tokens": 5}, {"prompt_logprobs": 1}, {"beam_width": 2},
    ]  # fmt: skip
    prompts = [stem[: rng.integers(1, 40)] + random_tokens(rng.integers(2), seed) for seed in range(len(choices))]
    params = [greedy(int(rng.integers(10, 30)), logprobs=3, **more) for more in choices]
    order = rng.permutation(len(choices))
    return [prompts[i] for i in order], [params[i] for i in order], [adapter if i % 3 == 0 else None for i in order]


@pytest.mark.parametrize(
    "seed", [pytest.param(0, marks=pytest.mark.slow), 1, pytest.param(2, marks=pytest.mark.slow), 3]
)
@pytest.mark.parametrize("method", METHODS)
def test_every_output_has_the_bits_of_plain_decoding_under_random_schedules(
    open_llm, speaker, options, adapter, method, seed
):
    rng = np.random.default_rng(seed)
    (prompts, params, loras), size = random_requests(rng, adapter), int(rng.choice([1, 4, 16]))
    expected = open_llm(speaker, max_lora_rank=8).generate(prompts, params, lora=loras)
    llm = open_llm(
        speaker,
        speculative=options[method] | {"adaptive": seed == 3},
        max_lora_rank=8,
        block_size=size,
        num_blocks=(80 if seed % 2 else 400) // size,
        max_num_seqs=[9, 4, 1, 2][seed],
        max_num_batched_tokens=[200, 16, 64, 32][seed],
        trace=["decode_only", "all", "none", "all"][seed],
        fallback=False,
    )
    for _ in range(2):  # The second time, with prefix hits.
        assert llm.generate(prompts, params, lora=loras) == expected
    stats = llm.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.prefix_hit_tokens > 0
    assert stats.preemptions > 0 or seed != 1
    assert (stats.free_blocks, stats.trace_misses) == (stats.total_blocks, 0)


def test_a_tree_under_a_sliding_window_and_quantised_weights_changes_nothing(open_llm, speaker, options, tmp_path):
    folder = shutil.copytree(speaker, tmp_path / "model")
    edit_json(folder / "config.json", model_type="mistral", sliding_window=4)
    params = greedy(300, temperature=1.0, seed=1, logprobs=VOCAB)
    llm = open_llm(folder, quantization="int8", speculative=options["eagle3"] | {"adaptive": False})
    assert llm.generate([PROMPT], params) == open_llm(folder, quantization="int8").generate([PROMPT], params)
    assert llm.stats().accepted_tokens > 100


class NoTrees(Plain):
    @hookimpl
    def supports(self, kernel):
        return kernel.feature != "tree"


@pytest.mark.parametrize("method", TRAINED)
@pytest.mark.parametrize("backend", ["reference", NoTrees], ids=str)
def test_a_backend_without_trees_gets_chains(open_llm, speaker, options, method, backend, monkeypatch):
    params = greedy(12, temperature=1.0, seed=2)
    expected = tokens_of(open_llm(speaker, kv_cache_dtype="float32").generate([PROMPT], params))
    llm = open_llm(speaker, backend=backend, speculative=options[method], fallback=False, extensions=["check"])
    seen = drafts_of(monkeypatch)
    assert tokens_of(llm.generate([PROMPT], params)) == expected
    assert all(len(paths) == max(map(len, paths)) for _, paths in seen) == (backend is NoTrees)
    assert llm.stats().accepted_tokens > 0


def test_a_backend_with_fixed_shapes_refuses(open_llm):
    with pytest.raises(UnsupportedError, match="speculative"):
        open_llm(backend=Rigid, speculative={"method": "ngram"})


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_sampling_keeps_the_distribution_and_a_biased_rule_does_not(
    open_llm, speaker, options, method, biased, monkeypatch
):
    rule, model, count = Truncation(1.5, 3, 1.0, 0.0), oracle(speaker), 1000
    shares = {(): 1.0}
    for _ in range(3):
        after = {path: exact_distribution(oracle_logits(model, [*PROMPT, *path])[-1], rule) for path in shares}
        shares = {
            (*path, t): shares[path] * row[t] for path, row in after.items() for t in np.flatnonzero(row).tolist()
        }
    monkeypatch.setattr("os.urandom", bytes)  # Unseeded, so that a draft model's guesses are random too.
    if biased:  # A guess is taken whenever the model could have drawn it, as "typical" acceptance does.
        take = Sampling.take

        def lenient(self, slot, rows, results, changes):
            sampler = self.sampler(slot.sequence)
            vars(sampler).pop("choose", None), vars(sampler).pop("verify", None)
            if (
                slot.draft
                and not rows.start
                and slot.draft.tokens[0] in results.logits(slot.first_output).argsort()[-3:]
            ):
                sampler.choose = sampler.verify = lambda *_: slot.draft.tokens[0]
            take(self, slot, rows, results, changes)

        monkeypatch.setattr(Sampling, "take", lenient)
    llm = open_llm(speaker, speculative=options[method] | {"adaptive": False}, max_num_seqs=8, block_size=1)
    (result,) = llm.generate([PROMPT], SamplingParams(**rule._asdict(), n=count, max_tokens=4))
    found = Counter(tuple(output.token_ids[:3]) for output in result.outputs)
    chi_squared = sum((found[path] - count * share) ** 2 / (count * share) for path, share in shares.items())
    assert llm.stats().accepted_tokens > 100
    assert (found.keys() <= shares.keys() and chi_squared < 54) != biased  # The 99.9th percentile at 26 degrees.


@pytest.mark.parametrize("method", METHODS)
def test_each_method_yields_more_than_one_and_a_half_tokens_a_step(open_llm, speaker, options, method):
    llm = open_llm(speaker, speculative=options[method])
    llm.generate([PROMPT], greedy(100))
    stats = llm.stats()
    assert stats.generated_tokens / stats.steps > 1.5
    assert stats.generated_tokens == stats.steps + stats.accepted_tokens == 100
    assert stats.trace_replays == stats.steps - 1


def test_a_draft_model_that_is_the_model_itself_is_always_right(open_llm, tiny):
    """So its cache is right after prefix hits, forks, preemption and catching up."""
    llm = open_llm(speculative={"method": "draft", "model": tiny, "adaptive": False}, block_size=4, num_blocks=30)
    prompts = [random_tokens(37), random_tokens(37)[:20], [5], random_tokens(37)]
    for _ in range(2):
        llm.generate(prompts, greedy(40, n=2))
    assert llm.stats().accepted_tokens == llm.stats().drafted_tokens > 200
    assert llm.stats().preemptions > 0


def test_a_draft_model_catches_up_with_a_long_prompt_over_several_steps(open_llm, tiny, monkeypatch):
    rows_in_step, propose, run = [], DraftModel.propose, DraftModel._run

    def start_step(self, wants):
        rows_in_step.append(0)
        return propose(self, wants)

    def count_rows(self, chunks, *rest):
        rows_in_step[-1] += sum(chunk.rows for chunk in chunks if not chunk.outputs)
        return run(self, chunks, *rest)

    monkeypatch.setattr(DraftModel, "propose", start_step)
    monkeypatch.setattr(DraftModel, "_run", count_rows)
    llm = open_llm(speculative={"method": "draft", "model": tiny, "adaptive": False}, max_num_batched_tokens=256)
    llm.generate([random_tokens(600), random_tokens(600)[:500]], greedy(60))
    assert max(rows_in_step) == 64
    assert llm.stats().accepted_tokens == llm.stats().drafted_tokens > 0


def test_a_wrong_first_guess_from_a_repetitive_prompt_changes_nothing(open_llm):
    llm, prompt = open_llm(speculative={"method": "ngram", "prompt_lookup_min": 1}), list(range(256)) * 2
    assert llm.generate([prompt], greedy(30)) == open_llm().generate([prompt], greedy(30))
    assert llm.stats().accepted_tokens < llm.stats().drafted_tokens


def test_drafts_shrink_when_they_miss_or_rows_are_dear_and_grow_again():
    pace, depths = Pace(), []
    assert pace.depth(0.1, 10) > pace.depth(0.4, 10) > pace.depth(1.0, 10) == 0
    for right in itertools.chain([False] * 200, [True] * 60):
        depths.append(depth := pace.depth(0.1, 10))
        if depth:
            pace.record(depth * right, depth)
    assert 0 < sum(depths[100:200]) <= 4
    assert depths[-1] == 10


def test_a_full_batch_drafts_less_than_a_single_request(open_llm, speaker, options):
    def drafted(count):
        llm = open_llm(speaker, speculative=options["medusa"])
        llm.generate([PROMPT] * count, greedy(30))
        return llm.stats().drafted_tokens / count

    assert drafted(30) < drafted(1) / 4


def test_a_failed_step_of_a_drafter_leaks_nothing(open_llm, speaker, options):
    llm = open_llm(speaker, speculative=options["eagle3"], extensions=[Fault("replay_trace", RuntimeError("glitch"))])
    with pytest.raises(TokenplaneError, match="glitch"):
        llm.generate([PROMPT], greedy(20))
    assert llm.stats().free_blocks == llm.stats().total_blocks
    assert llm.generate([PROMPT], greedy(20)) == open_llm(speaker).generate([PROMPT], greedy(20))


def test_a_draft_model_with_other_tokens_is_refused(open_llm, editable):
    path = editable / "tokenizer.json"
    path.write_text(path.read_text().replace("</s>", "<end>"))
    with pytest.raises(InvalidInputError, match="other tokens"):
        open_llm(speculative={"method": "draft", "model": editable})


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ("ngram", "dict"),
        ({"method": "lookahead"}, "method"),
        ({"method": "draft"}, "needs a model"),
        ({"method": "ngram", "model": "x"}, "not model"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "medusa", "model": "x", "tree": [[0], []]}, "tree"),
    ],
)
def test_a_bad_option_is_refused_by_name(open_llm, given, named):
    with pytest.raises(InvalidInputError, match=named):
        open_llm(speculative=given)


def test_the_command_takes_a_method_and_its_options(open_llm, speaker, options):
    speculative = f"eagle3,model={options['eagle3']['model']},branches=2"
    _, out, err = run("generate", speaker, "bcd", "--backend", "cpu", "--max-tokens", 20, "--speculative", speculative)
    assert out == open_llm(speaker).generate("bcd", greedy(20))[0].outputs[0].text + "\n"
    assert "draft tokens accepted" in err
