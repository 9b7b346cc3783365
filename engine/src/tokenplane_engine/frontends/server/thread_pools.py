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
        self._light_intake = ThreadPoolExecutor(32, "tokenplane-intake")
        self._heavy_intake = ThreadPoolExecutor(2, "tokenplane-heavy-intake")  # Few, since each takes much memory.
        self._responses = ThreadPoolExecutor(4, "tokenplane-responses")

    async def run_light_intake(self, work: Callable[[], _Result]) -> _Result:
        """Run the parsing, templating and tokenising of a small request."""
        return await asyncio.get_running_loop().run_in_executor(self._light_intake, work)

    async def run_heavy_intake(self, work: Callable[[], _Result]) -> _Result:
        """Run those of a request whose body is large, or expands to much work."""
        return await asyncio.get_running_loop().run_in_executor(self._heavy_intake, work)

    async def run_response(self, work: Callable[[], _Result]) -> _Result:
        """Run the encoding of one slice of a response. Slices are small, so responses take turns."""
        return await asyncio.get_running_loop().run_in_executor(self._responses, work)
