"""Faults that show only at some size: a capped grid, a fixed scratch, a dropped tail, or a wrong variant."""

import attrs
import numpy as np

from tests.conformance_selftest.backends.broken_indices import TiledWithoutWarmUp, is_decode, sweep_of
from tests.conformance_selftest.backends.registry import caught_by, wrong
from tests.support.sound_backends import Plain, Queued, held, run
from tokenplane import hookimpl, kernels


def run_without_writing(k, region, buffer=None):
    """Runs the kernel as if its grid did not reach that region of `buffer`, which by default is `out`."""
    out = held(buffer or k.out)
    before = out[region].copy()
    run(k)
    out[region] = before


def seeing_at_most(k, positions):
    """The attention kernel, with each row's context cut to its last `positions`."""
    return attrs.evolve(k, window=min(k.window or positions, positions))


# Capped grids


@wrong(kernels.PagedAttention, sweep_of("PagedAttention_decode-sequences"), base=Queued)
def decodes_at_most_256_sequences(k):
    if is_decode(k):
        run_without_writing(k, np.s_[256:])
    else:
        run(k)


@wrong(kernels.Linear, sweep_of("Linear-outputs"), base=TiledWithoutWarmUp)
def computes_at_most_65535_outputs(k):
    run_without_writing(k, np.s_[:, 65535:])


@wrong(kernels.AddRmsNorm, sweep_of("AddRmsNorm-width"), base=Queued)
def stores_at_most_8192_columns_of_the_fused_sum(k):
    run_without_writing(k, np.s_[:, 8192:], k.add.out)


# Fixed scratch


@wrong(kernels.PagedAttention, sweep_of("PagedAttention_decode-context"), base=Queued)
def has_scratch_for_64_splits_of_512_positions(k):
    """Later splits take the places of the first ones."""
    run(seeing_at_most(k, 64 * 512))


@wrong(kernels.TopK, sweep_of("TopK-k"))
def has_scratch_for_256_candidates(k):
    run_without_writing(k, np.s_[:, 256:])


@wrong(kernels.Linear, sweep_of("Linear_int4-inputs"), "int4", base=Queued)
def stages_at_most_16384_inputs_of_an_int4_product(k):
    x = held(k.x).copy()
    x[:, 16384:] = 0
    run(k, x=x)


# Dropped tails


@wrong(kernels.RmsNorm, sweep_of("RmsNorm-width"), base=Queued)
def sums_only_whole_vectors_of_a_wide_norm(k):
    size = k.weight.shape[0]
    summed = size - size % 8 if size > 4096 else size
    x = held(k.x).astype(np.float32).reshape(-1, size)
    mean = (x[:, :summed] ** 2).sum(axis=1, keepdims=True) / size
    normed = x / np.sqrt(mean + k.eps) * held(k.weight)
    held(k.out)[:] = normed.reshape(k.out.shape)


@caught_by(sweep_of("transfer-read_bytes", "buffers"))
class DropsTheLastPieceOfALargeRead(Plain):
    piece_bytes = 16 << 20

    @hookimpl
    def read(self, buffer, start, stop):
        data = super().read(buffer, start, stop)
        if isinstance(data, np.ndarray) and data.nbytes > self.piece_bytes:
            copied = data.nbytes - data.nbytes % self.piece_bytes
            data.reshape(-1).view(np.uint8)[copied:] = 0
        return data


# Wrong variants


@wrong(kernels.Linear, sweep_of("Linear-rows"), base=Queued)
def forgets_the_bias_from_33_to_64_rows(k):
    if 32 < k.x.shape[0] <= 64:
        k = attrs.evolve(k, bias=None)
    run(k)


@wrong(kernels.PagedAttention, sweep_of("PagedAttention_tree-context"), "tree", base=Queued)
def ignores_the_mask_in_a_long_context(k):
    if held(k.batch.positions).max() >= 8192:
        k = attrs.evolve(k, mask=None)
    run(k)


@wrong(kernels.PagedAttention, sweep_of("PagedAttention_decode-window"), base=Queued)
def sees_one_position_too_many_in_a_long_window(k):
    if k.window and k.window > 4096:
        k = attrs.evolve(k, window=k.window + 1)
    run(k)


@wrong(kernels.Argmax, sweep_of("Argmax-vocabulary"))
def gives_a_tie_between_splits_to_the_later_one(k):
    run(k)
    for row, logits in enumerate(held(k.x)):
        if not np.isfinite(logits).all():
            continue
        winners = np.flatnonzero(logits == logits.max())
        splits = winners // 32768
        held(k.out)[row] = winners[splits == splits[-1]][0]
