"""Traces, as CUDA graphs."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import tokenplane as tp
from tokenplane_cuda.driver import api, call
from tokenplane_cuda.launches import Launch


class Graph:
    def __init__(self, launches: Sequence[Launch], stream: Any) -> None:
        """The launches are ready, so nothing is loaded, allocated or waited for while the stream captures."""
        self._stream = stream
        call("cuStreamBeginCapture", stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            for launch in launches:
                launch.run()
        except BaseException:
            with suppress(tp.TokenplaneError):  # A spoiled capture must still be ended, and says so when it is.
                call("cuGraphDestroy", call("cuStreamEndCapture", stream))
            raise
        graph = call("cuStreamEndCapture", stream)
        try:
            self._executable = call("cuGraphInstantiate", graph, 0)
        finally:
            call("cuGraphDestroy", graph)

    def replay(self) -> None:
        call("cuGraphLaunch", self._executable, self._stream)

    def release(self) -> None:
        """The driver lets a replay that is still queued finish."""
        call("cuGraphExecDestroy", self._executable)
