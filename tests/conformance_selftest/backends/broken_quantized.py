"""Faults in the kernels over integer weights."""

import attrs
import numpy as np

from tests.conformance_selftest.backends.registry import wrong
from tests.support.sound_backends import Queued, held, integer_inputs, run
from tokenplane import kernels

QUANTIZED = "kernels/test_quantized.py"


def stored(k):
    return k.weight.handle.read(0, k.weight.shape[0])


def run_with(k, **parts):
    run(k, weight=attrs.evolve(stored(k), **parts).dequantize())


def integer_product(k, bits, add_up):
    """`add_up` takes the products, [rows, outputs, groups, group size], to each group's sum."""
    (integers, steps), weight = integer_inputs(k, bits), stored(k)
    products = np.nan_to_num(integers).astype(np.int64)[:, None] * weight.values.reshape(*weight.scales.shape, -1)
    out = (add_up(products) * steps[:, None, :, 0] * weight.scales).sum(axis=2)
    held(k.out)[:] = out + (held(k.bias) if k.bias else 0)


@wrong(kernels.Linear, QUANTIZED, "int8")
def cannot_negate_minus_128(k):
    run_with(k, values=np.maximum(stored(k).values, -127))


@wrong(kernels.Linear, QUANTIZED, "int4")
def reads_minus_8_as_zero(k):
    run_with(k, values=np.where(stored(k).values == -8, np.int8(0), stored(k).values))


@wrong(kernels.Linear, QUANTIZED, "int4")
def swaps_the_nibbles_of_an_odd_last_group(k):
    values = stored(k).values
    if values.shape[1] % 64:
        values[:, -32:] = values[:, -32:].reshape(-1, 16, 2)[..., ::-1].reshape(-1, 32)
    run_with(k, values=values)


@wrong(kernels.Linear, QUANTIZED, "int8")
def takes_scales_to_be_positive(k):
    run_with(k, scales=np.abs(stored(k).scales))


@wrong(kernels.Linear, QUANTIZED, "int4")
def takes_a_zero_scale_for_one(k):
    scales = stored(k).scales
    run_with(k, scales=scales + (scales == 0))


@wrong(kernels.Linear, QUANTIZED, "int4", base=Queued)
def ignores_zero_points(k):
    zeros = stored(k).zeros
    run_with(k, zeros=None if zeros is None else zeros * 0)


@wrong(
    kernels.Linear,
    f"{QUANTIZED}::test_extremes_that_saturate_or_overflow_integer_sums",
    "int8",
    quantized_activation_bits=8,
)
def saturates_pairs_of_byte_products(k):
    def add_up(products):  # As a multiply-add does, whose unsigned operand has been moved up by 128.
        offset = 128 * stored(k).values.astype(np.int64).reshape(products.shape[1:])
        pairs = (products + offset).reshape(*products.shape[:3], -1, 2).sum(axis=4)
        return pairs.clip(-(2**15), 2**15 - 1).sum(axis=3) - offset.sum(axis=2)

    integer_product(k, 8, add_up)


@wrong(kernels.Linear, QUANTIZED, "int4", quantized_activation_bits=8)
def overflows_16_bits_over_two_groups(k):
    integer_product(k, 8, lambda products: (2 * products.sum(axis=3)).astype(np.int16) / 2)


@wrong(kernels.Linear, QUANTIZED, "int8", quantized_activation_bits=16)
def rounds_inputs_to_8_bits_and_declares_16(k):
    integer_product(k, 8, lambda products: products.sum(axis=3))


@wrong(kernels.Linear, QUANTIZED, "int8")
def rounds_inputs_and_declares_nothing(k):
    integer_product(k, 12, lambda products: products.sum(axis=3))


@wrong(kernels.Linear, f"{QUANTIZED}::test_inputs_that_are_hard_to_round", "int8", quantized_activation_bits=8)
def rounds_a_whole_row_with_one_step(k):
    integers, steps = integer_inputs(k, 8, k.x.shape[1])
    run(k, x=(integers * steps).reshape(k.x.shape))


@wrong(kernels.Linear, QUANTIZED, "int4", quantized_activation_bits=8)
def divides_by_the_peak_of_a_zero_group(k):
    integers, steps = integer_inputs(k, 8)
    run(k, x=(integers * steps * (steps / steps)).reshape(k.x.shape))


@wrong(kernels.Embedding, QUANTIZED, "int8")
def embeds_with_the_first_groups_scale(k):
    table = k.table.handle.read(0, k.table.shape[0])
    run(k, table=attrs.evolve(table, scales=np.broadcast_to(table.scales[:, :1], table.scales.shape)).dequantize())
