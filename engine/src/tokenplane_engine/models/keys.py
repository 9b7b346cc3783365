"""Reads single keys of a `config.json`."""

from typing import Any

from tokenplane import InvalidInputError, UnsupportedError, checks

MAX_LAYERS = 4096

_ACTIVATIONS = {
    "silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_python": "gelu", "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_python_tanh": "gelu_tanh",
    "gelu_accurate": "gelu_tanh", "relu": "relu", "relu2": "relu2", "sigmoid": "sigmoid",
}  # fmt: skip

Raw = dict[str, Any]


def whole(value: Any) -> Any:
    """Turn a number such as 8.0, as some tools write an integer, into that integer. Do so in a list too."""
    if isinstance(value, list):
        return [item if isinstance(item, list) else whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def size(raw: Raw, key: str, default: int | None = None) -> int:
    value: int | None = default if raw.get(key) is None else whole(raw[key])
    if value is None:
        raise InvalidInputError(f"{key} is missing")
    checks.require(
        checks.is_integer(value) and 0 < value < 2**31, f"{key} must be a positive integer, not {value!r:.40}"
    )
    return value


def layer_count(raw: Raw) -> int:
    layers = size(raw, "num_hidden_layers")
    checks.require(layers <= MAX_LAYERS, f"num_hidden_layers {layers} is above the limit of {MAX_LAYERS}")
    return layers


def flag(raw: Raw, key: str) -> bool:
    checks.require(raw.get(key) in (None, True, False), f"{key} must be true or false, not {raw.get(key)!r:.40}")
    return bool(raw.get(key))


def epsilon(raw: Raw, key: str) -> float:
    value: float = raw[key]
    checks.require(checks.is_number(value) and value >= 0, f"{key} must be a number of 0 or more, not {value!r:.40}")
    return value


def activation(raw: Raw, key: str) -> str:
    """The catalogue's name for it."""
    name = raw[key]
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise UnsupportedError(f"{key} {name!r:.40} is not supported: use one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def section(raw: Raw, key: str) -> Raw:
    value = raw.get(key) or {}
    checks.require(isinstance(value, dict), f"{key} must be an object, not {value!r:.40}")
    return value
