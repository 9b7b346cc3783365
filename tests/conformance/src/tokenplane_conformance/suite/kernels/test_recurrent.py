"""The kernels that carry a state from row to row, in slots."""

import attrs
import numpy as np
import pytest

from tokenplane_conformance.harness.pages import fitted
from tokenplane_conformance.harness.states import Recurrence, Turn, each_kind
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.rules import needs

pytestmark = pytest.mark.recurrent

SCENES = {
    "decode": [(5, 1), (0, 1), (1, 1), (70_000, 1)],
    "decode_idle_rows": [(0, 0), (2, 1), (3, 0), (0, 1), (0, 0)],
    "decode_padding_alone": [(0, 0), (4, 0)],
    "prefill_shorter_than_the_taps": [(0, 2), (1, 3), (9, 2)],
    "prefill_with_decode": [(7, 1), (3, 0), (0, 17), (0, 1), (64, 33)],
    "prefill_long": [(0, 131)],
}
"""Each sequence's first position and its rows. One with no rows still names a slot."""
AWKWARD = [
    *(("conv", shape) for shape in [(1, 1), (7, 2), (33, 3), (261, 4), (18, 9)]),
    *(("delta", shape) for shape in [(1, 1, 1, 1), (6, 7, 5, 2), (3, 33, 70, 3), (2, 130, 9, 1), (1, 256, 36, 1)]),
    *(("scan", shape) for shape in [(1, 1, 1, 1), (6, 5, 7, 2), (3, 70, 33, 3), (2, 9, 130, 1), (1, 36, 256, 1)]),
]


def name_of(value):
    return "x".join(map(str, value)) if isinstance(value, tuple) else value


@pytest.mark.essential
@pytest.mark.parametrize("chunks", [[(9, 1), (0, 1)], [(0, 2), (64, 5)]], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("kind", "shape"), [("conv", (6144, 4)), ("delta", (2, 128, 128, 1)), ("scan", (2, 80, 128, 1))], ids=name_of
)
def test_the_heads_of_a_real_model(rig, kind, shape, chunks):
    Recurrence(rig, kind, shape, slots=3).run(chunks)


@each_kind
@pytest.mark.parametrize("scene", SCENES)
def test_each_sequence_advances_its_own_slot(rig, kind, scene):
    Recurrence(rig, kind).run(SCENES[scene])


@pytest.mark.parametrize(("kind", "shape"), AWKWARD, ids=name_of)
def test_awkward_shapes(rig, kind, shape):
    Recurrence(rig, kind, shape, slots=3).run([(0, 2), (64, 3)])


@each_kind
def test_many_sequences(rig, kind):
    Recurrence(rig, kind, slots=40).run([(sequence % 3, 1) for sequence in range(35)])


@each_kind
def test_a_sequence_with_no_slot_is_padding(rig, kind):
    layer = Recurrence(rig, kind)
    turns = layer.turns([(3, 1), (4, 1), (5, 1), (0, 1)], decode=True)
    rig.run(layer.step([*turns[:2], *(turn._replace(slot=-1) for turn in turns[2:])][::-1], decode=True).kernel)


@each_kind
def test_a_reused_slot_starts_clean_and_a_ruined_sequence_harms_no_other(rig, kind):
    layer = Recurrence(rig, kind)
    step = layer.run([(3, 1), (8, 1), (0, 1)])
    x = layer.random(3)["x"]
    x[0, ::2], x[0, 1::2] = np.nan, np.inf
    step.load([turn._replace(first=turn.first + 1) for turn in step.turns], x=x)
    rig.run(step.kernel)
    step.load([turn._replace(first=0) for turn in step.turns])
    rig.run(step.kernel)


@each_kind
def test_a_copied_slot_forks_a_sequence_and_a_saved_one_resumes_it(rig, kind):
    layer = Recurrence(rig, kind)
    step = layer.run([(3, 1), (8, 1)])
    state, (source, *_) = layer.state, step.turns
    saved, target = rig.read(state, source.slot, source.slot + 1), (source.slot + 3) % state.shape[0]
    rig.device.copy(state, state, source_start=source.slot, target_start=target, count=1)
    rig.note(state, saved, target)
    step.load([Turn(target, 4, 1), Turn(source.slot, 4, 1)][: len(step.turns)])
    rig.run(step.kernel)
    rig.write(state, saved, target)
    rig.run(step.kernel)


def in_chunks(rig, layer, inputs, sizes):
    """The outputs and the last state of one sequence. Where it can, another one goes before it in each step."""
    (own, mate), done, outputs = (layer.turns([(0, 1)], decode=True)[0].slot for _ in range(2)), 0, []
    for rows in sizes:
        chunks = fitted(rig.capabilities, [(done, rows), (0, min(rows, 3))], decode=rows == 1)
        turns = [Turn(slot, *chunk) for slot, chunk in zip((own, mate), chunks, strict=False)][::-1]
        before = layer.random(sum(turn.rows for turn in turns[:-1]))
        given = {name: np.concatenate([before[name], inputs[name][done:]]) for name in inputs}
        step = layer.step(turns, decode=rows == 1, **given)
        rig.run(step.kernel)
        outputs.append(rig.contents(step.kernel.out)[step.live_rows()[-rows:]])
        done += rows
    return np.concatenate(outputs), rig.contents(layer.state)[own]


