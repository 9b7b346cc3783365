"""Reads the limit that `ulimit -v` sets. The command needs it before NumPy loads, so this imports nothing heavy."""

import sys


def address_space_limit() -> int | None:
    """Return the limit in bytes, or None if there is none."""
    if sys.platform == "win32":
        return None
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit
