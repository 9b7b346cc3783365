"""Shares the work of loading among threads. File reads, hashes and NumPy's loops all release the GIL."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenplane import host_threads
from tokenplane_engine.address_space import address_space_limit

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 8


@functools.cache
def loading_threads() -> int:
    """Return how many threads may load. Each reserves some 70 MB of address space, so under `ulimit -v` it is one."""
    return 1 if address_space_limit() else min(_MOST_THREADS, host_threads())


def map_on_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function` of each item, in order."""
    if loading_threads() == 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(loading_threads()) as pool:
        return list(pool.map(function, items))
