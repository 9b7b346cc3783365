"""Sampling on the chip: under the engine, at real sizes, and what it costs. The suite judges the kernels' values."""

import contextlib

import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.ttnn.programs import device_programs
from tokenplane import Purpose, hookimpl, kernels
from tokenplane_conformance.harness.tiny_model import VOCABULARY
from tokenplane_engine import SamplingParams

REQUESTS = [
    {"temperature": 1.3},
    {"temperature": 0.9, "top_k": 70, "top_p": 0.8, "min_p": 0.01, "logprobs": 20},
    {"temperature": 0, "repetition_penalty": 1.4, "presence_penalty": 0.3, "frequency_penalty": 0.2},
    {"temperature": 1, "logit_bias": {70: 3.0}, "frequency_penalty": 1.5, "logprobs": 0},
    {"temperature": 1, "logit_bias": {9: 100}, "stop_token_ids": [9], "min_tokens": 3},
    {"temperature": 0, "logprobs": 3},
]
PROMPTS = [[5 + index] * (3 * index + 2) for index in range(len(REQUESTS))]


def params(settings):
    return SamplingParams(max_tokens=5, seed=7, ignore_eos=True, **settings)


class Reads:
    """Keeps the shape of each buffer that the engine reads."""

    contract_version = 2

    def __init__(self):
        self.shapes = []

    @hookimpl
    def read(self, buffer):
        self.shapes.append(buffer.shape)


@contextlib.contextmanager
def sampling_declined():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokenplane_ttnn.sampling.supports", lambda kernel: False)
        yield


def serve(llm):
    """All the requests together, and then each of the costliest alone, in the other shapes."""
    results = llm.generate(PROMPTS, [params(settings) for settings in REQUESTS])
    for index in (1, 3):
        results += llm.generate(PROMPTS[index], params(REQUESTS[index]))
    return [result.outputs[0] for result in results]


def test_the_chip_draws_what_the_host_would_with_no_read_of_logits_and_no_new_program(ttnn, open_llm):
    with sampling_declined(), open_llm(extensions=[host_reads := Reads()]) as llm:
        expected = serve(llm)
    with open_llm(extensions=[reads := Reads()]) as llm:
        ttnn.calls.clear()
        programs = ttnn.device.num_program_cache_entries()
        found = serve(llm)
        assert ttnn.device.num_program_cache_entries() == programs
        assert ttnn.calls["begin_trace_capture"] == llm.stats().trace_misses == 0
        assert ttnn.calls["from_device"] == len(reads.shapes)
    assert {shape[1:] for shape in reads.shapes} == {(), (21,)}
    assert (VOCABULARY,) in {shape[1:] for shape in host_reads.shapes}
    assert [output.token_ids for output in found] == [output.token_ids for output in expected]
    assert len(found[4].token_ids) == 4  # The mask held its stop token back for three steps.
    for ours, theirs in zip(found, expected, strict=True):
        for own, other in zip(ours.logprobs or [], theirs.logprobs or [], strict=True):
            assert list(own) == list(other)
            assert own == pytest.approx(other, abs=1e-5)


def test_a_prompt_is_scored_on_the_chip(open_llm):
    request = params({"temperature": 0, "prompt_logprobs": 2})
    with open_llm(extensions=[reads := Reads()], max_num_seqs=1, max_num_batched_tokens=64) as llm:
        (found,) = llm.generate(list(range(40)), request)
        assert (VOCABULARY,) not in {shape[1:] for shape in reads.shapes}
        (whole,) = llm.generate(list(range(40)), params({"temperature": 0, "prompt_logprobs": VOCABULARY}))
    for token, (own, every) in enumerate(zip(found.prompt_logprobs[1:], whole.prompt_logprobs[1:], strict=True), 1):
        likeliest = sorted(every, key=lambda other: (-every[other], other))[:2]
        assert own == pytest.approx({other: every[other] for other in (token, *likeliest)}, abs=1e-5)


