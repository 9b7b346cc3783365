"""Faults in the product of each head with its own matrix."""

import numpy as np

from tests.conformance_selftest.backends.broken_indices import TiledWithoutWarmUp, sweep_of
from tests.conformance_selftest.backends.registry import wrong
from tests.support.low_precision import rounded
from tests.support.sound_backends import Queued, held, run
from tokenplane import kernels

HEAD_LINEAR = "kernels/test_head_linear.py"


def matrices(k):
    return held(k.weight).reshape(k.heads, -1, k.weight.shape[1])


@wrong(kernels.HeadLinear, HEAD_LINEAR, base=TiledWithoutWarmUp)
def gives_every_head_the_first_matrix(k):
    run(k, weight=np.tile(matrices(k)[0], (k.heads, 1)))


@wrong(kernels.HeadLinear, HEAD_LINEAR, base=TiledWithoutWarmUp)
def reads_each_matrix_as_its_transpose(k):
    run(k, weight=matrices(k).reshape(k.heads, k.weight.shape[1], -1).swapaxes(1, 2).reshape(k.weight.shape))


@wrong(kernels.HeadLinear, HEAD_LINEAR, base=TiledWithoutWarmUp)
def leaves_its_output_with_the_heads_first(k):
    run(k)
    held(k.out)[:] = held(k.out).reshape(k.out.shape[0], k.heads, -1).swapaxes(0, 1).reshape(k.out.shape)


@wrong(kernels.HeadLinear, HEAD_LINEAR)
def rounds_each_head_to_float16(k):
    run(k, x=rounded(held(k.x), "float16"))


@wrong(kernels.HeadLinear, sweep_of("HeadLinear-heads"), base=Queued)
def multiplies_at_most_64_heads(k):
    run(k)
    held(k.out)[:, 64 * matrices(k).shape[1] :] = 0
