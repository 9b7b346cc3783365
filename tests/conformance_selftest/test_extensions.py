"""`--check` and `--profile`."""

import json
from collections import Counter
from itertools import pairwise

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tests.conformance_selftest.backends.samplers import Overlapping
from tests.support import sound_backends as sound
from tests.support.fake_backends import indices, paged_batch, put
from tokenplane import PageTableUse, Purpose, hookimpl, kernels
from tokenplane_conformance.tools.kernel_judge import KernelJudge
from tokenplane_engine import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


@pytest.fixture
def device():
    with tp.open_device(sound.Queued, extensions=["check"]) as device:
        yield device


def refused(named):
    return pytest.raises(tp.TokenplaneError, match=named)


class Cache:
    """Four blocks of two slots."""

    def __init__(self, device):
        self.device = device
        spec = tp.BufferSpec(shape=(4, 1, 2, 2), dtype="float16", purpose=Purpose.PAGED_KV)
        self.caches = {"key_cache": device.allocate(spec), "value_cache": device.allocate(spec)}

    def write(self, positions, starts, table):
        batch, x = self._inputs(positions, starts, table, PageTableUse.PREFILL_WRITE)
        self.device.launch(kernels.KVWrite(keys=x, values=x, batch=batch, **self.caches))

    def attend(self, position, blocks):
        batch, x = self._inputs([position], [0, 1], [blocks], PageTableUse.DECODE)
        self.device.launch(
            kernels.PagedAttention(queries=x, out=put(self.device, [[0, 0]]), scale=1, batch=batch, **self.caches)
        )

    def _inputs(self, positions, starts, table, use):
        return paged_batch(self.device, positions, starts, table, use, 4, 2), put(
            self.device, np.ones((len(positions), 2))
        )


@pytest.mark.parametrize("backend", [sound.Plain, sound.Tiled, sound.Queued, Overlapping, sound.Idle])
def test_the_engine_passes_the_check_and_gives_the_same_tokens(tiny_folder, backend):
    prompts = [list(range(60)), list(range(62)), [5, 6, 7], list(range(40, 102))]
    settings = {"block_size": 32, "num_blocks": 5, "max_num_seqs": 4, "max_num_batched_tokens": 128, "trace": "all"}
    runs = []
    for extensions in ([], ["check"]):
        with LLM(tiny_folder, backend=backend, extensions=extensions, **settings) as llm:
            runs.append([result.outputs[0].token_ids for result in llm.generate(prompts, GREEDY)])
            assert llm.stats().preemptions
    assert runs[0] == runs[1]


@pytest.mark.parametrize("speculative", [None, {"method": "ngram", "adaptive": False}])
def test_sampling_on_the_device_passes_the_check_and_is_right_kernel_by_kernel(tiny_folder, speculative):
    same = {"max_tokens": 8, "ignore_eos": True, "seed": 1}
    params = [
        SamplingParams(temperature=0, logprobs=2, prompt_logprobs=1, **same),
        SamplingParams(top_p=0.9, repetition_penalty=1.3, n=2, **same),
        SamplingParams(frequency_penalty=0.1, logit_bias={5: 30, 6: 30}, logprobs=0, **same),
        SamplingParams(top_k=4, min_tokens=3, stop_token_ids=[7], logit_bias={7: 30}, **same),
    ]
    prompts = [list(range(29)), list(range(30)), [5, 6] * 7, [9]]
    settings = {"block_size": 16, "num_blocks": 6, "max_num_seqs": 4, "max_num_batched_tokens": 32}
    runs, judge = [], KernelJudge()
    for extensions in ([], ["check"], [judge]):
        with LLM(tiny_folder, backend=Overlapping, extensions=extensions, speculative=speculative, **settings) as llm:
            runs.append([output.token_ids for result in llm.generate(prompts, params) for output in result.outputs])
            assert llm.stats().preemptions
    assert runs[0] == runs[1] == runs[2]
    assert judge.divergence is None


