"""Sampling on the chip: under the engine, at real sizes, and what it costs. The suite judges the kernels' values."""

import contextlib
import json
import re
import shutil

import numpy as np
import pytest
import tokenizers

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
    *({"temperature": 1e3, "top_p": top_p} for top_p in (1, 0.99, 0.98)),  # Most of these draws need a search.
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


def downloaded_widths(monkeypatch):
    """Gives a set that gains the width of each tensor that the plugin reads from the chip."""
    from tokenplane_ttnn.chip import Chip

    widths, download = set(), Chip.download_shards

    def noted(chip, tensor, *arguments):
        widths.add(tensor.shape[-1])
        return download(chip, tensor, *arguments)

    monkeypatch.setattr(Chip, "download_shards", noted)
    return widths


def serve(llm):
    """All the requests together, and then each of the costliest alone, in the other shapes."""
    results = llm.generate(PROMPTS, [params(settings) for settings in REQUESTS])
    for index in (1, 3):
        results += llm.generate(PROMPTS[index], params(REQUESTS[index]))
    return [result.outputs[0] for result in results]


def test_the_chip_draws_what_the_host_would_with_no_read_of_logits_and_no_new_program(ttnn, open_llm, monkeypatch):
    with sampling_declined(), open_llm(extensions=[host_reads := Reads()]) as llm:
        expected = serve(llm)
    with open_llm(extensions=[reads := Reads()]) as llm:
        ttnn.calls.clear()
        programs = ttnn.device.num_program_cache_entries()
        widths = downloaded_widths(monkeypatch)
        found = serve(llm)
        assert widths == {1, 21, 64}
        assert ttnn.device.num_program_cache_entries() == programs
        assert ttnn.calls["begin_trace_capture"] == llm.stats().trace_misses == 0
        assert ttnn.calls["bitcast"], "some rows were searched"
    assert {shape[1:] for shape in reads.shapes} == {(), (21,)}
    assert (VOCABULARY,) in {shape[1:] for shape in host_reads.shapes}
    assert [output.token_ids for output in found] == [output.token_ids for output in expected]
    assert len(found[4].token_ids) == 4  # The mask held its stop token back for three steps.
    for ours, theirs in zip(found, expected, strict=True):
        for own, other in zip(ours.logprobs or [], theirs.logprobs or [], strict=True):
            assert list(own) == list(other)
            assert own == pytest.approx(other, abs=1e-5)


def test_a_grammar_masks_on_the_chip_what_it_would_on_the_host(ttnn, open_llm, tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())[: VOCABULARY - 1]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": VOCABULARY - 1}))
    patterns = ["[0-9]{2}-[a-f]", "[!-~]{4}"]  # The second allows more tokens than there are candidates.
    requests = [
        SamplingParams(grammar=f"start: /{pattern}/", temperature=temperature, seed=1)
        for pattern, temperature in zip(patterns, (0, 1e3), strict=True)
    ] + [params({"temperature": 1})]

    def outputs():
        with open_llm(folder, extensions=[reads := Reads()], max_num_batched_tokens=64) as llm:
            programs = ttnn.device.num_program_cache_entries()
            ttnn.calls.clear()
            results = llm.generate(PROMPTS[:3], requests)
            assert ttnn.device.num_program_cache_entries() == programs
        return [result.outputs[0] for result in results], {shape[1:] for shape in reads.shapes}

    found, shapes_read = outputs()
    assert shapes_read == {()}
    assert ttnn.calls["bitcast"], "some rows were searched"
    for pattern, output in zip(patterns, found, strict=False):
        assert re.fullmatch(pattern, output.text)
        assert output.finish_reason == "stop"
    with sampling_declined():
        assert [output.token_ids for output in found] == [output.token_ids for output in outputs()[0]]


def test_a_prompt_is_scored_on_the_chip(open_llm):
    request = params({"temperature": 0, "prompt_logprobs": 2})
    with open_llm(extensions=[reads := Reads()], max_num_seqs=1, max_num_batched_tokens=64) as llm:
        (found,) = llm.generate(list(range(40)), request)
        assert (VOCABULARY,) not in {shape[1:] for shape in reads.shapes}
        (whole,) = llm.generate(list(range(40)), params({"temperature": 0, "prompt_logprobs": VOCABULARY}))
    for token, (own, every) in enumerate(zip(found.prompt_logprobs[1:], whole.prompt_logprobs[1:], strict=True), 1):
        likeliest = sorted(every, key=lambda other: (-every[other], other))[:2]
        assert own == pytest.approx({other: every[other] for other in (token, *likeliest)}, abs=1e-5)


EVERY_TABLE = ("count_rows", "bias_rows", "mask_rows")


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
            **{name: indices(range(-1, rows)) for name in EVERY_TABLE},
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

    def draw(self, temperature=1, top_p=1, top_k=0, min_p=0, tables=(), penalties=(1.1, 0, 0)):
        """Each setting is one value, or several that the rows take in turn."""
        k, write = self.sample, self.device.write
        write(k.live, [self.rows])
        settings = [np.resize(setting, self.rows) for setting in (temperature, top_p, min_p, *penalties)]
        write(k.settings, np.column_stack(settings))
        write(k.top_k, np.resize(top_k, self.rows))
        for name in EVERY_TABLE:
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
@pytest.mark.parametrize("tables", [(), EVERY_TABLE], ids=["plain", "edited"])
def test_a_large_step_whose_rows_are_searched_draws_what_the_reference_does(device, tables):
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
        step.draw(temperature=1.5, top_k=5000, top_p=0.9, min_p=0.01, tables=tables)
        return device.read(k.out).tolist()

    with tp.open_device("reference") as reference:
        assert tokens(device) == tokens(reference)


