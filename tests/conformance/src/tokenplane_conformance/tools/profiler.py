"""The extension behind `--profile FILE`: a table of the time in each kernel, and a Chrome trace."""

import json
import re
import sys
import time
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import Any

import tokenplane as tp
from tokenplane import hookimpl, kernels
from tokenplane_conformance.destinations import check_writable
from tokenplane_conformance.tools.headings import where_it_ran

FORMAT_VERSION = 1
MAX_EVENTS = 200_000
"""The trace keeps the first so many. The table counts them all."""
_LOADED_ONCE = (tp.Purpose.WEIGHT, tp.Purpose.EMBEDDING, tp.Purpose.CONSTANT)  # Loading would dwarf the steps.

Wrapper = Generator[None, Any, Any]


class Profiler:
    """Each kernel is launched by itself and waited for, also within a trace, so the total exceeds a real step's."""

    contract_version = 2

    def __init__(self, path: str | None = None) -> None:
        """With no `path` there is only the table."""
        self._path = None if path is None else Path(path)
        if self._path is not None:
            check_writable(self._path)
        self._events: list[dict[str, Any]] = []
        self._calls: Counter[tuple[str, str]] = Counter()
        self._nanoseconds: Counter[tuple[str, str]] = Counter()
        self._origin = time.perf_counter_ns()
        self._busy = False

    @hookimpl
    def device_opened(self, device: tp.Device) -> None:
        self._device = device

    @hookimpl
    def capture_trace(self, step: tp.Step) -> tp.Step:
        return step

    @hookimpl(wrapper=True)
    def launch(self, kernel: kernels.Kernel) -> Wrapper:
        return (yield from self._timed("kernel", type(kernel).__name__, kernel.label))

    @hookimpl(wrapper=True)
    def launch_fallback(self, kernel: kernels.Kernel) -> Wrapper:
        return (yield from self._timed("fallback", f"{type(kernel).__name__} (fallback)", kernel.label))

    @hookimpl(wrapper=True)
    def write(self, buffer: tp.Buffer) -> Wrapper:
        if buffer.spec.purpose in _LOADED_ONCE:
            return (yield)
        return (yield from self._timed("transfer", "write", buffer.spec.purpose.value))

    @hookimpl
    def adopt_packed(self) -> None:
        """Loading weights is not timed. An extension that has `write` needs this hook, or no weights are adopted."""

    @hookimpl(wrapper=True)
    def read(self, buffer: tp.Buffer) -> Wrapper:
        return (yield from self._timed("transfer", "read", buffer.spec.purpose.value))

    @hookimpl(wrapper=True)
    def copy(self, source: tp.Buffer) -> Wrapper:
        return (yield from self._timed("transfer", "copy", source.spec.purpose.value))

    @hookimpl
    def close_device(self) -> None:
        if not self._calls:
            return
        print(self._table(), file=sys.stderr)
        if self._path is not None:
            about = {"format_version": FORMAT_VERSION, "backend": self._device.name}
            about |= {"ran_on": self._device.capabilities.ran_on, "dropped": self._calls.total() - len(self._events)}
            self._path.write_text(json.dumps({"traceEvents": self._events, "otherData": about}), encoding="utf-8")
            print(f"The trace is in {self._path}: open it in Perfetto or chrome://tracing.", file=sys.stderr)

    def _timed(self, category: str, name: str, label: str) -> Wrapper:
        if self._busy:  # A fallback's transfers are part of its time.
            return (yield)
        self._busy, start = True, time.perf_counter_ns()
        try:
            result = yield
            self._device.wait()
        finally:
            self._busy = False
        duration, key = time.perf_counter_ns() - start, (name, re.sub(r"^layers\.\d+\.", "", label))
        self._calls[key] += 1
        self._nanoseconds[key] += duration
        if len(self._events) < MAX_EVENTS:
            times = {"ts": (start - self._origin) / 1e3, "dur": duration / 1e3}
            self._events.append(
                {"name": name, "cat": category, "ph": "X", "pid": 0, "tid": 0, **times, "args": {"label": label}}
            )
        return result

    def _table(self) -> str:
        total, width = self._nanoseconds.total() or 1, max(len(label) for _, label in self._calls) + 2
        lines = [
            f"Profile of {self._device.name}, run on {where_it_ran(self._device.capabilities)}, one kernel at a time",
            f"{'kernel':27}{'where':{max(width, 7)}}{'calls':>8}{'total ms':>11}{'mean us':>11}{'share':>8}",
        ]
        for (name, label), spent in self._nanoseconds.most_common():
            calls = self._calls[name, label]
            figures = f"{calls:8}{spent / 1e6:11.2f}{spent / calls / 1e3:11.1f}{spent / total:8.1%}"
            lines.append(f"{name:27}{label:{max(width, 7)}}{figures}")
        return "\n".join(lines)
