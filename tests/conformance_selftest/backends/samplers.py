"""Sound ways to run `Sample`, in stages that a broken backend can replace one at a time."""

import numpy as np

from tests.support.sound_backends import Plain, Queued, held
from tokenplane import hookimpl, kernels

LARGEST = np.finfo(np.float32).max


def splitmix(state):
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


class Float32Row:
    """One row in float32: it multiplies by reciprocals, fuses what it can, and adds the weights one by one."""

    def __init__(self, k, row):
        self.k, self.row = k, row
        self.temperature, self.top_p, self.min_p, self.repetition, self.presence, self.frequency = held(k.settings)[row]
        self.top_k = held(k.top_k)[row]
        self.counts = self.table_row(k.counts, k.count_rows)
        self.bias = self.table_row(k.biases, k.bias_rows)
        self.mask = self.table_row(k.masks, k.mask_rows)

    def run(self):
        x = held(self.k.x)[self.row].astype(np.float32)
        columns = self.allowed(len(x))
        token = self.draw(self.edited(x), columns) if self.is_finite(x) and len(columns) else -1
        held(self.k.out)[self.row] = token
        self.count(token)

    def table_row(self, table, rows):
        return None if table is None or held(rows)[self.row] < 0 else held(table)[held(rows)[self.row]]

    def is_finite(self, x):
        return np.isfinite(x).all()

    def allowed(self, width):
        columns = np.arange(width)
        return columns if self.mask is None else columns[self.mask[columns >> 5] >> (columns & 31) & 1 == 1]

    def count(self, token):
        if token >= 0 and self.counts is not None and self.k.recent is None:
            self.counts[token] += 2

    # The edits

    def edited(self, x):
        if self.counts is not None:
            x = self.subtracted(self.scaled(x))
        return self.clamped(self.biased(x))

    def recent(self):
        columns = [] if self.k.recent is None else held(self.k.recent)[self.row]
        return np.array([column for column in columns if column >= 0], int)

    def times(self):
        return (self.counts >> 1) + np.bincount(self.recent(), minlength=len(self.counts))

    def is_held(self):
        return (self.counts & 1) + self.times() > 0

    def scaled(self, x):
        return np.where(self.is_held(), x * np.where(x > 0, 1 / self.repetition, self.repetition), x)

    def subtracted(self, x):
        times = self.times().astype(np.float64)
        return np.where(times > 0, (x - self.presence) - times * self.frequency, x).astype(np.float32)

    def biased(self, x):
        return x if self.bias is None else x + self.bias

    def clamped(self, x):
        return x.clip(-LARGEST, LARGEST)

    # The draw

    def draw(self, x, columns):
        columns = columns[self.ranked(x[columns])]
        if not self.temperature:
            return columns[0]
        weights = self.weights(x[columns])
        return columns[self.chosen(self.sums(weights[: self.kept(weights)]))]

    def ranked(self, x):
        return np.argsort(-x, kind="stable")

    def weights(self, x):
        return np.exp2((x - x[0]) * (np.float32(np.log2(np.e)) / self.temperature))

    def sums(self, weights):
        return np.cumsum(weights, dtype=np.float32)

    def kept(self, weights):
        return self.min_p_keeps(weights[: self.top_p_keeps(weights[: self.top_k or None])])

    def top_p_keeps(self, weights):
        sums = self.sums(weights)
        return 1 + np.searchsorted(sums, self.top_p * sums[-1])

    def min_p_keeps(self, weights):
        return np.count_nonzero(weights >= self.min_p)

    def chosen(self, sums):
        """In float32, `u` may be 1. The draw then goes to the last column that adds to the sum."""
        passed = np.searchsorted(sums, sums.dtype.type(self.u()) * sums[-1], side="right")
        return min(passed, sums.argmax())

    def key(self):
        return int.from_bytes(held(self.k.keys)[self.row].tobytes(), "little")

    def counter(self):
        return int(held(self.k.counters)[self.row])

    def u(self):
        return (splitmix((self.key() + self.counter() * 0x9E3779B97F4A7C15) % 2**64) >> 32) / 2**32


class FixedPointRow(Float32Row):
    """Its weights are cut to multiples of 2⁻³², so that their sums are exact in any order."""

    def sums(self, weights):
        return np.cumsum(np.floor(weights.astype(np.float64) * 2**32))


class Float32Sampler(Plain):
    row_kind = Float32Row

    def compute(self, kernel):
        if not isinstance(kernel, kernels.Sample):
            return super().compute(kernel)
        for row in self.rows(kernel):
            self.row_kind(kernel, row).run()
        return None

    def rows(self, kernel):
        return range(kernel.out.shape[0] if kernel.live is None else held(kernel.live)[0])


class FixedPointSampler(Float32Sampler):
    row_kind = FixedPointRow


class Overlapping(Queued):
    """A read of a pinned buffer runs the queue only as far as the last copy to that buffer."""

    declared = Queued.declared | {"overlaps_steps": True}

    def __init__(self, index, options):
        super().__init__(index, options)
        self.last_copies = {}

    @hookimpl
    def copy(self, source, target, source_start, target_start, count, stream):
        event = super().copy(source, target, source_start, target_start, count, stream)
        self.last_copies[target] = self.queue[-1]
        return event

    @hookimpl
    def write(self, buffer, data, start):
        self.last_copies.pop(buffer, None)
        super().write(buffer, data, start)

    @hookimpl
    def read(self, buffer, start, stop):
        if buffer.spec.memory != "pinned" or buffer not in self.last_copies:
            return super().read(buffer, start, stop)
        self.wait_for(self.last_copies[buffer])
        return Plain.read(self, buffer, start, stop)

    def wait_for(self, work):
        while work in self.queue:
            self.queue.pop(0)()
