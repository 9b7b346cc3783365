"""How far each kind of dimension goes, and the sizes that are tried on the way."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import attrs

from tokenplane import Capabilities, kernels
from tokenplane_conformance.harness.pages import block_size_near, fitted, padded

_MOST_TIMES_LARGEST = 64
"""A declared limit is followed up to this many times the real size. Some are as high as an int32 goes."""
_TILE = 16
_MOST_OPTIONS = 6  # The other dtypes and settings are tried at the powers of two, and no choice has more.


def both_sides(top: int) -> Iterable[int]:
    """Each power of two, and the size after it."""
    return (size for power in powers_of_two(top) for size in (power, power + 1))


def thinned(top: int, past: int = 1) -> Iterable[int]:
    """A size just past each power of two, and a few of the powers themselves. All of them would double the time."""
    powers = [power for power in powers_of_two(top // 8) if power >= _TILE]
    return (1, *(power + past for power in powers_of_two(top // 2)), *powers[-_MOST_OPTIONS:])


def _sparse_edges(top: int) -> Iterable[int]:
    """As `thinned`, with fewer large sizes, for a kernel that has several matrices to fill."""
    return (*(power + 1 for power in powers_of_two(top // 4)), *powers_of_two(top // 32))


def past_each_edge(top: int) -> Iterable[int]:
    """For the size of what is indexed. The last index is 2 ** n + 1, which no narrow integer or float holds."""
    return (power + 2 for power in powers_of_two(top // 2))


def head_sizes(top: int) -> Iterable[int]:
    """Kernels are compiled for each head size, so the others that real models have are added."""
    return (*both_sides(top), 80, 96, 112, 192)


def powers_of_two(top: int) -> Iterable[int]:
    return (1 << exponent for exponent in range(top.bit_length()))


def eighths(top: int) -> Iterable[int]:
    """For a case that passes through every smaller count on its way. The short ones show how long it will take."""
    return (top >> shift for shift in range(3, top.bit_length(), 3))


@attrs.frozen(kw_only=True)
class Range:
    """The sizes of one kind of dimension."""

    largest: int
    """Just past what the largest real models, and a card of 80 GB, reach."""
    small: int
    """The one size that the small envelope tries."""
    smallest: int = 1
    first: int = 1
    """Where a sweep starts. The rest of the suite, and the search, try the sizes below it."""
    edges: Callable[[int], Iterable[int]] = both_sides
    is_costly: bool = False
    """Its largest size takes too long to repeat with each dtype and setting."""
    declared: Callable[[Capabilities], int | None] = lambda _: None
    """The backend's own limit, which takes the place of `largest`."""
    fit: Callable[[Capabilities, int], int] = lambda _, size: size
    """The nearest size that the backend's declarations allow."""

    def top(self, capabilities: Capabilities) -> int:
        declared = self.declared(capabilities)
        return self.fit(capabilities, min(declared, _MOST_TIMES_LARGEST * self.largest) if declared else self.largest)

    def nearest(self, capabilities: Capabilities, size: int) -> int:
        """`size`, brought within this range."""
        return self.fit(capabilities, max(self.smallest, min(size, self.top(capabilities))))

    def sizes(self, capabilities: Capabilities) -> list[int]:
        """Every size of the whole envelope, in rising order."""
        top = self.top(capabilities)
        return sorted(
            {self.nearest(capabilities, size) for size in (*self.edges(top), top) if size >= min(self.first, top)}
        )


def _fit_chunk(capabilities: Capabilities, rows: int) -> int:
    ((_, allowed),) = fitted(capabilities, [(0, rows)], decode=False)
    return allowed


def _fit_decodes(capabilities: Capabilities, sequences: int) -> int:
    return len(fitted(capabilities, [(0, 1)] * sequences, decode=True))


def _fit_prefills(capabilities: Capabilities, sequences: int) -> int:
    return len(fitted(capabilities, [(0, 2)] * sequences, decode=False))


def _fit_head_size(capabilities: Capabilities, size: int) -> int:
    return padded(min(size, max(capabilities.head_sizes or [size])), capabilities.head_sizes)


def _widest_table(capabilities: Capabilities) -> int:
    return 2**17 // capabilities.block_size_multiple + 2


def _count(largest: int, small: int, **fields: Any) -> Range:
    """A dimension whose work grows with it."""
    return Range(largest=largest, small=small, **{"edges": thinned, "is_costly": True, **fields})


def _index(largest: int, small: int) -> Range:
    """The size of something of which a few entries are used. The first edge of an index is that of an int8."""
    return Range(largest=largest, small=small, first=2**6, edges=past_each_edge)


