"""Weights that a backend rounds to formats of its own."""

from collections.abc import Iterator

from tokenplane import Array, Buffer, BufferSpec, Purpose
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.oracle import own_formats
from tokenplane_conformance.rules import needs


def each_own_format(rig: Rig) -> Iterator[str]:
    """The declared ones. A failure names the one that was being tried. All buffers are freed after each."""
    needs(rig.capabilities.own_formats, "it declares no own formats")
    for name, bits in rig.capabilities.own_formats.items():
        rig.failed_at = f"own format: {name}, of {bits:g} bits"
        yield name
        rig.free_all()


def own_format_spec(rig: Rig, name: str, outputs: int, inputs: int, shard_axis: int | None = None) -> BufferSpec:
    dtype = rig.capabilities.weight_dtypes[0]
    shape = (outputs, inputs)
    return BufferSpec(shape=shape, dtype=dtype, purpose=Purpose.WEIGHT, own_format=name, shard_axis=shard_axis)


def rounded_weight(rig: Rig, spec: BufferSpec, largest: float = 1.0) -> Buffer:
    """A checked buffer that was given evenly spread weights. Kernels are then judged on what it kept of them."""
    weight = rig.allocate(spec)
    rig.write(weight, rig.rng.uniform(-largest, largest, spec.shape))
    accept_rounding(rig, weight, rig.contents(weight))
    return weight


def accept_rounding(rig: Rig, weight: Buffer, given: Array) -> None:
    """Check that `weight` is near what it was `given`, and record that it must stay as it is."""
    assert weight.spec.own_format is not None
    bits = rig.capabilities.own_formats[weight.spec.own_format]
    own_formats.kept_in(bits, given).check(rig.accept(weight), own_formats.RULE, weight)
