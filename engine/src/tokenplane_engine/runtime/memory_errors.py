"""Turns the ways in which a process runs out of memory into one error, which names the limit that it met."""

import contextlib
import errno
from collections.abc import Iterator

from tokenplane import OutOfMemoryError
from tokenplane_engine.address_space import address_space_limit

# How Python reports that a thread's stack, or a library, could not be mapped.
_SYMPTOMS = ("can't start new thread", "failed to map segment")


@contextlib.contextmanager
def explaining_memory_errors() -> Iterator[None]:
    """Raise any lack of memory inside the `with` block as an `OutOfMemoryError` that names the process's limit."""
    try:
        yield
    except OutOfMemoryError as error:
        if not _limit_note() or "ulimit" in str(error):
            raise
        raise OutOfMemoryError(f"{error}{_limit_note()}") from error
    except (MemoryError, OSError, RuntimeError, ImportError) as error:
        if not _is_lack_of_memory(error):
            raise
        raise OutOfMemoryError(f"out of memory: {str(error) or 'an allocation failed'}{_limit_note()}") from error


def _is_lack_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or any(symptom in str(error) for symptom in _SYMPTOMS)


def _limit_note() -> str:
    limit = address_space_limit()
    return f" (`ulimit -v` limits the address space to {limit >> 20:,} MiB)" if limit else ""
