"""The kernels that these tests run: trivial ones on a device, and random ones on the conformance suite's rig."""

import attrs
import numpy as np

import tokenplane as tp
from tokenplane import kernels
from tokenplane_conformance.harness.experts import mixture, random_routing
from tokenplane_conformance.harness.pages import Batch, Pool, blocks_for
from tokenplane_conformance.harness.quantized import random_weight
from tokenplane_cuda.planning import PLANNERS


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


def plan(rig, kernel):
    """The kernel's launches, with the workspace that every device has."""
    with rig.device.backend.context:
        return PLANNERS[type(kernel)](kernel, rig.device.backend._session.site)


def launched_functions(rig, kernel):
    """The names of the kernel's launches as they would run, which may be with wgmma."""
    with rig.device.backend.context:
        return [call.function for call in PLANNERS[type(kernel)](kernel, rig.device.backend._session.site_for(0))]


def shrink_workspace(rig, part_bytes):
    own = rig.device.backend._session
    own.site = attrs.evolve(own.site, part_bytes=part_bytes)


def linear(rig, rows, inputs, outputs, bits=16, **fields):
    weight = rig.normal(outputs, inputs)
    if bits < 16:
        weight = random_weight(rig, tp.QuantFormat(bits=bits, group_size=32), outputs, inputs // 32)
    x = rig.buffer(rig.normal(rows, inputs))
    return kernels.Linear(x=x, weight=rig.weight(weight), out=rig.output(rows, outputs), **fields)


def experts(rig, rows, count, top_k, width=64, inner=32, bits=16, **fields):
    storage = tp.QuantFormat(bits=bits, group_size=32) if bits < 16 else None
    return mixture(rig, random_routing(rig, rows, count, top_k=top_k), width, inner, storage=storage, **fields)


def attention(rig, chunks, *, group, window=None, **pool_options):
    pool = Pool(rig, blocks_for(chunks, 16), **pool_options)
    batch = Batch(pool, [rows for _, rows in chunks], decode=all(rows == 1 for _, rows in chunks))
    batch.load([pool.filled(first, rows, first + rows) for first, rows in chunks])
    queries = rig.normal(len(batch.live_rows()), group * pool.kv_heads * pool.head_size)
    return batch.attention(batch.activations(queries, "queries"), window=window)