@pytest.mark.parametrize("rows", [1, pytest.param(32, marks=pytest.mark.slow)])
def test_no_mix_of_decided_and_searched_rows_differs_from_the_reference_or_compiles(ttnn, device, rows):
    """From launch to launch the rows grow flatter, their cuts move past the candidates, and their tables move."""
    width = 300

    def tokens(step):
        k, write, rng, found = step.sample, step.device.write, np.random.default_rng(0), []
        write(k.biases, rng.normal(0, 1, (rows, width)))
        write(k.masks, rng.integers(-(2**31), 2**31, k.masks.shape) | rng.integers(-(2**31), 2**31, k.masks.shape))
        for launch, spread in enumerate(np.geomspace(4, 0.2, 12)):
            write(k.x, rng.normal(0, spread, (rows, width)))
            write(k.keys, rng.integers(0, 2**31, (rows, 2)))
            cuts = {"top_k": [0, 0, 64, 65, 100], "top_p": [1, 0.95, 0.5], "min_p": [0, 0, 0.02, 0.3]}
            cuts = {name: rng.choice(values, rows) for name, values in cuts.items()}
            step.draw(**cuts, tables=EVERY_TABLE[: launch % 4], penalties=(1.3, 0.5, 0.2))
            found.append(step.device.read(k.out).tolist())
            write(k.count_rows, np.roll(np.arange(-1, rows - 1), launch))
            step.device.launch(k)
            found.append(step.device.read(k.out).tolist())
        return found, step.device.read(k.counts).tolist()

    step = Step(device, rows, width)
    device.launch(step.sample)
    programs = ttnn.device.num_program_cache_entries()
    ttnn.calls.clear()
    with tp.open_device("reference") as reference:
        assert tokens(step) == tokens(Step(reference, rows, width))
    assert ttnn.calls["bitcast"], "some rows were searched"
    assert ttnn.device.num_program_cache_entries() == programs


def test_a_row_that_its_candidates_decide_has_the_rank_that_the_whole_row_gives(ttnn):
    from tokenplane_ttnn.sampling.candidates import Draws, drawn_ranks

    rows, width, count, rng = 5000, 40, 8, np.random.default_rng(0)
    values = -np.sort(-rng.normal(0, 1.5, (rows, width)).round(1))
    choices = [0.5, 1, 2], [1, 5, count, count + 1, 20, width, width], [0.3, 0.8, 0.95, 1], [0, 0, 0.01, 0.3]
    draws = Draws(*(rng.choice(options, rows) for options in choices), uniform=rng.random(rows))
    weights = np.exp((values - values[:, :1]) / draws.temperature[:, None])
    expected, kept_counts = [], []
    for row, top_k, top_p, min_p, uniform in zip(weights, *draws[1:], strict=True):
        sums = np.cumsum(row[:top_k])
        kept = min(1 + np.searchsorted(sums, top_p * sums[-1]), np.count_nonzero(row >= min_p))
        expected.append(np.searchsorted(sums, uniform * sums[kept - 1], side="right"))
        kept_counts.append(kept)

    ranks = drawn_ranks(values[:, :count], weights.sum(axis=1), draws, width)
    is_decided = ranks >= 0
    np.testing.assert_array_equal(ranks[is_decided], np.array(expected)[is_decided])
    assert is_decided[draws.top_k <= count].all()
    has_no_cut = (draws.top_k == width) & (draws.top_p == 1) & (draws.min_p == 0)
    assert is_decided[has_no_cut & (np.array(expected) < count)].all()
    assert is_decided[(np.array(kept_counts) > count) & ~has_no_cut].any(), "a cut may fall past the candidates"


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


def count_programs(ttnn, launch, *arguments, **settings):
    with device_programs(ttnn) as counted:
        launch(*arguments, **settings)
    return counted.total()


@pytest.mark.parametrize("rows", [1, 32])
def test_a_launch_runs_only_the_stages_that_its_rows_need(ttnn, device, rows):
    ttnn.traces.computes = False  # No row is then searched.
    step = Step(device, rows, 128_256)

    def programs(**settings):
        step.draw(**settings)  # This joins the tables' rows.
        return count_programs(ttnn, step.draw, **settings)

    assert programs(top_k=64, top_p=0.95) <= 17
    assert programs(temperature=0.6, top_p=0.9) <= 24
    assert programs(temperature=0, tables=["mask_rows"]) <= 24
    assert programs(top_k=20, tables=["count_rows"]) <= 30
    assert programs(top_p=0.9, tables=EVERY_TABLE, penalties=(1.1, 0.5, 0.5)) <= 50
    assert count_programs(ttnn, step.score, 0) <= 33
    assert count_programs(ttnn, step.score, 20) <= 48


def test_only_the_undecided_rows_are_searched(ttnn, device):
    step, rng = Step(device, 32, 1000), np.random.default_rng(0)
    device.write(step.sample.keys, np.tile([1, 0], (32, 1)))  # Their `u` is 0.34.

    def programs(flat_rows, **settings):
        logits = rng.normal(0, 6, (32, 1000))
        logits[:flat_rows] = 0
        device.write(step.sample.x, logits)
        return count_programs(ttnn, step.draw, **settings)

    usual = programs(0)
    assert 0 < programs(1) - usual <= 81
    assert programs(8) - usual <= 134
    assert programs(1, top_p=0.9) - usual <= 145
    assert programs(8, top_p=0.9) - usual <= 242
    assert programs(1, top_p=0.9, top_k=900) - usual <= 200
    assert programs(8, top_p=0.9, top_k=900) - usual <= 337
