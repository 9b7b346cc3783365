"""Backends of several chips that are right. The suite must pass them all."""

import attrs
import numpy as np

import tokenplane as tp
from tests.support.low_precision import rounded
from tests.support.sound_backends import Tiled
from tokenplane import hookimpl
from tokenplane_reference import ReferenceBackend
from tokenplane_reference.mesh import Mesh
from tokenplane_reference.storage import footprint


class Chips(ReferenceBackend):
    """The reference, with seams for the others."""

    runs_fallbacks = False
    declared = {}  # noqa: RUF012
    mesh_type = Mesh

    def __init__(self, index, options):
        super().__init__(index, options)
        self._mesh = self.mesh_type(options.tensor_parallel_size)

    @hookimpl
    def capabilities(self):
        return attrs.evolve(super().capabilities(), ran_on="mock", **self.declared)


class BlockFloats(Chips):
    """It has formats of its own, in which a row is truncated to integers that share one exponent."""

    declared = {"own_formats": {"block8": 8.5, "block4": 4.5}}  # noqa: RUF012

    def kept_bits(self, spec):
        return int(self.declared["own_formats"][spec.own_format])

    def saved_bytes(self, spec):
        if spec.own_format is None:
            return 0
        return footprint(spec.shard(self._chips)) - self.capabilities().stored_bytes(spec)

    def steps(self, spec, weights):
        _, exponents = np.frexp(np.abs(weights).max(axis=1, keepdims=True))
        return np.ldexp(1.0, exponents + 1 - self.kept_bits(spec))

    @hookimpl
    def allocate(self, spec):
        storage = super().allocate(spec)
        self._used -= self.saved_bytes(spec)
        return storage

    @hookimpl
    def free(self, buffer):
        super().free(buffer)
        self._used += self.saved_bytes(buffer.spec)

    @hookimpl
    def write(self, buffer, data, start):
        if buffer.spec.own_format is not None:
            weights = data.astype(np.float64)
            steps = self.steps(buffer.spec, weights)
            data = (np.trunc(weights / steps) * steps).astype(data.dtype)
        super().write(buffer, data, start)


class Bfloat16Ring(Mesh):
    """Each chip adds its term to what the one before it sent, and all that is sent is bfloat16."""

    def all_reduce(self, terms):
        total = 0
        for term in terms:
            total = rounded(total + rounded(term, "bfloat16"), "bfloat16")
        return total


class TiledChips(BlockFloats):
    """Like a board of tiled accelerators. Each sums in float32, so no other tolerance hides the ring's roundings."""

    declared = Tiled.declared | BlockFloats.declared | {"accumulation_dtype": "float32"}
    mesh_type = Bfloat16Ring

    @hookimpl
    def fill_page_table(self, request):
        return request.table(-1 if request.use is tp.PageTableUse.PREFILL_WRITE else 0)

    @hookimpl
    def supports(self, kernel):
        return kernel.feature not in ("lora", "tree", "recurrent") and super().supports(kernel)