def test_a_page_that_is_read_after_another_sequence_took_it(device):
    cache = Cache(device)
    cache.write([0, 1, 2], [0, 3], [[3, 1]])
    cache.attend(2, [3, 1])
    with refused("position 3 from a slot of block 1 that holds nothing"):
        cache.attend(3, [3, 1])
    cache.write([0], [0, 1], [[1, -1]])
    with refused("position 2 from a slot of block 1 that has been reused for position 0"):
        cache.attend(2, [3, 1])


@pytest.mark.parametrize(
    ("positions", "starts", "table", "named"),
    [
        ([0, 1, 2], [0, 3], [[3, -1]], "needs a block for page 1, but has padding"),
        ([0, 2], [0, 2], [[3, 1]], "consecutive"),
        ([0, 1], [0, 1], [[3, 1]], "consecutive"),
        ([0, 0], [0, 1, 2], [[3], [3]], "sequences 0 and 1 both write block 3"),
        ([0, 0], [0, 2, 1], [[3], [2]], "never fall"),
    ],
)
def test_indices_that_are_in_bounds_but_wrong(device, positions, starts, table, named):
    with refused(named):
        Cache(device).write(positions, starts, table)


class Slots:
    """Three slots of a convolution that adds its last two inputs."""

    def __init__(self, device):
        self.device = device
        self.state = device.allocate(tp.BufferSpec(shape=(3, 1, 2), purpose=Purpose.CONV_STATE))

    def kernel(self, positions, slots):
        device, count = self.device, len(slots)
        batch = kernels.StateBatch(
            positions=indices(device, positions, range(-1, 9)),
            starts=indices(device, np.arange(count + 1), range(count + 1)),
            slots=indices(device, slots, range(-1, 3)),
        )
        x, out = put(device, np.full((count, 1), 30)), put(device, np.full((count, 1), np.nan))
        weight = put(device, [[1, 1]], Purpose.CONSTANT)
        return kernels.CausalConv(x=x, weight=weight, state=self.state, batch=batch, out=out)

    def advance(self, positions, slots):
        self.device.launch(self.kernel(positions, slots))


@pytest.mark.parametrize("backend", [sound.Queued, sound.Idle])
def test_a_state_that_is_lost_shared_or_advanced_twice(backend):
    with tp.open_device(backend, extensions=["check"]) as device:
        slots = Slots(device)
        slots.advance([0, -1, 4], [2, 0, -1])
        slots.advance([1], [2])
        with refused("position 1 from slot 2, which holds the state before position 2"):
            slots.advance([1], [2])
        with refused("position 2 from slot 0, which holds nothing"):
            slots.advance([2], [0])
        with refused("both advance slot 2"):
            slots.advance([2, 0], [2, 2])
        device.copy(slots.state, slots.state, source_start=2, target_start=0, count=1)
        with refused("position 3 from slot 0, which holds the state before position 2"):
            slots.advance([3], [0])
        device.write(slots.state, [[[1, 2]]], start=1)
        slots.advance([2, 7, 2], [0, 1, 2])
        assert device.read(slots.state)[:, 0].tolist() == [[30, 30], [2, 30], [30, 30]]


@pytest.mark.parametrize("backend", [sound.Queued, sound.Idle])
@pytest.mark.parametrize("extension", ["check", "profile", KernelJudge])
def test_no_tool_advances_a_state_twice_or_in_a_capture(backend, extension):
    with tp.open_device(backend, extensions=[extension if isinstance(extension, str) else extension()]) as device:
        slots = Slots(device)
        kernel = slots.kernel([5], [1])
        for run in (lambda: device.launch(kernel), lambda: device.replay(device.capture([kernel]))):
            device.write(slots.state, [[[1, 2]]], start=1)
            run()
            assert (device.read(slots.state)[1].tolist(), device.read(kernel.out)) == ([[2, 30]], 32)


def test_a_buffer_that_is_used_or_freed_under_a_copy(device):
    source, target = put(device, [[1.0]]), put(device, [[0.0]])
    device.wait(device.copy(source, target, stream=0))
    assert device.read(target) == 1
    for misuse in (lambda: device.read(target), lambda: device.write(source, [[2.0]]), lambda: device.free(source)):
        device.copy(source, target, stream=0)
        with refused("races with the copy"):
            misuse()
    with refused("was freed"):
        device.read(source)


