"""ttnn, imported when it is first used, and its failures as Tokenplane's kinds of error."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from tokenplane import DeviceLostError, OutOfMemoryError, PluginError, TokenplaneError, UnsupportedError

VERSION = "0.81.1"
SFPI_VERSION = "7.89.0"
"""The release of Tenstorrent's kernel compiler that this ttnn is built for."""

TIMEOUT_VARIABLE = "TT_METAL_OPERATION_TIMEOUT_SECONDS"
DEFAULT_TIMEOUT_SECONDS = 300
"""How long the host waits for a chip that starts no new program. The clock does not run while ttnn compiles."""

_HANGS = ("TIMEOUT", "Fabric Router Sync: Timeout", "waiting for physical cores to finish")
_COMPILE_FAILURES = ("build failed", "Failed to generate binaries", "sfpi not found")
_QUOTED_LINES = 3

Tensor: TypeAlias = Any


class _LateImport:
    def __getattr__(self, name: str) -> Any:
        # Left to itself, ttnn logs its start-up to standard output, among the generated text.
        os.environ.setdefault("TT_LOGGER_LEVEL", "error")
        os.environ.setdefault("LOGURU_LEVEL", "INFO")
        if not os.environ.get("TT_METAL_SIMULATOR"):  # There one program may take hours.
            os.environ.setdefault(TIMEOUT_VARIABLE, str(DEFAULT_TIMEOUT_SECONDS))  # Else ttnn waits forever.
        value = getattr(importlib.import_module("ttnn"), name)
        setattr(self, name, value)
        return value


ttnn: Any = _LateImport()


class NotWarm(Exception):
    """A step that is being captured needs a program or a tensor that does not exist yet."""


@contextmanager
def translated(what: object) -> Iterator[None]:
    """ttnn raises `RuntimeError` for everything, so its message decides the kind. `what` names the work."""
    try:
        yield
    except RuntimeError as error:
        raise _kind(str(error), what) from error


def _kind(message: str, what: object) -> TokenplaneError | NotWarm:
    # The form is "TT_FATAL @ file:line: condition", "info:", the reason, and perhaps "backtrace:".
    message = message.partition("backtrace:")[0]
    if any(words in message for words in _COMPILE_FAILURES):  # First, since the compiler's log may say anything.
        return _compile_error(message, what)
    reason = " ".join(message.rpartition("info:")[2].split())
    if "program cache miss" in reason:
        return NotWarm(reason)
    if any(words in reason for words in _HANGS):
        advice = "reset it with tt-smi -r"
        if "TIMEOUT" in reason:
            advice += f", or raise {TIMEOUT_VARIABLE} if one op really takes that long"
        return DeviceLostError(f"the chip stopped answering in {what}: {reason}; {advice}")
    if "trace region" in reason or "TRACE buffer" in reason:
        return OutOfMemoryError(f"ttnn has no room for {what}: {reason} Raise the backend option trace_region_bytes")
    names_kernel_buffers = "circular buffers" in reason or "dataflow buffers" in reason
    if "Out of Memory" in reason or (names_kernel_buffers and "L1" in reason):
        return OutOfMemoryError(f"ttnn has no room for {what}: {reason}")
    return UnsupportedError(f"ttnn refused {what}: {reason}")


def _compile_error(message: str, what: object) -> PluginError:
    """Quotes the compiler's first errors, or else its first words."""
    log = message.partition("Log:")[2].strip() or message.rpartition("info:")[2].strip()
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower()]
    cause = "; ".join((errors or lines)[:_QUOTED_LINES])
    return PluginError(
        f"ttnn could not compile its kernels for {what}: {cause}. Check that Tenstorrent's sfpi {SFPI_VERSION} is "
        "installed, and that the kernel cache (TT_METAL_CACHE, or ~/.cache/tt-metal-cache) is writable and has room"
    )
