"""Reads single keys of a `quantization_config`."""

from collections import ChainMap
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

import msgspec

from tokenplane import UnsupportedError
from tokenplane_engine.files import check_type, whole_numbers

WHOLE = 2**31
"""The side of a block that spans its whole matrix."""
MAX_SCHEMES = 64
"""The most different schemes in one checkpoint. Each is tried on each module."""

Size = Annotated[int, msgspec.Meta(ge=1, lt=WHOLE)]
Flag = bool | Literal[0, 1]
Keys = Mapping[str, Any]


def setting(keys: Keys, name: str, expected: Any, default: Any = None) -> Any:
    """Return a key's value as the msgspec type `expected`. null stands for the default."""
    value = keys.get(name)
    return check_type(name, default if value is None else whole_numbers(value), expected)


def choice(keys: Keys, name: str, supported: Collection[Any], default: Any = None) -> Any:
    """Return a key's value, which must be one of `supported`. Text is compared in lower case."""
    value = setting(keys, name, type(next(iter(supported))), default)
    if isinstance(value, str):
        value = value.lower()
    if value not in supported:
        names = " or ".join(map(str, supported))
        raise UnsupportedError(f"{name} {value!r:.40} is not supported: use a checkpoint with {names}")
    return value


def group_size(keys: Keys, default: int | None = None) -> int:
    """Return the weights that share a scale. -1 stands for a whole row."""
    return WHOLE if setting(keys, "group_size", int, default) == -1 else int(setting(keys, "group_size", Size, default))


def refuse_keys(keys: Keys, meanings: Mapping[str, str]) -> None:
    """Refuse each key that is set. `meanings` says what a checkpoint with that key has."""
    for name, meaning in meanings.items():
        if keys.get(name):
            raise UnsupportedError(f"{name} is not supported: use a checkpoint without {meaning}")


def check_scheme_count(name: str, schemes: Collection[object]) -> None:
    if len(schemes) > MAX_SCHEMES:
        raise UnsupportedError(f"{name} has {len(schemes)} different schemes, and the limit is {MAX_SCHEMES}")


def module_overrides(keys: Keys) -> list[Keys]:
    """Return an AWQ or GPTQ configuration, and what each entry of GPTQModel's `dynamic` makes of it.

    An entry that starts with `-:` names modules that stay float.
    """
    dynamic = setting(keys, "dynamic", dict[str, Any], {})
    entries = [setting(dynamic, name, dict[str, Any], {}) for name in dynamic if not name.startswith("-:")]
    schemes: list[Keys] = [keys, *(ChainMap(entry, keys) for entry in entries)]  # type: ignore[arg-type]
    for scheme in schemes:
        refuse_keys(scheme, {"rotation": "rotated weights", "adapter": "an EoRA adapter"})
        choice(scheme, "pack_dtype", ("int32", "torch.int32"), "int32")
    return schemes
