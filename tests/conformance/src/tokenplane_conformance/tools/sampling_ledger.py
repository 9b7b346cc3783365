"""What `--check` knows of sampling: the rows of each table that were written, and the rules of the kernels' inputs."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from tokenplane import Array, Buffer, Purpose, kernels
from tokenplane_conformance.tools.page_ledger import CheckError, kernel_name

_TINY = float(np.finfo(np.float32).smallest_subnormal)
_SETTINGS = {
    "temperature": (1e-6, 1e6),
    "top_p": (_TINY, 1),
    "min_p": (0, 1),
    "repetition penalty": (1e-6, 1e6),
    "presence penalty": (-2, 2),
    "frequency penalty": (-2, 2),
}

Read = Callable[[Buffer], Array]


def tables_of(kernel: kernels.Kernel) -> dict[Buffer, Buffer]:
    """The tables of a `Sample`, each with its rows' indices. Rows that no one uses need not have been written."""
    if not isinstance(kernel, kernels.Sample):
        return {}
    pairs = ((kernel.counts, kernel.count_rows), (kernel.biases, kernel.bias_rows), (kernel.masks, kernel.mask_rows))
    return {table: rows for table, rows in pairs if table is not None and rows is not None}


class SamplingLedger:
    def __init__(self) -> None:
        self._written: dict[Buffer, Array] = {}

    def forget(self, buffer: Buffer) -> None:
        self._written.pop(buffer, None)

    def note(self, buffer: Buffer, rows: range) -> None:
        if buffer.spec.purpose is Purpose.INPUT:
            self._written.setdefault(buffer, np.zeros(buffer.shape[0], bool))[rows.start : rows.stop] = True

    def admit(self, kernel: kernels.Sample, read: Read) -> None:
        """Check each live row's settings, and the rows of the tables that it uses."""
        name, live = kernel_name(kernel), slice(None if kernel.live is None else read(kernel.live)[0])
        _check_settings(name, read(kernel.settings)[live], read(kernel.counters)[live])
        for table, table_rows in tables_of(kernel).items():
            users = defaultdict(list)
            for row, own in enumerate(read(table_rows)[live].tolist()):
                if own >= 0:
                    users[own].append(row)
            for own, rows in users.items():
                if table not in self._written or not self._written[table][own]:
                    raise CheckError(f"{name}: row {rows[0]} uses row {own} of {table}, which nothing has written")
                if table is kernel.counts and kernel.recent is None and len(rows) > 1:
                    raise CheckError(f"{name}: rows {rows[0]} and {rows[1]} both count in row {own} of {table}")


def check_updates(kernel: kernels.Scatter, read: Read, padding: Mapping[Buffer, Array]) -> None:
    """Refuse what a write from the host would be refused for, and `Scatter` would skip in silence."""
    name, out, source, seen = kernel_name(kernel), kernel.out, kernel.source, set()
    for index, value in read(kernel.updates).tolist():
        if index == -1:
            continue
        if not 0 <= index < math.prod(out.shape):
            raise CheckError(f"{name}: index {index} is outside {out}")
        if index in seen:
            raise CheckError(f"{name}: two updates store element {index} of {out}")
        seen.add(index)
        if source is None:
            if out.spec.bounds is not None and value not in out.spec.bounds:
                raise CheckError(f"{name}: {value} is outside the bounds of {out}")
        elif not 0 <= value < source.shape[0]:
            raise CheckError(f"{name}: index {value} is outside {source}")
        elif source in padding and padding[source][value]:
            raise CheckError(f"{name}: row {value} of {source} is padding, and holds no value to store")


def undefined_scores(kernel: kernels.LogProbabilities, read: Read) -> Array:
    """The elements of `out` that a live row leaves undefined."""
    tokens = read(kernel.tokens)
    wanted = np.where((tokens >= 0) & (tokens < kernel.x.shape[1]), read(kernel.wanted), -1)
    return np.asarray(np.arange(kernel.out.shape[1]) > wanted[:, None])


def _check_settings(name: str, settings: Array, counters: Array) -> None:
    for (setting, (lowest, highest)), values in zip(_SETTINGS.items(), settings.T, strict=True):
        is_valid = (values >= np.float32(lowest)) & (values <= np.float32(highest))
        if setting == "temperature":
            is_valid |= values == 0
        if not is_valid.all():
            row = is_valid.argmin()
            raise CheckError(f"{name}: the {setting} of row {row} is {values[row]:g}, which is out of its range")
    if (counters < 0).any():
        raise CheckError(f"{name}: the counter of row {counters.argmin()} is {counters.min()}, which is negative")
