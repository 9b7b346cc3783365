"""Requests share the engine's slots, rows and pages. Waits are counted in steps."""

import pytest

from tests.support.stand_ins import Rigid
from tests.support.tiny_models import greedy, random_tokens
from tokenplane_engine import SamplingParams
from tokenplane_engine.llm import Internals

SHORT = [5, 6, 7]


class Steps:
    """Submits requests while chosen steps run, and notes the steps in which each request makes a token."""

    def __init__(self, llm):
        self.llm = llm
        self.rows = []
        self.handles = {}
        self.tokens_at = {}
        self._plan = {}
        runner = Internals.of(llm).engine.runner
        runner.run = self._watched(runner.run, lambda schedule, *_: schedule.rows)
        runner.repeat = self._watched(runner.repeat, lambda: self.rows[-1])

    def _watched(self, start, count_rows):
        def watched(*arguments):
            self.rows.append(count_rows(*arguments))
            for submit in self._plan.pop(len(self.rows), ()):
                submit()
            return start(*arguments)

        return watched

    def submit(self, name, prompt, params, during):
        """`during` is a step's number, counted from 1."""
        steps = self.tokens_at[name] = []

        def submit():
            self.handles[name] = self.llm.submit(prompt, params, notify=lambda: steps.append(len(self.rows)))

        self._plan.setdefault(during, []).append(submit)

    def run(self, prompts=([1],), params=None):
        """Start with one call of `generate`, by default of one step, and wait until all is done."""
        results = self.llm.generate(list(prompts), params or greedy(1))
        finished = set()
        while names := set(self.handles.copy()) - finished:
            for name in names:
                self.handles[name].result(60)
            finished |= names
        assert not self._plan
        return results

    def output(self, name):
        return self.handles[name].result().outputs


def sampled(max_tokens, n):
    return SamplingParams(n=n, max_tokens=max_tokens, seed=1, temperature=1, ignore_eos=True)


HOGS = {
    "n=128": ([random_tokens(20)], sampled(20, n=128)),
    "n=32": ([random_tokens(20)], sampled(20, n=32)),
    "beams": ([random_tokens(20)], SamplingParams(beam_width=32, max_tokens=20, ignore_eos=True)),
    "many prompts": ([random_tokens(4, seed) for seed in range(80)], greedy(20)),
    "a long prompt": ([random_tokens(680)], greedy(2)),
    "a scored prompt": ([random_tokens(680)], greedy(2, prompt_logprobs=1)),
}


@pytest.mark.parametrize("hog", HOGS)
def test_a_one_token_request_is_answered_in_the_next_step_and_no_output_changes(open_llm, hog):
    steps = Steps(open_llm(max_num_batched_tokens=64))
    steps.submit("short", SHORT, greedy(1), during=5)
    results = steps.run(*HOGS[hog])
    assert steps.tokens_at["short"][0] == 6 < len(steps.rows)
    alone = open_llm(max_num_batched_tokens=64)
    assert results == alone.generate(*HOGS[hog])
    assert steps.output("short") == alone.generate([SHORT], greedy(1))[0].outputs


@pytest.mark.parametrize("hog", [([[1, 2]], sampled(12, n=16)), ([random_tokens(600)], greedy(2))], ids=["n", "prompt"])
def test_it_is_answered_within_three_steps_where_prefill_and_decode_cannot_mix(open_llm, hog):
    steps = Steps(open_llm(backend=Rigid))
    steps.submit("short", SHORT, greedy(1), during=2)
    steps.run(*hog)
    assert steps.tokens_at["short"][0] <= 2 + 3


def test_it_gets_pages_from_a_request_that_fills_the_pool(open_llm):
    steps = Steps(open_llm(block_size=4, num_blocks=24))
    steps.submit("short", random_tokens(16), greedy(4), during=12)
    steps.run([[1, 2]], sampled(40, n=16))
    assert steps.tokens_at["short"][:4] == [13, 14, 15, 16]


def test_it_is_answered_beside_several_wide_requests(open_llm):
    steps = Steps(open_llm())
    for index in range(8):
        steps.submit(index, random_tokens(5, index), sampled(20, n=4), during=1)
    steps.submit("short", SHORT, greedy(1), during=5)
    steps.run()
    assert steps.tokens_at["short"][0] == 6


