"""Faults in the kernels over states, and in traces of them."""

import attrs
import numpy as np

from tests.conformance_selftest.backends.registry import caught_by, wrong
from tests.support.low_precision import rounded
from tests.support.sound_backends import Plain, Queued, held, holding, run
from tokenplane import Purpose, hookimpl
from tokenplane.kernels import CausalConv, GatedDelta, Rope, SelectiveScan, StateKernel

FILE, TRACES = "kernels/test_recurrent.py", "traces/test_states.py"
SLOTS, SHAPES = f"{FILE}::test_each_sequence_advances_its_own_slot", f"{FILE}::test_awkward_shapes"
REAL = f"{FILE}::test_the_heads_of_a_real_model"


def with_batch(k, **contents):
    changed = {name: holding(getattr(k.batch, name), data) for name, data in contents.items()}
    return attrs.evolve(k, batch=attrs.evolve(k.batch, **changed))


def spans(k):
    return list(k.batch.spans(held(k.batch.positions), held(k.batch.starts), held(k.batch.slots)))


def never_at_zero(k):
    return with_batch(k, positions=held(k.batch.positions) + (held(k.batch.positions) >= 0))


@wrong(StateKernel, f"{FILE}::test_a_reused_slot_starts_clean_and_a_ruined_sequence_harms_no_other")
def clears_a_slot_by_multiplying_by_zero(k):
    for slot, _, first in spans(k):
        held(k.state)[slot] *= first > 0
    run(never_at_zero(k))


@wrong(StateKernel, f"{FILE}::test_a_reused_slot_starts_clean_and_a_ruined_sequence_harms_no_other")
def clears_only_the_slots_that_hold_nan(k):
    for slot, _, _ in spans(k):
        held(k.state)[slot] = np.nan_to_num(held(k.state)[slot])
    run(never_at_zero(k))


@wrong(StateKernel, f"{FILE}::test_a_sequence_in_chunks_equals_the_whole")
def begins_every_prefill_from_zeros(k):
    for slot, rows, _ in spans(k):
        if rows.stop - rows.start > 1:
            held(k.state)[slot] = 0
    run(k)


@wrong(StateKernel, SLOTS)
def takes_a_sequences_index_for_its_slot(k):
    run(with_batch(k, slots=np.arange(k.batch.slots.shape[0])))


@wrong(StateKernel, f"{FILE}::test_a_sequence_with_no_slot_is_padding")
def takes_no_slot_for_the_last(k):
    run(with_batch(k, slots=held(k.batch.slots) % k.state.shape[0]))


@wrong(StateKernel, SLOTS)
def clears_the_slot_of_an_idle_sequence(k):
    run(k)
    held(k.state)[list(set(held(k.batch.slots)) - {-1, *(slot for slot, _, _ in spans(k))})] = 0


@wrong(StateKernel, SLOTS)
def stops_after_128_rows(k):
    run(with_batch(k, positions=np.where(np.arange(k.x.shape[0]) < 128, held(k.batch.positions), -1)))


@wrong(StateKernel, f"{FILE}::test_many_sequences")
def stops_after_32_sequences(k):
    run(with_batch(k, slots=np.where(np.arange(k.batch.slots.shape[0]) < 32, held(k.batch.slots), -1)))


@wrong(StateKernel, REAL)
def never_stores_the_state(k):
    run(k, state=held(k.state).copy())


@wrong(
    (GatedDelta, SelectiveScan), f"{FILE}::test_a_state_that_neither_fades_nor_learns_keeps_its_precision", base=Queued
)
def keeps_the_state_in_the_activation_dtype(k):
    run(k)
    held(k.state)[:] = rounded(held(k.state), "float16")


@wrong(StateKernel, f"{FILE}::test_the_same_bits_in_any_chunks", batch_invariant=True)
def rounds_a_decode_step_otherwise(k):
    run(k)
    if all(rows.stop - rows.start == 1 for _, rows, _ in spans(k)):
        held(k.out)[:] = np.nextafter(held(k.out), np.float32(0))


@wrong(CausalConv, REAL)
def reverses_the_taps(k):
    run(k, weight=held(k.weight)[:, ::-1])


@wrong(CausalConv, REAL)
def forgets_the_bias_of_a_convolution(k):
    run(attrs.evolve(k, bias=None))


