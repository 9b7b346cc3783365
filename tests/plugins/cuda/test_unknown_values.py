"""The plugin declines a value that a later contract might add.

Core's validators would refuse these values, so they are put in past them, and the plugin's hooks are called directly.
"""

import enum

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.cuda.steps import attention, doubling, experts, filled, linear
from tokenplane import kernels

NEW_PURPOSE = enum.Enum("Purpose", ["EXPERT_WEIGHTS"]).EXPERT_WEIGHTS
NEW_USE = enum.Enum("PageTableUse", ["VERIFY"]).VERIFY


def forged(value, **fields):
    """A copy of a frozen value, with some fields set past its validators."""
    copy = attrs.evolve(value)
    for name, member in fields.items():
        object.__setattr__(copy, name, member)
    return copy


def as_subclass(value):
    """The same fields, in a class that the plugin has never seen."""
    subclass = attrs.frozen(kw_only=True)(type("Newer", (type(value),), {}))
    return subclass(**attrs.asdict(value, recurse=False))


INT4 = tp.QuantFormat(bits=4, group_size=32)
UNKNOWN_IN_A_SPEC = {
    "dtype": ({"dtype": "float8_e4m3"}, "dtype float8_e4m3"),
    "purpose": ({"purpose": NEW_PURPOSE}, "purpose .*EXPERT_WEIGHTS"),
    "memory": ({"memory": "managed"}, "memory managed"),
    "bits": ({"quantization": forged(INT4, bits=7)}, "width of a weight 7"),
    "group_size": ({"quantization": forged(INT4, group_size=8)}, "group size 8"),
    "scale_dtype": ({"quantization": forged(INT4, scale_dtype="float8_e8m0")}, "scale dtype float8_e8m0"),
    "factor_bits": ({"quantization": forged(INT4, factor_bits=6)}, "width of a factor 6"),
    "format_class": ({"quantization": as_subclass(INT4)}, "weight format Newer"),
}


def assert_declined(device, known, unknown, words):
    assert device.backend.supports(known)
    assert not device.backend.supports(unknown)
    with pytest.raises(tp.UnsupportedError, match=f"{words}.* is not supported by cuda"):
        device.backend.launch(unknown)


@pytest.mark.parametrize("field", UNKNOWN_IN_A_SPEC)
def test_a_buffer_with_an_unknown_value_is_refused_by_name(gpu, device, field):
    changes, words = UNKNOWN_IN_A_SPEC[field]
    spec = forged(tp.BufferSpec(shape=(8, 64), purpose=tp.Purpose.WEIGHT), **changes)
    gpu.calls.clear()
    with pytest.raises(tp.UnsupportedError, match=f"{words}.* is not supported by cuda: use one of"):
        device.backend.allocate(spec)
    assert not [name for name in gpu.calls if "Alloc" in name]


@pytest.mark.parametrize("field", UNKNOWN_IN_A_SPEC)
def test_a_kernel_over_such_a_buffer_is_declined(open_rig, field):
    changes, words = UNKNOWN_IN_A_SPEC[field]
    rig = open_rig()
    kernel = linear(rig, 2, 64, 8, bits=4)
    weight = attrs.evolve(kernel.weight, spec=forged(kernel.weight.spec, **changes))
    assert_declined(rig.device, kernel, forged(kernel, weight=weight), words)


def test_an_unknown_activation_is_declined_alone_and_in_a_fused_kernel(device):
    gate, up, out = (filled(device, 1) for _ in range(3))
    silu = kernels.Activation(x=gate, function="silu", out=out)
    mish = forged(silu, function="mish")
    assert_declined(device, silu, mish, "activation mish")
    gated = kernels.GatedActivation(activation=silu, multiply=kernels.Multiply(x=out, y=up, out=out))
    assert_declined(device, gated, forged(gated, activation=mish), "activation mish")


def test_experts_with_an_unknown_activation_scoring_or_routing_are_declined(open_rig):
    rig = open_rig()
    kernel = experts(rig, 1, 2, 1)
    assert_declined(rig.device, kernel, forged(kernel, function="mish"), "activation mish")
    by_tanh = forged(kernel.routing, scoring="tanh")
    assert_declined(rig.device, kernel, forged(kernel, routing=by_tanh), "scoring tanh")
    assert_declined(rig.device, kernel, forged(kernel, routing=as_subclass(kernel.routing)), "class Newer")


def test_an_unknown_use_of_a_page_table_is_declined(open_rig):
    rig = open_rig()
    read = attention(rig, [(3, 1)], group=1)
    caches = {"key_cache": read.key_cache, "value_cache": read.value_cache}
    rows = rig.buffer(np.ones(read.queries.shape))
    write = kernels.KVWrite(keys=rows, values=rows, batch=read.batch, **caches)
    for kernel in (read, write):
        unknown = forged(kernel, batch=forged(kernel.batch, use=NEW_USE))
        assert_declined(rig.device, kernel, unknown, "use of a page table .*VERIFY")


def test_a_subclass_of_a_kernel_is_declined(device):
    kernel = doubling(device)
    assert_declined(device, kernel, as_subclass(kernel), "class Newer")


def test_a_subclass_is_declined_inside_a_kernel_too(open_rig):
    rig = open_rig()
    fused = kernels.MultiLinear(linears=(linear(rig, 2, 64, 8),))
    assert_declined(rig.device, fused, kernels.MultiLinear(linears=(as_subclass(fused.linears[0]),)), "class Newer")
    read = attention(rig, [(3, 1)], group=1)
    assert_declined(rig.device, read, forged(read, batch=as_subclass(read.batch)), "class Newer")
