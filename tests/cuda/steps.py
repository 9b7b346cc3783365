"""Small steps, for tests that look at the driver and not at the arithmetic."""

import numpy as np

import tokenplane as tp
from tokenplane import kernels


def filled(device, value, shape=(2, 64), **spec):
    buffer = device.allocate(tp.BufferSpec(shape=shape, **spec))
    device.write(buffer, np.full(shape, value))
    return buffer


def doubling(device, shape=(2, 64), **spec):
    """A kernel whose output is all 6."""
    x = filled(device, 3, shape, **spec)
    return kernels.Add(x=x, y=x, out=filled(device, 0, shape, **spec))


def assert_usable(device):
    kernel = doubling(device)
    with device.capture([kernel]) as trace:
        device.replay(trace)
    assert (device.read(kernel.out) == 6).all()