@each_kind
def test_a_sequence_in_chunks_equals_the_whole(rig, kind):
    layer = Recurrence(rig, kind)
    (turn,) = layer.turns([(0, 12)], decode=False)
    inputs = layer.random(turn.rows)
    whole = layer.step([turn], decode=False, **inputs)
    expected = rig.expected(whole.kernel)
    out, state = in_chunks(rig, layer, inputs, (1, turn.rows - 2, 1))
    rule = "a sequence in chunks gives what it gives whole"
    Estimate(*expected[whole.kernel.out][whole.live_rows()]).check(out, rule, "the output")
    Estimate(*expected[layer.state][turn.slot]).check(state, rule, "the last state")


@pytest.mark.parametrize(
    ("kind", "shape"), [("conv", (270, 4)), ("delta", (2, 20, 70, 1)), ("scan", (2, 7, 37, 1))], ids=name_of
)
def test_the_same_bits_in_any_chunks(rig, kind, shape):
    needs(rig.capabilities.batch_invariant, "it does not declare batch_invariant")
    layer = Recurrence(rig, kind, shape)
    (turn,) = layer.turns([(0, 41)], decode=False)
    inputs = layer.random(turn.rows)
    whole = layer.step([turn], decode=False, **inputs)
    needs(rig.device.supports(whole.kernel), "the kernel falls back, and the fallback makes no such promise")
    rig.run(whole.kernel)
    half = turn.rows // 2
    out, state = in_chunks(rig, layer, inputs, (2, half, 1, turn.rows - half - 3))
    rule = "under batch_invariant a row has the same bits whatever the other rows and the chunking"
    Estimate.exactly(rig.contents(whole.kernel.out)[whole.live_rows()]).check(out, rule, "the output")
    Estimate.exactly(rig.contents(layer.state)[turn.slot]).check(state, rule, "the last state")


def test_a_convolution_with_no_bias(rig):
    Recurrence(rig, "conv", bias=None).run([(0, 6), (64, 2)])


def test_a_convolution_whose_sums_overflow_a_plain_exponential(rig):
    Recurrence(rig, "conv").run([(0, 9)], x=rig.normal(9, 24, scale=300))


@pytest.mark.parametrize("kind", ["delta", "scan"])
def test_gates_that_overflow_a_plain_exponential(rig, kind):
    layer = Recurrence(rig, kind)
    gates = {name: rig.rng.choice([-1000, -95, -20, 0, 20, 95, 300], (16, 4)) for name in layer.widths if name != "x"}
    layer.run([(64, 16)], x=layer.random(16)["x"] / 4, **gates)


@pytest.mark.parametrize("kind", ["delta", "scan"])
def test_a_state_that_neither_fades_nor_learns_keeps_its_precision(rig, kind):
    layer = Recurrence(rig, kind)
    layer.run([(5, 1)], **{name: np.full((1, 4), -60.0) for name in layer.widths if name != "x"})


@pytest.mark.parametrize("kind", ["delta", "scan"])
def test_constants_in_the_activation_dtype(rig, kind):
    names = ("a_log", "dt_bias", "d") if kind == "scan" else ("a_log", "dt_bias")
    Recurrence(rig, kind, **{name: rig.constant(rig.normal(4)) for name in names}).run([(64, 3)])


@pytest.mark.parametrize("scale", [0, 3e-4, 50])
def test_queries_and_keys_of_any_length(rig, scale):
    layer = Recurrence(rig, "delta")
    x = layer.random(4)["x"]
    x[:, : -layer.out_width] *= scale
    layer.run([(64, 4)], x=x)


def test_one_key_again_and_again(rig):
    layer = Recurrence(rig, "delta")
    x = layer.random(20)["x"]
    x[:, : -layer.out_width] = np.tile(rig.normal(32), 2)
    layer.run([(0, 20)], x=x, a=np.full((20, 4), -8.0))


@pytest.mark.parametrize(("low", "high"), [(0.5, None), (0.0, 0.3), (0.4, 0.9)])
@pytest.mark.parametrize("chunks", [[(3, 1), (0, 1), (1, 1)], [(64, 6)]], ids=["decode", "prefill"])
def test_the_limits_of_a_time_step(rig, low, high, chunks):
    layer, decode = Recurrence(rig, "scan"), len(chunks) > 1
    step = layer.step(layer.turns(chunks, decode=decode), decode=decode, dt=np.tile([-4, 4, 0, 1], (6, 1)))
    rig.run(attrs.evolve(step.kernel, dt_min=low, dt_max=high))
