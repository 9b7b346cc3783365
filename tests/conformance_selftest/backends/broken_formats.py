"""Faults in the general quantised formats: offsets, factors, odd widths, codebooks, float8 and column orders."""

import attrs
import numpy as np

from tests.conformance_selftest.backends.broken_experts import EXPERTS, wrong_stage
from tests.conformance_selftest.backends.broken_indices import sweep_of
from tests.conformance_selftest.backends.registry import caught_by, wrong
from tests.support.low_precision import StagedExperts, as_integers, rounded, rounded_inputs
from tests.support.sound_backends import Plain, Queued, held, holding, run
from tokenplane import QuantizedArray, hookimpl, kernels
from tokenplane_conformance.harness.formats import REAL_FORMATS
from tokenplane_reference.storage import footprint

STORAGE = "allocation/test_quantized_storage.py"
EXTREMES = "kernels/test_quantized.py::test_extremes_that_saturate_or_overflow_integer_sums[affine-lowest-1]"
ROUNDING = {"quantized_activation_bits": 7}
"""The coarsest inputs that one of our backends declares, behind which a fault is the hardest to see."""


def case(name):
    return f"kernels/test_quantized.py::{name}"


def stored(buffer):
    return buffer.handle.read(0, buffer.shape[0])


def misread(selector, feature, kind=kernels.Linear, **declared):
    """Makes a backend from a function that gives the arrays which a kernel reads in place of a weight's own."""
    field = "table" if kind is kernels.Embedding else "weight"

    def make(function):
        def launch(k):
            weight = stored(getattr(k, field))
            run(k, **{field: attrs.evolve(weight, **function(weight) or {}).dequantize()})

        launch.__name__ = function.__name__
        return wrong(kind, selector, feature, **ROUNDING | declared)(launch)

    return make


# Offsets, factors and widths


@misread(case("test_linear[affine-1-18-192]"), "affine")
def subtracts_the_offsets(w):
    return w.format.offsets and {"offsets": -w.offsets}