def test_scratch_after_its_step_and_a_buffer_that_was_never_written(device):
    x, scratch = put(device, [[1.0]]), device.allocate(tp.BufferSpec(shape=(1, 1), scratch=True))
    device.replay(device.capture([kernels.Add(x=x, y=x, out=scratch), kernels.Add(x=scratch, y=x, out=x)]))
    assert device.read(x) == 3
    with refused("is scratch, and has no value"):
        device.read(scratch)
    with refused("which nothing has written"):
        device.launch(kernels.Add(x=x, y=device.allocate(x.spec), out=x))


def test_the_first_kernel_that_is_not_finite_is_named_in_a_trace_too(device):
    x = put(device, [[1.0, 1.0], [1.0, 1e30]])
    trace = device.capture([kernels.Add(x=x, y=x, out=x), kernels.Multiply(x=x, y=x, out=x, label="layers.3.gate")])
    with refused(r"Multiply layers.3.gate gave inf at \[1, 1\]"):
        device.replay(trace)


def one_expert(device, x, logits, weight):
    up, down = (put(device, [[value]], Purpose.WEIGHT) for value in (1.0, weight))
    routing, out = kernels.Routing(logits=logits, top_k=1), device.allocate(x.spec)
    return kernels.Experts(x=x, routing=routing, up=up, down=down, function="relu", out=out, label="layers.1.experts")


def test_the_check_sees_experts_and_allows_for_logits_that_are_padding(device):
    x, logits = put(device, [[2.0], [2.0]]), put(device, [[1.0], [np.nan]])
    with refused(r"Experts layers.1.experts gave nan at \[1, 0\]"):
        device.launch(one_expert(device, x, logits, 3.0))
    device.launch(kernels.Add(x=logits, y=logits, out=logits, live=indices(device, [1], range(3))))
    device.launch(kernel := one_expert(device, x, logits, 3.0))
    assert device.read(kernel.out)[0] == 6


def packed(device, rows, starts):
    x = put(device, rows)
    bounded = indices(device, starts, range(len(rows) + 1))
    out = device.allocate(x.spec)
    return kernels.PackedAttention(queries=x, keys=x, values=x, starts=bounded, out=out, head_size=2, scale=1.0)


def test_the_check_allows_for_the_rows_after_the_last_packed_sequence(device):
    rows = [[1.0, 3.0], [np.nan, np.nan]]
    with refused(r"PackedAttention gave nan at \[1, 0\]"):
        device.launch(packed(device, rows, [0, 1, 2]))
    attention = packed(device, rows, [0, 1, 1])
    device.write(attention.out, np.full((2, 2), np.nan))
    device.launch(attention)
    device.launch(kernels.LayerNorm(x=attention.out, weight=put(device, [1.0, 1.0]), eps=0.0, out=attention.out))
    assert device.read(attention.out)[0].tolist() == [-1, 1]


@pytest.mark.parametrize(("starts", "named"), [([1, 2], "begin at 0, not at 1"), ([0, 2, 1], "1 follows 2")])
def test_packed_starts_that_are_in_bounds_but_wrong(device, starts, named):
    with refused(named):
        device.launch(packed(device, [[1.0, 3.0], [2.0, 0.0]], starts))


def test_a_profile_counts_the_kernels_of_version_2(capsys):
    with tp.open_device("reference", extensions=["profile"]) as device:
        x = put(device, [[1.0]])
        device.replay(device.capture([one_expert(device, x, x, 1.0)]))
    assert ["Experts", "experts", "1"] in [line.split()[:3] for line in capsys.readouterr().err.splitlines()]


