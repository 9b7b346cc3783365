"""Runs a request's work on threads, so that the event loop only moves bytes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

LARGE_BODY_BYTES = 64 << 10

_Result = TypeVar("_Result")


class ThreadPools:
    """Keeps a pool of threads for each kind of work, so that no kind can keep another waiting."""

    def __init__(self) -> None:
        self._small_bodies = ThreadPoolExecutor(32, "tokenplane-intake")
        self._large_bodies = ThreadPoolExecutor(2, "tokenplane-large-intake")  # Few, since each takes much memory.
        self._responses = ThreadPoolExecutor(4, "tokenplane-responses")

    async def run_intake(self, body: bytes, work: Callable[[], _Result]) -> _Result:
        """Run the parsing, templating and tokenising of a request."""
        pool = self._large_bodies if len(body) > LARGE_BODY_BYTES else self._small_bodies
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    async def run_response(self, work: Callable[[], _Result]) -> _Result:
        """Run the encoding of one slice of a response. Slices are small, so responses take turns."""
        return await asyncio.get_running_loop().run_in_executor(self._responses, work)
