"""Rounding of counts to whole blocks, pages and chunks."""


def ceil_div(count: int, size: int) -> int:
    """Return how many units of `size` it takes to hold `count` items."""
    return (count + size - 1) // size


def round_down(count: int, multiple: int) -> int:
    return count - count % multiple


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
