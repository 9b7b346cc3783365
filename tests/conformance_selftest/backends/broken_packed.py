"""Faults in packed weights, and in a backend's own rounding."""

import itertools

import attrs
import numpy as np

import tokenplane as tp
from tests.conformance_selftest.backends.registry import caught_by
from tests.support.sound_backends import Plain
from tokenplane import hookimpl

PACKED, ROUNDING = "allocation/test_packed.py", "allocation/test_rounding.py"


@caught_by(PACKED)
class AdoptsNothing(Plain):
    @hookimpl
    def adopt_packed(self, buffer, data):
        pass


@caught_by(PACKED)
class NamesItsLayoutAfterTheDevice(Plain):
    opened = itertools.count()

    def __init__(self, index, options):
        super().__init__(index, options)
        self.number = next(self.opened)

    @hookimpl
    def packed_layout(self, spec):
        return attrs.evolve(super().packed_layout(spec), key=f"device {self.number}")


@caught_by(PACKED)
class PacksLeftoversAsPadding(Plain):
    leftovers = itertools.count()

    @hookimpl
    def packed_layout(self, spec):
        layout = super().packed_layout(spec)
        return attrs.evolve(layout, nbytes=layout.nbytes + 4)

    @hookimpl
    def read_packed(self, buffer):
        return np.append(super().read_packed(buffer), np.array([next(self.leftovers)], np.int32).view(np.uint8))

    @hookimpl
    def adopt_packed(self, buffer, data):
        super().adopt_packed(buffer, data[:-4])


@caught_by(f"{PACKED}::test_damaged_bytes_are_refused_or_hold_no_index_that_is_out_of_range")
class TrustsPackedColumnOrders(Plain):
    @hookimpl
    def adopt_packed(self, buffer, data):
        format = buffer.spec.quantization
        if format and format.column_orders:
            buffer.handle.order = data[-4 * buffer.shape[1] :].view(np.int32).reshape(1, -1)
        else:
            super().adopt_packed(buffer, data)

    @hookimpl
    def read(self, buffer, start, stop):
        found = super().read(buffer, start, stop)
        return attrs.evolve(found, order=buffer.handle.order) if hasattr(buffer.handle, "order") else found


@caught_by(ROUNDING)
class RoundsToTheLastOfEqualExtremes(Plain):
    @hookimpl
    def quantize_matrix(self, matrix, format):
        mirrored = tp.quantize(matrix[:, ::-1], format)
        return attrs.evolve(mirrored, values=mirrored.values[:, ::-1], scales=mirrored.scales[:, ::-1])


@caught_by(ROUNDING)
class RoundsNanToZero(Plain):
    @hookimpl
    def quantize_matrix(self, matrix, format):
        return tp.quantize(np.where(np.isnan(matrix), np.zeros_like(matrix), matrix), format)