def draw(device, count_rows=(0, 1), live=2, settings=(0, 1, 0, 1, 0, 2), counters=(0, 0)):
    """Two greedy rows. Of three rows of counts, the last was never written."""
    counts = device.allocate(tp.BufferSpec(shape=(3, 2), dtype="int32", purpose=Purpose.INPUT, name="counts"))
    device.write(counts, [[0, 0], [0, 0]])
    return kernels.Sample(
        x=put(device, [[1.0, 2.0], [2.0, 1.0]]),
        settings=put(device, [[0, 1, 0, 1, 0, 2], settings]),
        top_k=indices(device, [0, 0], range(3)),
        keys=indices(device, [[0, 0]] * 2, None),
        counters=indices(device, counters, None),
        counts=counts,
        count_rows=indices(device, count_rows, range(-1, 3)),
        biases=device.allocate(tp.BufferSpec(shape=(5, 2), purpose=Purpose.INPUT)),
        bias_rows=indices(device, [-1, -1], range(-1, 5)),
        out=device.allocate(tp.BufferSpec(shape=(2,), dtype="int32")),
        live=indices(device, [live], range(3)),
    )


def scatter(out, updates, source=None):
    return kernels.Scatter(out=out, updates=indices(out.device, updates, None), source=source)


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ({"count_rows": [1, 1]}, "rows 0 and 1 both count in row 1"),
        ({"count_rows": [0, 2]}, "row 1 uses row 2 of counts .* which nothing has written"),
        ({"settings": [1e-7, 1, 0, 1, 0, 0]}, "temperature of row 1 is 1e-07"),
        ({"settings": [1, 0, 0, 1, 0, 0]}, "top_p of row 1 is 0"),
        ({"settings": [1e-6, 1, 0, 1e6, 0, np.nan]}, "frequency penalty of row 1 is nan"),
        ({"counters": [0, -3]}, "counter of row 1 is -3"),
    ],
)
def test_a_draw_whose_inputs_are_wrong_in_a_live_row(device, mistake, named):
    device.launch(draw(device, live=1, **mistake))
    with refused(named):
        device.launch(draw(device, **mistake))


def test_rows_with_recent_columns_may_share_their_counts(device):
    kernel = attrs.evolve(draw(device, count_rows=[1, 1]), recent=indices(device, [[1], [-1]], range(-1, 2)))
    device.launch(kernel)
    assert device.read(kernel.out).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("updates", "named"),
    [
        ([[-1, 9], [4, 0]], "index 4 is outside"),
        ([[1, 0], [1, 0]], "two updates store element 1"),
        ([[1, 4]], "4 is outside the bounds"),
    ],
)
def test_an_update_that_would_be_lost(device, updates, named):
    with refused(named):
        device.launch(scatter(indices(device, [[0, 0]] * 2, range(-1, 4)), updates))


@pytest.mark.parametrize(("row", "named"), [(1, "row 1 of .* is padding"), (2, "index 2 is outside")])
@pytest.mark.parametrize("is_copied", [False, True])
def test_a_token_that_is_fed_from_a_row_that_drew_none(device, row, named, is_copied):
    kernel, tokens = draw(device, live=1), indices(device, [0, 0], range(2))
    device.launch(kernel)
    source = device.allocate(kernel.out.spec) if is_copied else kernel.out
    if is_copied:
        device.copy(kernel.out, source)
    device.launch(scatter(tokens, [[1, 0]], source))
    assert device.read(tokens).tolist() == [0, 1]
    with refused(named):
        device.launch(scatter(tokens, [[0, row]], source))


def test_the_pages_of_a_table_that_scatter_changes_are_followed(device):
    cache = Cache(device)
    cache.write([0, 1, 2], [0, 3], [[3, 1]])
    batch = paged_batch(device, [2], [0, 1], [[3, -1]], PageTableUse.DECODE, 4, 2)
    x, out = put(device, [[1.0, 1.0]]), put(device, [[0.0, 0.0]])
    trace = device.capture([kernels.PagedAttention(queries=x, out=out, scale=1, batch=batch, **cache.caches)])
    with refused("needs a block for page 1, but has padding"):
        device.replay(trace)
    device.launch(scatter(batch.table, [[1, 1]]))
    device.replay(trace)
    device.launch(scatter(batch.table, [[1, 3]]))
    with refused("position 2 from a slot of block 3 that has been reused for position 0"):
        device.replay(trace)


