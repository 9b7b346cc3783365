"""Checks an output file before the work that fills it."""

from pathlib import Path

from tokenplane import InvalidInputError


def check_writable(path: Path) -> None:
    """Make its folder. A file that is already there keeps its contents."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise InvalidInputError(f"{path} cannot be written: {error.strerror}") from error