@wrong(CausalConv, SLOTS)
def keeps_only_this_steps_inputs(k):
    run(k)
    for slot, rows, _ in spans(k):
        if rows.stop - rows.start > 1:
            held(k.state)[slot, :, : rows.start - rows.stop] = 0


@wrong(GatedDelta, REAL)
def transposes_a_square_state(k):
    run(k, state=held(k.state).swapaxes(2, 3))


@wrong(GatedDelta, REAL)
def swaps_the_two_gates(k):
    run(k, a=held(k.b), b=held(k.a))


@wrong(GatedDelta, REAL)
def forgets_to_scale_the_queries(k):
    run(k)
    held(k.out)[:] *= k.state.shape[2] ** 0.5


@wrong(GatedDelta, f"{FILE}::test_queries_and_keys_of_any_length")
def norms_with_no_epsilon(k):
    x = held(k.x).copy()
    x[:, : -k.out.shape[1]] *= 1024
    run(k, x=x)


@wrong(GatedDelta, SHAPES)
def deals_the_key_heads_round(k):
    _, heads, size, _ = k.state.shape
    pairs = held(k.x)[:, : -k.out.shape[1]].reshape(-1, 2, k.key_heads, size)[:, :, np.arange(heads) % k.key_heads]
    x = holding(k.x, np.hstack([pairs.reshape(len(pairs), -1), held(k.x)[:, -k.out.shape[1] :]]))
    x.spec = attrs.evolve(x.spec, shape=held(x).shape)
    run(attrs.evolve(k, x=x, key_heads=heads))


@wrong(SelectiveScan, REAL)
def forgets_the_skip(k):
    run(k, d=0 * held(k.d))


@wrong(SelectiveScan, SHAPES)
def gives_every_head_the_first_group(k):
    x, width = held(k.x).copy(), k.out.shape[1]
    x[:, width:] = x[:, width:].reshape(len(x), 2, k.groups, -1)[:, :, [0] * k.groups].reshape(len(x), -1)
    run(k, x=x)


@wrong(SelectiveScan, f"{FILE}::test_the_limits_of_a_time_step")
def limits_the_time_step_only_in_a_prefill(k):
    run(k if any(rows.stop - rows.start > 1 for _, rows, _ in spans(k)) else attrs.evolve(k, dt_min=0, dt_max=None))


@wrong(SelectiveScan, f"{FILE}::test_gates_that_overflow_a_plain_exponential")
def takes_the_logarithm_of_an_exponential(k):
    run(k, dt=np.log(np.exp(held(k.dt))))


@caught_by(f"{TRACES}::test_a_capture_advances_no_state_and_each_replay_advances_it_once")
class WarmsUpInItsFirstReplay(Plain):
    """No other kernel shows that, unless its output is its input."""

    @hookimpl
    def capture_trace(self, step):
        return [list(step.kernels), list(step.kernels)]

    @hookimpl
    def replay_trace(self, record):
        super().replay_trace(record[0] + record[1])
        record[1].clear()


@caught_by(f"{TRACES}::test_a_capture_advances_no_state_and_each_replay_advances_it_once")
class TunesOnLiveStatesInACapture(Plain):
    @hookimpl
    def capture_trace(self, step):
        for k in step.kernels:
            run(k, out=held(k.out).copy())
        return list(step.kernels)


@caught_by(TRACES)
class FreezesTheSlotsInATrace(Plain):
    @hookimpl
    def capture_trace(self, step):
        return [with_batch(k, slots=held(k.batch.slots).copy()) for k in step.kernels]


@caught_by("traces/test_replay.py::test_a_replay_reads_the_weight_that_was_last_copied_in")
class KeepsAPackedWeightThroughACopy(Plain):
    @hookimpl
    def copy(self, source, target, source_start, target_start, count):
        packed = target.handle.weight().copy() if target.spec.purpose is Purpose.WEIGHT else None
        super().copy(source, target, source_start, target_start, count)
        target.handle._widened = packed
        return True


@caught_by("traces/test_replay.py::test_a_replay_reads_rotary_tables_that_are_activations")
class FreezesRotaryTablesInATrace(Plain):
    @hookimpl
    def capture_trace(self, step):
        return [
            attrs.evolve(k, cos=holding(k.cos, held(k.cos).copy())) if isinstance(k, Rope) else k for k in step.kernels
        ]
