"""Rows for `Sample`: the kernel over some of them, and the draws that float64 allows for each."""

import attrs
import numpy as np

from tokenplane import Purpose, kernels

SLACK = 2e-6
"""How far the kernel's float32 weights may move a running sum, as a share of the whole."""
LARGEST = float(np.finfo(np.float32).max)


@attrs.frozen(kw_only=True, eq=False)
class Row:
    logits: np.ndarray
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    key: int = 0
    counter: int = 0
    counts: np.ndarray | None = None
    recent: tuple[int, ...] = ()
    biases: np.ndarray | None = None
    allowed: np.ndarray | None = None

    @property
    def settings(self):
        return np.float32([self.temperature, self.top_p, self.min_p, self.repetition, self.presence, self.frequency])

    @property
    def uniform(self):
        bits = (self.key + self.counter * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ bits >> shift) * factor % 2**64
        return ((bits ^ bits >> 31) >> 32) / 2**32

    def drawing(self, uniform):
        """The same row with a key that gives this `u`, found by running SplitMix64 backwards."""
        bits = int(uniform * 2**32) << 32
        for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
            bits = (bits ^ bits >> shift ^ bits >> 2 * shift) * pow(factor, -1, 2**64) % 2**64
        return attrs.evolve(self, key=(bits - self.counter * 0x9E3779B97F4A7C15) % 2**64)

    def edited(self, stored):
        """`stored` is the logits as the device holds them."""
        values, (repetition, presence, frequency) = stored.astype(np.float32), self.settings[3:]
        with np.errstate(over="ignore"):
            if self.counts is not None:
                counts = self.counts + 2 * np.bincount(np.int64(self.recent), minlength=len(values))
                values = np.where(counts > 0, np.where(values > 0, values / repetition, values * repetition), values)
                values = np.where(counts > 1, values - (presence + frequency * np.float32(counts // 2)), values)
            if self.biases is not None:
                values = values + np.float32(self.biases)
        values = values.astype(np.float64).clip(-LARGEST, LARGEST)
        return values if self.allowed is None else np.where(self.allowed, values, -np.inf)

    def possible_draws(self, stored):
        """Usually one column, and its neighbours in the ranking too if a sum is within `SLACK` of its target."""
        if not np.isfinite(stored.astype(np.float32)).all() or (self.allowed is not None and not self.allowed.any()):
            return [-1]
        values, (temperature, top_p, min_p) = self.edited(stored), self.settings[:3].tolist()
        ranked = np.argsort(-values, kind="stable")[: self.top_k or None]
        if temperature == 0:
            return ranked[:1].tolist()
        log_weights = (values[ranked] - values.max()) / temperature
        sums, most = np.cumsum(np.exp(log_weights)), np.count_nonzero(log_weights >= np.log(max(min_p, 1e-300)))
        places = []
        for slack in (-SLACK * sums[-1], SLACK * sums[-1]):
            kept = min(most, np.searchsorted(sums, top_p * sums[-1] + slack) + 1)
            places.append(min(kept - 1, np.searchsorted(sums, self.uniform * sums[kept - 1] + slack, side="right")))
        return ranked[places[0] : places[1] + 1].tolist()


def sample_kernel(rig, rows, dtype="bfloat16", **fields):
    def given(data, dtype="int32"):
        return rig.buffer(data, Purpose.INPUT, dtype)

    width = len(rows[0].logits)
    for name, index_name, table_dtype, contents in (
        ("counts", "count_rows", "int32", [row.counts for row in rows]),
        ("biases", "bias_rows", "float32", [row.biases for row in rows]),
        ("masks", "mask_rows", "int32", [None if row.allowed is None else mask_words(row.allowed) for row in rows]),
    ):
        # The tables are in reverse, so that a row's index in one is not its own.
        owners = [index for index in reversed(range(len(rows))) if contents[index] is not None]
        if owners:
            fields[name] = given([contents[index] for index in owners], table_dtype)
            indices = [owners.index(index) if index in owners else -1 for index in range(len(rows))]
            fields[index_name] = rig.indices(indices, range(-1, len(owners)))
    if longest := max(len(row.recent) for row in rows):
        recent = [[-1] * (longest - len(row.recent)) + list(row.recent) for row in rows]
        fields["recent"] = rig.indices(recent, range(-1, width))
    return kernels.Sample(
        x=rig.buffer([row.logits for row in rows], dtype=dtype),
        settings=given([row.settings for row in rows], "float32"),
        top_k=rig.indices([row.top_k for row in rows], range(width + 1)),
        keys=given(np.array([[row.key] for row in rows], np.uint64).view(np.int32)),
        counters=given([row.counter for row in rows]),
        out=rig.output(len(rows), dtype="int32"),
        **fields,
    )


def mask_words(allowed):
    """The bits past the row's end are set, and must be ignored."""
    padded = np.concatenate([allowed, np.ones(-len(allowed) % 32, bool)])
    return np.packbits(padded, bitorder="little").view(np.int32)


def checked_draws(rig, rows, dtype="bfloat16", **fields):
    """Launch the rows, check the draws and the counts, and return the draws."""
    kernel = sample_kernel(rig, rows, dtype, **fields)
    rig.device.launch(kernel)
    live = len(rows) if kernel.live is None else rig.contents(kernel.live)[0]
    drawn = rig.read(kernel.out)[:live].tolist()
    for index, column in enumerate(drawn):
        assert column in rows[index].possible_draws(rig.contents(kernel.x)[index]), f"row {index}"
    if kernel.counts is not None:
        counts = rig.contents(kernel.counts).copy()
        for count_row, column in zip(rig.contents(kernel.count_rows), drawn, strict=False):
            if count_row >= 0 and column >= 0 and kernel.recent is None:
                counts[count_row, column] += 2
        rig.note(kernel.counts, counts)
    rig.verify_unchanged("a kernel changes nothing but its outputs", [kernel.out])
    rig.free_all()
    return drawn
