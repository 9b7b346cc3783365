"""Faults that need a whole model, or a crowded schedule, to show."""

import numpy as np

from tests.conformance_selftest.backends.registry import caught_by, wrong
from tests.support.low_precision import rounded
from tests.support.sound_backends import Plain, Tiled, held, run
from tokenplane import kernels


@caught_by("models")
class KeepsTheFirstKeysThatItSawInAPage(Plain):
    """Right until a page is reused."""

    def compute(self, kernel):
        if not isinstance(kernel, kernels.PagedAttention):
            return super().compute(kernel)
        keys = held(kernel.key_cache)
        packed = vars(kernel.key_cache.handle).setdefault("packed", keys.copy())
        np.copyto(packed, keys, where=np.isnan(packed))
        return run(kernel, key_cache=packed)


@wrong(kernels.Linear, "models")
def keeps_one_packed_weight_for_each_label(k):
    packed = vars(k.x.device.backend).setdefault("packed", {})
    run(k, weight=packed.setdefault((k.label.rpartition(".")[2], k.weight.shape), held(k.weight)))


@wrong(kernels.Add, "models")
def keeps_the_residual_in_float16(k):
    run(k)
    held(k.out)[:] = rounded(held(k.out), "float16")


@wrong(kernels.Rope, "models/test_schedules.py", base=Tiled)
def rotates_from_the_start_of_each_chunk_behind_low_precision(k):
    positions = held(k.positions)
    run(k, positions=np.where(positions < 0, -1, positions % 64))


@wrong(kernels.Experts, "models/test_schedules.py::test_mixtral")
def keeps_the_first_layers_experts_packed_for_every_layer(k):
    run(k, down=vars(k.x.device.backend).setdefault("packed", held(k.down)))