class Step:
    """The sampling kernels of one step, over buffers that a test may fill."""

    def __init__(self, device, rows, width):
        def buffer(shape, dtype="int32", purpose=Purpose.INPUT, bounds=None):
            return device.allocate(tp.BufferSpec(shape=shape, dtype=dtype, purpose=purpose, bounds=bounds))

        def indices(bounds):
            return buffer((rows,), bounds=bounds)

        def result(*shape, dtype="int32"):
            return buffer((rows, *shape), dtype, Purpose.ACTIVATION)

        self.device, self.rows = device, rows
        common = {"x": result(width, dtype="bfloat16"), "live": buffer((1,), bounds=range(rows + 1))}
        self.sample = kernels.Sample(
            **common,
            out=result(),
            settings=buffer((rows, 6), "float32"),
            top_k=indices(range(width + 1)),
            keys=buffer((rows, 2)),
            counters=buffer((rows,)),
            counts=buffer((rows, width)),
            biases=buffer((rows, width), "float32"),
            masks=buffer((rows, (width + 31) // 32)),
            **{name: indices(range(-1, rows)) for name in ("count_rows", "bias_rows", "mask_rows")},
        )
        self.scores = kernels.LogProbabilities(
            **common,
            tokens=self.sample.out,
            wanted=indices(range(-1, 21)),
            out=result(21, dtype="float32"),
            columns=result(21),
        )
        self.candidates = kernels.TopK(
            **common,
            temperatures=buffer((rows,), "float32"),
            out=result(64),
            probabilities=result(64, dtype="float32"),
        )

    def draw(self, temperature=1, top_p=1, top_k=0, tables=()):
        k, write = self.sample, self.device.write
        write(k.live, [self.rows])
        write(k.settings, np.tile([temperature, top_p, 0.01, 1.1, 0, 0], (self.rows, 1)))
        write(k.top_k, [top_k] * self.rows)
        for name in ("count_rows", "bias_rows", "mask_rows"):
            write(getattr(k, name), np.arange(self.rows) if name in tables else [-1] * self.rows)
        self.device.launch(k)

    def score(self, wanted):
        self.device.write(self.scores.wanted, [wanted] * self.rows)
        self.device.launch(self.scores)


@pytest.mark.parametrize("width", [128_256, pytest.param(262_400, marks=pytest.mark.slow)])
def test_a_real_vocabulary_fits_the_declared_memory_and_a_launch_with_no_live_row_compiles_all(ttnn, device, width):
    ttnn.traces.computes = False
    step = Step(device, 32, width)
    # Only the declared memory is left, in all but the rounding of the ballast's rows.
    spare = device.memory_info().free - device.capabilities.sampling_bytes_per_column * width
    device.allocate(tp.BufferSpec(shape=(spare >> 15, 1 << 14), dtype="bfloat16", purpose=Purpose.EMBEDDING))
    for kernel in (step.sample, step.scores, step.candidates):
        device.launch(kernel)
    programs = ttnn.device.num_program_cache_entries()
    step.draw(temperature=0, tables=["mask_rows"])
    step.draw(top_k=50, top_p=0.9, tables=["count_rows", "bias_rows"])
    step.score(0)
    step.score(20)
    assert ttnn.device.num_program_cache_entries() == programs


@pytest.mark.slow
@pytest.mark.parametrize("tables", [(), ("count_rows", "bias_rows", "mask_rows")], ids=["plain", "edited"])
def test_a_large_step_whose_search_goes_bit_by_bit_draws_what_the_reference_does(device, tables):
    def tokens(device):
        rows, width, rng = 12, 128_256, np.random.default_rng(0)
        step = Step(device, rows, width)
        k = step.sample
        device.write(k.x, rng.normal(0, 2, (rows, width)))
        device.write(k.keys, rng.integers(0, 2**31, (rows, 2)))
        device.write(k.counters, np.arange(rows))
        device.write(k.counts, rng.integers(0, 4, (rows, width)))
        device.write(k.biases, rng.normal(0, 1, (rows, width)))
        device.write(k.masks, rng.integers(-(2**31), 2**31, k.masks.shape))
        step.draw(temperature=1.5, top_k=5000, top_p=0.9, tables=tables)
        return device.read(k.out).tolist()

    with tp.open_device("reference") as reference:
        assert tokens(device) == tokens(reference)


def test_more_rows_than_one_group_each_get_their_own_results(device):
    rows, rng = 40, np.random.default_rng(0)
    step = Step(device, rows, 100)
    logits = np.array([rng.permutation(100) for _ in range(rows)]) / 8
    banned = logits.argmax(axis=1)
    device.write(step.sample.x, logits)
    device.write(step.sample.biases, -100.0 * (np.arange(100) == banned[:, None]))
    device.write(step.candidates.temperatures, temperatures := np.linspace(0.5, 2, rows))
    step.draw(top_k=1, tables=["bias_rows", "count_rows"])
    step.score(20)
    device.launch(step.candidates)

    ranked = np.argsort(-logits, axis=1)
    np.testing.assert_array_equal(device.read(step.scores.columns), np.column_stack([ranked[:, 1], ranked[:, :20]]))
    np.testing.assert_array_equal(device.read(step.sample.counts), 2 * (np.arange(100) == ranked[:, 1:2]))
    weights = np.exp(np.sort(logits)[:, ::-1] / temperatures[:, None])
    expected = weights[:, :64] / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(device.read(step.candidates.probabilities), expected, rtol=1e-5)


def test_a_launch_runs_only_the_stages_that_its_rows_need(ttnn, device):
    ttnn.traces.computes = False
    step = Step(device, 1, 128_256)

    def programs(launch, *arguments, **settings):
        with device_programs(ttnn) as counted:
            launch(*arguments, **settings)
        return counted.total()

    assert programs(step.draw, temperature=0, tables=["mask_rows"]) <= 30
    assert programs(step.draw) <= 95
    assert programs(step.draw, top_p=0.9) <= 160
    assert programs(step.score, 0) <= 35
    assert programs(step.score, 20) <= 55