@misread(case("test_linear[affine-32-8-64]"), "affine")
def keeps_the_first_supergroups_factors(w):
    if w.format.supergroup_size:
        first = w.scale_factors[:, : w.format.block_size // w.format.group_size]
        return {"scale_factors": np.tile(first, w.scales.shape[1])}


@misread(case("test_linear[affine-2-3-17]"), "affine")
def swaps_the_two_halves_of_a_byte_of_factors(w):
    return w.format.factor_bits == 4 and {"scale_factors": w.offset_factors, "offset_factors": w.scale_factors}


@misread(case("test_every_value_zero_point_and_factor[affine-1]"), "affine")
def cannot_negate_a_factor_of_minus_128(w):
    return w.format.supergroup_size and {"scale_factors": np.maximum(w.scale_factors, -127)}


@misread(case("test_every_value_zero_point_and_factor[affine-17]"), "affine")
def keeps_6_bits_of_an_offset_factor(w):
    return w.offset_factors is not None and {"offset_factors": w.offset_factors & 63}


@misread(case("test_every_value_zero_point_and_factor[4-1]"), "int4")
def packs_zero_points_into_4_bits(w):
    return w.format.zero_points and {"zeros": w.zeros << 4 >> 4}


@misread(case("test_a_bias_padding_rows_and_a_row_that_is_not_finite[affine]"), "affine")
def drops_the_fifth_bit(w):
    return w.format.bits == 5 and {"values": w.values & 15}


@misread(case("test_subnormal_and_large_scales[affine]"), "affine")
def flushes_subnormal_offsets(w):
    return w.format.offsets and {"offsets": w.offsets * (np.abs(w.offsets) >= 2**-14)}


@misread(case("test_embedding[affine-embedding]"), "affine", kernels.Embedding)
def embeds_with_no_offsets(w):
    return w.format.offsets and {"offsets": w.offsets * 0}


@wrong(kernels.Linear, case("test_inputs_that_are_hard_to_round[affine-uneven_groups]"), "affine", **ROUNDING)
def rounds_a_supergroup_with_one_step(k):
    integers, steps = as_integers(held(k.x), 8, k.weight.spec.quantization.block_size)
    run(k, x=(integers * steps).reshape(k.x.shape))


@wrong(kernels.Linear, EXTREMES, "affine", **ROUNDING)
def sums_a_group_of_6_bit_products_in_16_bits(k):
    weight = stored(k.weight)
    if weight.format.bits != 6:
        return run(k)
    integers, steps = as_integers(held(k.x), 8, weight.format.group_size)
    sums = np.einsum("rgk,ogk->rog", integers, weight.values.reshape(len(weight), *integers.shape[1:]))
    held(k.out)[:] = (sums.astype(int).astype(np.int16) * steps[:, None, :, 0] * weight.group_scales()).sum(axis=2)


# Codebooks and float8


@misread(case("test_linear[codebook-1-18-192]"), "codebook")
def knows_one_codebook(w):
    return {"format": attrs.evolve(w.format, codebook=REAL_FORMATS["IQ4_NL"].codebook)}


@misread("envelope/test_formats.py::test_random_formats[codebook]", "codebook")
def cannot_negate_a_level_of_minus_128(w):
    return {"format": attrs.evolve(w.format, codebook=tuple(max(level, -127) for level in w.format.codebook))}


@misread(case("test_scales_outside_the_range_of_float16[codebook-1]"), "codebook")
def holds_bfloat16_scales_as_float16(w):
    return {"scales": w.scales.astype(np.float32).clip(-65504, 65504).astype(np.float16).astype(w.scales.dtype)}


@misread(case("test_every_value_zero_point_and_factor[float8-1]"), "float8")
def flushes_float8_subnormals(w):
    return {"values": w.values * (w.values & 0x78 != 0)}


@misread(case("test_an_embedding_of_every_value_zero_point_and_factor[float8]"), "float8", kernels.Embedding)
def takes_float8s_top_exponent_for_240(w):
    return {"values": np.where(w.values & 0x78 == 0x78, w.values & -128 | 0x77, w.values)}


@misread(case("test_linear[float8-32-8-64]"), "float8")
def shares_one_rows_scales_with_its_whole_block(w):
    return {"scales": w.scales[np.arange(len(w)) // 128 * 128]}


# Column orders


@misread(case("test_linear[reordered-1-18-192]"), "reordered")
def inverts_the_order(w):
    return {"order": np.argsort(w.order).astype(np.int32)}


@wrong(kernels.Linear, case("test_inputs_that_are_hard_to_round[reordered-uneven_groups]"), "reordered", **ROUNDING)
def rounds_the_inputs_before_it_reorders_them(k):
    integers, steps = as_integers(held(k.x), 8, k.weight.spec.quantization.group_size)
    run(k, x=(integers * steps).reshape(k.x.shape))


def run_in_the_first_order(k, has_that_order):
    first = stored(k.linears[0].weight)
    for linear in k.linears:
        weight = stored(linear.weight)
        if getattr(weight, "order", None) is not None and has_that_order(first, linear):
            weight = attrs.evolve(weight, order=first.order)
        run(linear, weight=weight.dequantize() if isinstance(weight, QuantizedArray) else weight)


@wrong(kernels.MultiLinear, case("test_projections_of_one_input_in_several_formats[reordered]"), **ROUNDING)
def reorders_the_input_once_for_all_projections(k):
    run_in_the_first_order(k, lambda first, linear: True)


@wrong(kernels.MultiLinear, case("test_projections_that_share_one_column_order"), **ROUNDING)
def compares_only_the_start_of_two_orders(k):
    run_in_the_first_order(k, lambda first, linear: (stored(linear.weight).order[0, :8] == first.order[0, :8]).all())


@wrong(kernels.MultiLinear, case("test_projections_whose_formats_group_one_input_differently[affine-1]"), **ROUNDING)
def rounds_the_input_once_for_all_formats(k):
    x = rounded_inputs(held(k.linears[0].x), k.linears[0].weight, 8)
    for linear in k.linears:
        run(linear, x=x)


@caught_by("traces/test_quantized_weights.py::test_a_replay_follows_new_inputs_and_a_new_weight[reordered-1]")
class CapturesThatTwoOrdersAreEqual(Plain):
    @hookimpl
    def capture_trace(self, step):
        (kernel,) = step.kernels
        return [(kernel, np.array_equal(*(stored(linear.weight).order for linear in kernel.linears)))]

    @hookimpl
    def replay_trace(self, record):
        ((kernel, are_equal),) = record
        run_in_the_first_order(kernel, lambda first, linear: are_equal)


# Experts


def project_with(self, x, matrix, bias, index, **arrays):
    matrix = holding(matrix, attrs.evolve(stored(matrix), **arrays).dequantize())
    return StagedExperts.project(self, x, matrix, bias, index)


@wrong_stage("project", f"{EXPERTS}::test_quantised_weights[1-reordered]", base=Plain, **ROUNDING)
def gives_every_expert_the_first_order(self, x, matrix, bias, index):
    order = stored(matrix).order
    return project_with(self, x, matrix, bias, index, order=np.tile(order[:1], (len(order), 1)))


@wrong_stage("project", f"{EXPERTS}::test_column_orders_of_matrices_that_hold_only_some_experts", Plain, **ROUNDING)
def numbers_the_orders_from_expert_0(self, x, matrix, bias, index):
    return project_with(self, x, matrix, bias, index, order=np.roll(stored(matrix).order, -self.k.first_expert, 0))


@wrong_stage("project", f"{EXPERTS}::test_quantised_weights[19-affine]", base=Plain, **ROUNDING)
def gives_every_expert_the_first_offsets(self, x, matrix, bias, index):
    if (offsets := stored(matrix).offsets) is not None:
        offsets = np.tile(offsets[: len(offsets) // len(self.k.held)], (len(self.k.held), 1))
    return project_with(self, x, matrix, bias, index, offsets=offsets)


@wrong_stage("project", f"{EXPERTS}::test_a_gate_an_up_and_a_down_of_three_feature_sets", base=Plain, **ROUNDING)
def reads_the_up_matrix_with_the_gates_kind_of_levels(self, x, matrix, bias, index):
    format = matrix.spec.quantization
    if matrix is self.k.up:
        format = attrs.evolve(format, codebook=format.codebook and tuple(range(16)))
    return project_with(self, x, matrix, bias, index, format=format)


# Batch invariance


@wrong(kernels.Linear, "kernels/test_invariance.py::test_a_row_in_batches_of_any_size[affine]", batch_invariant=True)
def adds_the_offsets_in_another_order_for_many_rows(k):
    x, weight = held(k.x).astype(np.float64), held(k.weight).astype(np.float64)
    sums = np.array([weight @ row for row in x])
    is_other_path = k.weight.spec.quantization.factor_bits == 4 and len(x) > 16
    held(k.out)[:] = rounded(sums / 3, "float32") * np.float32(3) if is_other_path else sums


# Storage


def misreturned(selector):
    """Makes a backend from a function that gives the arrays which a read returns in place of the stored ones."""

    def make(function):
        @hookimpl
        def read(self, buffer, start, stop):
            data = Plain.read(self, buffer, start, stop)
            return attrs.evolve(data, **function(data)) if buffer.spec.quantization else data

        return caught_by(selector)(type(function.__name__, (Plain,), {"read": read}))

    return make


@misreturned(f"{STORAGE}::test_a_quantized_buffer_round_trips_and_copies[float8-weight]")
def loses_the_sign_of_a_float8_zero(w):
    return {"values": w.values * (w.values != -128)}


@misreturned(f"{STORAGE}::test_a_quantized_buffer_round_trips_and_copies[affine-embedding]")
def returns_the_offsets_negated(w):
    return {"offsets": None if w.offsets is None else -w.offsets}


@misreturned(f"{STORAGE}::test_a_buffer_keeps_each_of_several_column_orders")
def keeps_only_the_first_order(w):
    return {"order": np.tile(w.order[:1], (len(w.order), 1))}


@caught_by(f"{STORAGE}::test_a_quantized_buffer_round_trips_and_copies[reordered-weight]")
class CopiesAWeightWithoutItsOrder(Plain):
    @hookimpl
    def copy(self, source, target, source_start, target_start, count):
        target.handle.write(attrs.evolve(stored(source), order=stored(target).order), 0)
        return True


@caught_by(f"{STORAGE}::test_freeing_a_quantized_buffer_gives_all_its_arrays_back[reordered]")
class NeverFreesAnOrder(Plain):
    @hookimpl
    def free(self, buffer):
        super().free(buffer)
        self._used += 4 * buffer.shape[1]


@caught_by(f"{STORAGE}::test_free_memory_falls_by_a_quantized_buffer[affine]")
class CountsOnlyTheScalesOfAWeight(Plain):
    @hookimpl
    def allocate(self, spec):
        self._used -= footprint(spec) - spec.nbytes // 16
        return super().allocate(spec)


# Real sizes, and formats that only the whole envelope tries


@misread("envelope/test_formats.py::test_a_format_of_real_files[Q3_K]", "affine")
def cannot_hold_minus_4_in_3_bits(w):
    return w.format.bits == 3 and w.format.supergroup_size and {"values": np.maximum(w.values, -3)}


@misread(sweep_of("Linear_reordered-inputs"), "reordered")
def orders_only_the_first_32768_columns(w):
    order = w.order.copy()
    order[order >= 2**15] = np.sort(order[order >= 2**15])
    return {"order": order}


@wrong(kernels.Linear, sweep_of("Linear_float8_prefill-inputs"), "float8", base=Queued)
def ends_a_group_that_is_a_whole_row_at_32768_columns(k):
    x = held(k.x).copy()
    if k.weight.spec.quantization.group_size == x.shape[1]:
        x[:, 2**15 :] = 0
    run(k, x=x)


@wrong_stage("project", sweep_of("Experts_reordered-experts"), base=Plain)
def numbers_the_orders_in_a_byte(self, x, matrix, bias, index):
    order = stored(matrix).order
    return project_with(self, x, matrix, bias, index, order=order[np.arange(len(order)) % 256])
