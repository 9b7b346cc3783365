"""The types of a `config.json`'s values, and the one call that checks a file against a class of them."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

# Every start validates a configuration, and msgspec imports in 16 ms where pydantic takes 100.
import msgspec

from tokenplane import InvalidInputError
from tokenplane_engine.files import whole_numbers

MAX_LAYERS = 4096
MAX_POSITIONS = 1 << 24
"""Past it, float32 rotary angles no longer tell positions apart."""

Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
LayerCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
Positions = Annotated[int, msgspec.Meta(ge=1, le=MAX_POSITIONS)]
Epsilon = Annotated[float, msgspec.Meta(ge=0, le=1e300)]
Factor = Annotated[float, msgspec.Meta(ge=1e-12, le=1e12)]
Flag = bool | Literal[0, 1] | None
Section = dict[str, Any] | None

Keys = TypeVar("Keys", bound=msgspec.Struct)


def validate(raw: Mapping[str, Any], keys: type[Keys], *, skip_invalid: bool = False) -> Keys:
    """Read the keys that a class declares, and ignore the others. An error names the key, its value and the rule.

    `skip_invalid` is for an engine folder of format 1. Its builder let a value of the wrong type pass only if that
    value had no effect, and the folder must still open.
    """
    spelling = {key: other for other, key in getattr(keys, "other_names", {}).items() if other in raw}
    spelling |= {key: key for key in keys.__struct_fields__ if key in raw}
    declared = {key: whole_numbers(raw[name]) for key, name in spelling.items()}
    while True:
        try:
            return msgspec.convert(declared, keys)
        except msgspec.ValidationError as error:
            rule, _, place = str(error).partition(" - at `$.")
        key = re.split(r"\W", place)[0]
        if key not in declared:  # A required key is absent, and the rule names it.
            raise InvalidInputError(rule)
        if not skip_invalid:
            name = spelling[key]
            raise InvalidInputError(f"{name} cannot be {json.dumps(raw[name]):.60}: {rule[0].lower()}{rule[1:]}")
        del declared[key]
