"""Finds what a value's checks accept, by changing one part of it at a time and making it again."""

import enum
import math
import re
from contextlib import suppress

import attrs
import numpy as np

import tokenplane as tp
from tests.contract.source import declarations
from tokenplane.kernels import Kernel
from tokenplane.kernels.base import named_buffers

NUMBERS = (-1, 0, 1, 2, 3, 2**31 - 1, 2**31, 2**63, -0.5, 0.5, 1.5, 1e30, 1e31, math.inf)


def accepted_variants(sample):
    """Yields (the path of a field, the change that was made there, the changed sample) for each change that passes."""
    others = dict(named_buffers(sample)) if isinstance(sample, Kernel) else {}
    for path, change, variant in _variants(sample, others):
        yield ".".join(path), change, variant
    if isinstance(sample, Kernel):
        yield from _shared_dtypes(sample)


def _variants(value, others):
    for field in attrs.fields(type(value)):
        for path, change, member in _replacements(value, field, others):
            with suppress(tp.InvalidInputError):
                yield (field.name, *path), change, attrs.evolve(value, **{field.name: member})


def _replacements(owner, field, others):
    member = getattr(owner, field.name)
    if member is not None and "None" in declarations(type(owner))[field.name].annotation:
        yield (), "None", None
    if _is_value(member):
        yield from _inside(member, others)
    elif isinstance(member, tuple) and _is_value(member[0]):
        yield (), "()", ()
        for index, item in enumerate(member):
            for path, change, variant in _inside(item, others):
                yield (str(index), *path), change, (*member[:index], variant, *member[index + 1 :])
    elif isinstance(member, np.ndarray):
        yield from (((), change, array) for change, array in _arrays(member).items())
    else:
        for candidate in _candidates(owner, field, member):
            if type(candidate) is not type(member) or candidate != member:
                yield (), _label(candidate), candidate


def _is_value(member):
    return attrs.has(type(member))


def _inside(value, others):
    if not isinstance(value, tp.Buffer):
        yield from _variants(value, others)
        return
    yield (), "a buffer of its own", attrs.evolve(value)
    for name, other in others.items():
        if other is not value and other.spec == value.spec:
            yield (), f"the buffer of {name}", other
    for path, change, spec in _variants(value.spec, {}):
        yield (), f"{'.'.join(path)}={change}", attrs.evolve(value, spec=spec)


def _candidates(owner, field, member):
    """Other values for a field that holds no buffer."""
    annotation = declarations(type(owner))[field.name].annotation
    if isinstance(member, enum.Enum):
        return list(type(member))
    if isinstance(member, bool):
        return [not member]
    if isinstance(member, tuple):
        return _shapes(member)
    if isinstance(member, range):
        return [range(member.start - 1, member.stop), range(member.start, member.stop + 1), member[::2]]
    if annotation.startswith("range"):
        return [range(1)]
    if annotation.startswith("QuantFormat"):
        return [tp.QuantFormat(bits=8, group_size=1)]
    numbers = NUMBERS if re.search(r"\b(int|float)\b", annotation) else ()
    return dict.fromkeys([*numbers, *_named_by_validator(owner, field)])


def _named_by_validator(owner, field):
    """The words and numbers of the validator's message, which names its choices or its limits."""
    try:
        if field.validator is not None:
            field.validator(owner, field, object())
    except tp.InvalidInputError as error:
        wanted = str(error).partition(" must be ")[2].partition(", not ")[0]
        for word in re.findall(r"[\w.+-]+", wanted):
            if re.fullmatch(r"-?\d+", word):
                yield from (int(word) - 1, int(word), int(word) + 1)
            elif re.fullmatch(r"-?[\d.]+(e[+-]\d+)?", word):
                yield float(word)
            else:
                yield word


def _shapes(shape):
    shapes = [(2, *shape), (*shape, 2), shape[1:]]
    for axis, size in enumerate(shape):
        shapes += [(*shape[:axis], other, *shape[axis + 1 :]) for other in (0, 1, size + 1, 2 * size)]
    return dict.fromkeys(shapes)


def _arrays(array):
    changed = {f"as {dtype}": array.astype(dtype) for dtype in ("int8", "uint8", "int32", "float32")}
    return changed | {"with another axis": array[None], "plus 1": array + 1, "minus 2": array - 2}


def _shared_dtypes(kernel):
    """Some buffers must have one dtype, as keys and values do. So change all those of a purpose together."""
    for purpose in dict.fromkeys(buffer.spec.purpose for buffer in kernel.buffers):
        group = [buffer for buffer in kernel.buffers if buffer.spec.purpose is purpose]
        for dtype in (*tp.DTYPES, "int8") if len(group) > 1 else ():
            with suppress(tp.InvalidInputError):
                changed = {old: attrs.evolve(old, spec=attrs.evolve(old.spec, dtype=dtype)) for old in group}
                every = {buffer: buffer for buffer in kernel.buffers} | changed
                yield f"(every {purpose.name})", f"dtype={dtype}", kernel.with_buffers(every.__getitem__)


def _label(candidate):
    if isinstance(candidate, enum.Enum):
        return candidate.name
    if isinstance(candidate, tp.QuantFormat):
        return candidate.feature
    return str(candidate)