def _run(largest: int, small: int) -> Range:
    """The length of something that is gone through from its start."""
    return Range(largest=largest, small=small, first=small // 4, edges=eighths, is_costly=True)


# A step

ROWS = _count(2**16 + 1, 288, declared=lambda capabilities: capabilities.max_rows)
CHUNK = attrs.evolve(ROWS, largest=2**13 + 1, small=160, fit=_fit_chunk)
"""The rows of one sequence in a prefill."""
DECODES = _count(2**9 + 1, 33, declared=lambda capabilities: capabilities.max_sequences, fit=_fit_decodes)
PREFILLS = attrs.evolve(DECODES, small=17, fit=_fit_prefills)
PACKED_LENGTH = attrs.evolve(ROWS, largest=2**14 + 1, small=160)
"""The rows of one sequence in attention with no cache."""
PACKED_SEQUENCES = _count(2**12 + 1, 33)
"""`max_sequences` does not limit these, which have no cache."""
CONTEXT = _count(2**17 + 2, 2**12 + 2, first=32, edges=partial(thinned, past=2))
WINDOW = attrs.evolve(CONTEXT, largest=2**15 + 2)
TREE_NODES = _count(2**10 + 1, 65)
MOVES = _count(2**13 + 1, 257)
TOP_K = Range(largest=2**10 + 1, small=129)
SAMPLING_TABLE_ROWS = _index(2**12 + 2, 258)
"""The rows of a `Sample`'s counts, biases and masks."""
UPDATES = _count(2**16 + 1, 1100)

# A model. Some backends take only whole tiles, so the last size of a width is a multiple of 64.

VOCABULARY = _count(2**18 + 256, 2**12 + 256, first=32, edges=partial(thinned, past=2))
WIDTH = _count(2**16 + 256, 2**11 + 256, first=32)
HEADS = Range(largest=2**7 + 1, small=17)
HEAD_SIZE = Range(
    largest=2**9 + 64,
    small=192,
    smallest=2,
    first=16,
    edges=head_sizes,
    declared=lambda capabilities: max(capabilities.head_sizes or [0]),
    fit=_fit_head_size,
)
PROJECTIONS = Range(largest=2**4 + 1, small=5)
STATE_SIZE = Range(largest=2**8 + 64, small=160, first=16)
TAPS = Range(largest=2**4 + 1, small=9)
HEAD_MATRIX = Range(largest=2**10 + 64, small=160, first=16)
"""Each side of a head's matrix in a `HeadLinear`."""
EXPERTS = Range(largest=2**10 + 2, small=2**6 + 2, first=8, edges=past_each_edge)
EXPERT_WIDTH = _count(2**14 + 256, 2**8 + 64, first=32, edges=_sparse_edges)
"""Each side of an expert's matrices."""
CHOSEN_EXPERTS = Range(largest=2**5 + 1, small=9)
EXPERT_GROUPS = Range(largest=2**5 + 1, small=9)

# Caches and adapters

BLOCKS = _index(2**20 + 2, 2**10 + 2)
BLOCK_IDS = _index(2**24 + 2, 2**24 + 2)
"""In a table with no pool behind it."""
BLOCK_SIZE = Range(largest=2**10 + 1, small=129, first=8, fit=block_size_near)
TABLE_WIDTH = _count(2**17 + 2, 2**9 + 2, first=32, edges=past_each_edge, declared=_widest_table)
STATE_SLOTS = _index(2**16 + 2, 258)
ADAPTERS = _index(2**10 + 2, 258)
MODULES = _index(2**10 + 2, 258)
RANK = Range(largest=kernels.MAX_LORA_RANK, small=129)
ADAPTER_BLOCKS = Range(largest=2**8 + 2, small=18, edges=past_each_edge)
ADAPTER_SLOTS = _index(2**24 + 2, 2**12 + 2)

# Memory

OFFSET = Range(largest=2**32, small=2**20, first=2**20, edges=powers_of_two)
"""The element at which a buffer's last row starts. Its offset in bytes passes each edge sooner."""
WEIGHT_OFFSET = _run(2**32, 2**20)
"""The same, for a product, which reads all of its weight."""
PREFILL_WEIGHT_OFFSET = _run(2**31, 2**20)
SCATTER_OFFSET = attrs.evolve(OFFSET, largest=2**30)
"""The same, for a `Scatter`, whose indices are int32."""
LOGITS_BYTES = _run(2**31, 2**22)
"""The logits of a prompt are the only activations that grow so large."""
WRITTEN_BYTES = _run(2**29, 2**22)
"""A weight is written in one call."""
MOVED_BYTES = _run(2**27, 2**22)

# Duration

REPEATS = _run(2**13 + 64, 2**8 + 8)
"""Of something that is checked each time."""
QUEUED = _run(2**16 + 64, 2**8 + 8)
"""Of something that is checked at the end."""
KEPT = _run(2**12 + 64, 2**8 + 8)
"""What is held at one time: the buffers of a model, or the kernels of its step."""
TRACES = _run(2**10 + 8, 2**5 + 8)
TOKENS = _run(2**11 + 64, 2**6 + 8)
RECURRENT_TOKENS = _run(2**9 + 8, 2**6 + 8)
REQUESTS = _run(2**8 + 8, 2**3 + 1)
