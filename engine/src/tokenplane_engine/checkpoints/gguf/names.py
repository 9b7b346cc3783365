"""What the names of GGUF files say: which are the parts of one model, and which quantisation they hold."""

import re
from typing import NamedTuple

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


class PartName(NamedTuple):
    """The name of one part of a split model, such as model-00002-of-00003.gguf."""

    stem: str
    number: int
    """From 1."""
    total: int
    suffix: str


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def part_name(name: str) -> PartName | None:
    match = _PART.fullmatch(name)
    if match is None or not 1 <= int(match[2]) <= int(match[3]):
        return None
    return PartName(match[1], int(match[2]), int(match[3]), match[4])


def all_parts(name: str) -> list[str]:
    """Return the names of all the files of the model that `name` belongs to, in order."""
    part = part_name(name)
    if part is None:
        return [name]
    return [f"{part.stem}-{number:05}-of-{part.total:05}{part.suffix}" for number in range(1, part.total + 1)]