def test_two_wide_requests_get_half_the_slots_each(open_llm):
    steps = Steps(open_llm())
    steps.submit("first", [1, 2], sampled(30, n=64), during=1)
    steps.submit("second", [3, 4], sampled(30, n=64), during=5)
    steps.run()
    assert [steps.tokens_at[name].count(step) for step in (20, 50) for name in ("first", "second")] == [16] * 4
    assert steps.llm.stats().preemptions == 16


def test_beams_go_on_beside_a_request_that_wants_every_slot(open_llm):
    steps, params = Steps(open_llm(max_num_seqs=8)), SamplingParams(beam_width=8, max_tokens=5, ignore_eos=True)
    steps.submit("beams", SHORT, params, during=3)
    steps.run([[1, 2]], sampled(100, n=16))
    assert steps.tokens_at["beams"][0] < 100
    assert steps.output("beams") == open_llm().generate([SHORT], params)[0].outputs


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill_and_the_steps_are_small(open_llm):
    steps = Steps(open_llm(max_num_batched_tokens=512))
    steps.submit("stream", SHORT, greedy(40), during=1)
    steps.submit("long", random_tokens(680), greedy(1), during=3)
    steps.run()
    assert steps.tokens_at["stream"][:40] == list(range(2, 42))
    assert steps.rows[3:21] == [1 + 512 // 16] * 18
    assert max(steps.rows) <= 1 + 512 // 4


def test_a_stream_gets_every_other_step_where_prefill_and_decode_cannot_mix(open_llm):
    steps = Steps(open_llm(backend=Rigid))
    steps.submit("stream", SHORT, greedy(8), during=1)
    steps.submit("long", random_tokens(600), greedy(1), during=2)
    steps.run()
    assert steps.tokens_at["stream"][:5] == [2, 3, 5, 7, 9]


def test_a_call_that_runs_alone_gets_whole_steps(open_llm):
    steps = Steps(open_llm(max_num_batched_tokens=128))
    steps.run([random_tokens(300, seed) for seed in range(4)], greedy(30))
    assert steps.rows[:9] == [128] * 9


@pytest.mark.parametrize("width", [{"n": 4}, {"beam_width": 4}, {"beam_width": 16}], ids=str)
def test_a_queue_of_requests_of_one_width_is_served_without_preemption(open_llm, width):
    steps = Steps(open_llm())
    for index in range(16):
        params = SamplingParams(max_tokens=4 + index, ignore_eos=True, **width)
        steps.submit(index, random_tokens(5, index), params, during=1)
    steps.run()
    assert steps.llm.stats().preemptions == 0


def test_prompts_that_arrive_together_compute_their_common_start_once(open_llm):
    steps, start = Steps(open_llm(max_num_batched_tokens=64, block_size=16)), random_tokens(320)
    for index in range(12):
        steps.submit(index, start + random_tokens(8, seed=index + 1), greedy(1), during=1)
    steps.run()
    assert sum(steps.rows) == 1 + 320 + 12 * 8


def test_a_flood_of_short_prompts_does_not_starve_a_long_one(open_llm):
    steps = Steps(open_llm(max_num_batched_tokens=64))
    steps.submit("long", random_tokens(320), greedy(1), during=1)
    for index in range(80):
        steps.submit(index, random_tokens(60, seed=index + 1), greedy(1), during=1 + index // 2)
    steps.run()
    assert steps.tokens_at["long"][0] <= 2 + 2 * 320 // 32


def test_short_requests_pass_one_that_waits_for_pages_but_not_for_ever(open_llm):
    steps = Steps(open_llm(block_size=4, num_blocks=32))
    steps.submit("first", random_tokens(40), greedy(10), during=1)
    steps.submit("large", random_tokens(126, seed=1), greedy(1), during=2)
    for step in range(3, 24):
        steps.submit(step, [step], greedy(6), during=step)
    steps.run()
    assert steps.tokens_at[3][0] == 4
    assert steps.tokens_at["large"][0] <= steps.tokens_at["first"][-1] + 6 + 1


def test_narrow_beam_searches_do_not_starve_a_wide_one(open_llm):
    steps = Steps(open_llm(max_num_seqs=8))
    for step in range(1, 60, 2):
        steps.submit(step, [step], SamplingParams(beam_width=2, max_tokens=6, ignore_eos=True), during=step)
    steps.submit("wide", SHORT, SamplingParams(beam_width=8, max_tokens=3, ignore_eos=True), during=2)
    steps.run()
    assert steps.tokens_at["wide"][0] < min(steps.tokens_at[31])