def test_only_the_log_probabilities_that_are_wanted_must_be_finite():
    class Spoiling(sound.Plain):
        def compute(self, kernel):
            super().compute(kernel)
            sound.held(kernel.out)[:, 1] = np.nan

    with tp.open_device(Spoiling, extensions=["check"]) as device:
        kernel = kernels.LogProbabilities(
            x=put(device, np.zeros((3, 2))),
            tokens=put(device, [0, 0, -1], dtype="int32"),
            wanted=indices(device, [0, -1, 1], range(-1, 2)),
            out=put(device, np.full((3, 2), np.nan)),
            columns=put(device, np.zeros((3, 2), int), dtype="int32"),
        )
        device.launch(kernel)
        device.write(kernel.wanted, [0, 1, 1])
        with refused(r"LogProbabilities gave nan at \[1, 1\]"):
            device.launch(kernel)


@pytest.mark.parametrize("backend", [Overlapping, sound.Idle])
@pytest.mark.parametrize("extension", ["check", "profile", KernelJudge])
def test_every_tool_lets_a_step_be_read_after_the_next_and_counts_a_draw_once(backend, extension):
    tool = extension if isinstance(extension, str) else extension()
    with tp.open_device(backend, extensions=[tool]) as device:
        kernel, tokens = draw(device), indices(device, [0, 0], range(2))
        results = [device.allocate(attrs.evolve(kernel.out.spec, memory="pinned")) for _ in range(2)]
        for result in results:
            device.launch(kernel)
            device.copy(kernel.out, result)
            device.launch(scatter(tokens, [[0, 1], [1, 0]], kernel.out))
        assert [device.read(result).tolist() for result in results] == [[1, 0], [0, 1]]
        assert (device.read(tokens).tolist(), device.read(kernel.counts, stop=2).tolist()) == ([1, 0], [[2, 2]] * 2)
    assert getattr(tool, "divergence", None) is None


def test_a_profile_counts_copies(capsys):
    with tp.open_device(Overlapping, extensions=["profile"]) as device:
        device.copy(put(device, [[1.0]]), put(device, [[0.0]], memory="pinned"))
    assert ["copy", "activation", "1"] in [line.split()[:3] for line in capsys.readouterr().err.splitlines()]


@pytest.mark.parametrize("call", ["read", "allocate", "wait"])
def test_a_call_that_is_illegal_during_a_capture(call):
    class Peeking(sound.Plain):
        @hookimpl
        def capture_trace(self, step):
            (x,) = step.inputs
            getattr(x.device, call)(*{"read": [x], "allocate": [x.spec], "wait": []}[call])

    with tp.open_device(Peeking, extensions=["check"]) as device:
        x = put(device, [[1.0]])
        with refused("illegal during a capture"):
            device.capture([kernels.Add(x=x, y=x, out=x)])
        assert device.read(x) == 1


def test_the_command_line_profiles_each_kernel_of_each_step(command, tiny_folder, tmp_path):
    backend = ["--backend", "reference", "--max-tokens", 3, "--ignore-eos"]
    done = command("generate", tiny_folder, "w1 w2", *backend, "--check", "--profile", "out/trace.json")
    assert done.status == 0, done.output
    trace = json.loads((tmp_path / "out/trace.json").read_text())
    events = [event for event in trace["traceEvents"] if event["cat"] == "kernel"]
    counts = Counter(event["name"] for event in events)
    assert (counts["PagedAttention"], counts["Linear"]) == (3 * 2, 3 * (2 * 7 + 1))
    assert all(a["ph"] == "X" and a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in pairwise(events))
    assert trace["otherData"] == {"format_version": 1, "backend": "reference", "ran_on": "hardware", "dropped": 0}
    assert ["Linear", "down_proj", "6"] in [line.split()[:3] for line in done.output.splitlines()]


def test_a_profile_counts_fallbacks_and_refuses_a_bad_file_at_once(tmp_path, capsys):
    with refused("cannot be written"):
        tp.open_device(sound.Idle, extensions=[f"profile={tmp_path}"])
    with tp.open_device(sound.Idle, extensions=["profile"]) as device:
        x = put(device, [[1.0]])
        device.launch(kernels.Add(x=x, y=x, out=x))
    rows = [line.split() for line in capsys.readouterr().err.splitlines()[2:]]
    assert sorted(row[:3] for row in rows) == [["Add", "(fallback)", "1"], ["write", "activation", "1"]]
