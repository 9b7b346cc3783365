"""Small backends, and an extension that records hook calls."""

import numpy as np

import tokenplane as tp
from tokenplane import Purpose, hookimpl, kernels


class Minimal(tp.Backend):
    """The required hooks and `memory_info`, and nothing else."""

    contract_version = 1

    @hookimpl
    def capabilities(self):
        return tp.Capabilities()

    @hookimpl
    def allocate(self, spec):
        return np.zeros(spec.shape, spec.numpy_dtype)

    @hookimpl
    def free(self):
        pass

    @hookimpl
    def write(self, buffer, data, start):
        buffer.handle[start : start + len(data)] = data

    @hookimpl
    def read(self, buffer, start, stop):
        return buffer.handle[start:stop].copy()

    @hookimpl
    def memory_info(self):
        return tp.MemoryInfo(total=1 << 30, free=1 << 30)


class Adder(Minimal):
    """It runs `Add`, and notes each kernel that it is offered."""

    def __init__(self, index, options):
        self.offered = []

    @hookimpl
    def supports(self, kernel):
        self.offered.append(type(kernel).__name__)
        return type(kernel) is kernels.Add

    @hookimpl
    def launch(self, kernel):
        kernel.out.handle[:] = kernel.x.handle + kernel.y.handle


class Recorder(Adder):
    """It also has records of its own."""

    @hookimpl
    def capture_trace(self, step):
        return [step]

    @hookimpl
    def replay_trace(self, record):
        for kernel in record[0].kernels:
            self.launch(kernel)

    @hookimpl
    def release_trace(self):
        pass


class Spy:
    def __init__(self):
        self.calls = []

    def names(self):
        return [name for name, *_ in self.calls]

    def of(self, hook):
        return [tuple(arguments) for name, *arguments in self.calls if name == hook]

    @hookimpl
    def write(self, buffer, data, start):
        self.calls.append(("write", buffer, start, start + len(data)))

    @hookimpl
    def read(self, buffer, start, stop):
        self.calls.append(("read", buffer, start, stop))

    @hookimpl
    def capture_trace(self, step):
        self.calls.append(("capture_trace", step))

    @hookimpl(tryfirst=True)
    def release_trace(self):
        self.calls.append(("release_trace",))

    @hookimpl
    def restore_l2_policy(self, policy):
        self.calls.append(("restore_l2_policy", policy))

    @hookimpl
    def free(self, buffer):
        self.calls.append(("free", buffer))

    @hookimpl
    def close_device(self):
        self.calls.append(("close_device",))


def put(device, data, purpose=Purpose.ACTIVATION, dtype="float32", **spec):
    buffer = device.allocate(tp.BufferSpec(shape=np.shape(data), dtype=dtype, purpose=purpose, **spec))
    device.write(buffer, data)
    return buffer


def indices(device, data, bounds):
    return put(device, data, Purpose.INPUT, "int32", bounds=bounds)


def paged_batch(device, positions, starts, table, use, blocks, block_size):
    return kernels.PagedBatch(
        positions=indices(device, positions, range(-1, len(table[0]) * block_size)),
        starts=indices(device, starts, range(len(positions) + 1)),
        table=indices(device, table, range(-1, blocks)),
        use=use,
    )
