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
Flag = bool | Literal[0, 1] | None
Section = dict[str, Any] | None

Keys = TypeVar("Keys", bound=msgspec.Struct)


def validate(raw: Mapping[str, Any], keys: type[Keys]) -> Keys:
    """Read the keys that a class declares, and ignore the others. An error names the key, its value and the rule."""
    declared = {key: whole_numbers(raw[key]) for key in keys.__struct_fields__ if key in raw}
    try:
        return msgspec.convert(declared, keys)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, InvalidInputError):
            raise error.__cause__ from None
        rule, _, place = str(error).partition(" - at `$.")
        key = re.split(r"\W", place)[0]
        if key not in raw:
            raise InvalidInputError(rule) from None
        raise InvalidInputError(f"{key} cannot be {json.dumps(raw[key]):.60}: {rule[0].lower()}{rule[1:]}") from None
