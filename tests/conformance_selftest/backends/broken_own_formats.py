"""Faults in the formats to which a backend rounds weights itself."""

from tests.conformance_selftest.backends.registry import caught_by
from tests.support.sound_meshes import BlockFloats
from tokenplane import hookimpl
from tokenplane_conformance.oracle.own_formats import RULE

OWN_FORMATS = "allocation/test_own_formats.py"


@caught_by(OWN_FORMATS, RULE)
class KeepsTwoBitsFewerThanItDeclares(BlockFloats):
    def kept_bits(self, spec):
        return super().kept_bits(spec) - 2


@caught_by(OWN_FORMATS, RULE)
class RoundsEveryMatrixWithOneScale(BlockFloats):
    def steps(self, spec, weights):
        return 2.0 ** (1 - self.kept_bits(spec))


@caught_by(OWN_FORMATS, "a weight in an own format takes at most")
class StoresItsOwnFormatsAsFloats(BlockFloats):
    def saved_bytes(self, spec):
        return 0


@caught_by(OWN_FORMATS, "Linear gives")
class ReadsBackWeightsThatItDoesNotUse(BlockFloats):
    @hookimpl
    def write(self, buffer, data, start):
        buffer.handle.given = data.copy()
        super().write(buffer, data, start)

    @hookimpl
    def read(self, buffer, start, stop):
        return buffer.handle.given[start:stop] if buffer.spec.own_format else super().read(buffer, start, stop)
