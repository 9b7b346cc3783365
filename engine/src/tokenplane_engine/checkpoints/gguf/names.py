"""What the names of GGUF files say: which are the parts of one model, and which quantisation they hold."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tokenplane import InvalidInputError

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_TAG = re.compile(
    r"""
    (?<![a-z0-9])
    (?:UD-)?                                        # Unsloth's own mixes of types.
    (?: [IT]?Q[1-8] (?:_(?:[0-9]|[KSMLP]|X?X[SL]|NL))*  # Q4_0, Q4_K_M, IQ2_XXS
      | (?:BF|FP?)(?:16|32)
      | (?:MX|NV)FP4 (?:_MOE)?
    )
    (?![a-z0-9])
    """,
    re.IGNORECASE | re.VERBOSE,
)
_DRAFTER_PREFIXES = ("mtp-", "eagle3-", "dflash-", "dspark-")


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


def tag_of(name: str) -> str | None:
    """Return the quantisation that a file's path names, in capitals. If it names several, the last counts."""
    tags = _TAG.findall(name)
    return str(tags[-1]).upper() if tags else None


def list_models(names: Iterable[str]) -> list[str]:
    """Return the first file of each GGUF model among `names`. One that is both whole and split counts once."""
    firsts = {all_parts(name)[0] for name in names if is_gguf(name) and not _is_companion(name)}

    def is_also_whole(name: str) -> bool:
        part = part_name(name)
        return part is not None and part.stem + part.suffix in firsts

    return sorted(name for name in firsts if not is_also_whole(name))


def matching_models(names: Collection[str], tag: str) -> list[str]:
    """Return the first file of each model that `tag` names: a quantisation in either case, or a file's name."""
    if not is_gguf(tag):
        return [name for name in list_models(names) if tag_of(name) == tag.upper()]
    named = [tag] if tag in names else [name for name in names if name.rpartition("/")[2] == tag]
    return sorted({all_parts(name)[0] for name in named})


def choose_model(owner: str, names: Collection[str], tag: str) -> list[str]:
    """Return the files of the one model that `tag` names. `owner` is the repository or folder that has `names`."""
    models = matching_models(names, tag)
    if not models:
        raise InvalidInputError(f"{owner} has no GGUF model {tag}: {describe_choices(owner, names)}")
    if len(models) > 1:
        raise InvalidInputError(
            f"{owner} has {len(models)} models that are {tag}: name one of {_listed(models)}, as in {owner}:{models[0]}"
        )
    parts = all_parts(models[0])
    require_parts(owner, parts, names)
    return parts


def describe_choices(owner: str, names: Collection[str]) -> str:
    """Say how to name each GGUF model among `names`: by its tag if no other has the same, and else by its file."""
    tags = {name: tag_of(name) for name in list_models(names)}
    counts = Counter(tags.values())
    choices = sorted(tag if tag and counts[tag] == 1 else name for name, tag in tags.items())
    if not choices:
        return "it holds no GGUF model at all, so leave the tag out"
    example = "Q4_K_M" if "Q4_K_M" in choices else choices[0]
    return f"choose one of {_listed(choices)}, as in {owner}:{example}"


def require_parts(owner: str, parts: Sequence[str], present: Collection[str]) -> None:
    if missing := [part for part in parts if part not in present]:
        raise InvalidInputError(
            f"the model has {len(parts)} parts, and {owner} lacks {_listed(missing, 3)}: all of them are needed"
        )


def _is_companion(name: str) -> bool:
    """Whether a file comes with a model and is not one: a vision tower, a drafter or an importance matrix."""
    base = name.rpartition("/")[2].lower()
    return "mmproj" in base or base.startswith(_DRAFTER_PREFIXES) or ("imatrix" in base and tag_of(base) is None)


def _listed(names: Sequence[str], most: int = 60) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
