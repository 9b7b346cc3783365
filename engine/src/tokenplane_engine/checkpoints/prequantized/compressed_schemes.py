"""Reads the `quantization_config` of compressed-tensors."""

from typing import Any

import attrs

from tokenplane import TokenplaneError, UnsupportedError
from tokenplane_engine.checkpoints.prequantized.bit_fields import WIDTHS
from tokenplane_engine.checkpoints.prequantized.settings import (
    WHOLE,
    Flag,
    Keys,
    Size,
    check_scheme_count,
    choice,
    group_size,
    refuse_keys,
    setting,
)

_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
    "mxfp8-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized",
)  # fmt: skip
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")


@attrs.frozen(kw_only=True)
class Scheme:
    """How the weights of one of the `config_groups` are quantised."""

    type: str
    """"int" or "float"."""
    bits: int
    block: tuple[int, int]
    """The rows and columns that share a scale."""
    symmetric: bool
    reordered: bool
    """Whether each column's group is stored. The other kinds of `actorder` leave no trace in the tensors."""


def read_schemes(keys: Keys) -> frozenset[Scheme]:
    """Return the schemes of the groups that quantise weights, and refuse what else would change their meaning."""
    refuse_keys(keys, {"transform_config": "rotated weights", "moe_sparsity_config": "pruned experts"})
    sparsity = setting(keys, "sparsity_config", dict[str, Any], {}).get("format")
    if sparsity not in (None, "dense"):
        raise UnsupportedError(f"sparsity_config's format {sparsity!r:.40} is not supported: use a dense checkpoint")
    groups = setting(keys, "config_groups", dict[str, Any], {})
    schemes = set()
    for name in groups:
        try:
            group = setting(groups, name, dict[str, Any])
            if weights := setting(group, "weights", dict[str, Any] | None):
                choice(keys, "format", (*_FORMATS, "mixed-precision"))
                choice(group, "format", _FORMATS, _FORMATS[0])
                schemes.add(_read_scheme(weights))
        except TokenplaneError as error:
            raise type(error)(f"the config group {name!r:.40}: {error}") from None
    check_scheme_count("config_groups", schemes)
    return frozenset(schemes)


def _read_scheme(weights: Keys) -> Scheme:
    refuse_keys(weights, {"dynamic": "weights that are quantised at run time", "sub_block_structure": "sub-blocks"})
    type = choice(weights, "type", ("int", "float"), "int")
    bits = choice(weights, "num_bits", WIDTHS if type == "int" else (4, 8), 8)
    symmetric = bool(setting(weights, "symmetric", Flag, True))
    if type == "float" and not symmetric:
        raise UnsupportedError("symmetric false is not supported for float weights")
    reordered = setting(weights, "actorder", str | bool, False) in (True, "group", "dynamic")
    return Scheme(type=type, bits=bits, block=_read_block(weights), symmetric=symmetric, reordered=reordered)


def _read_block(weights: Keys) -> tuple[int, int]:
    implied = "tensor" if weights.get("group_size") is None else "group"
    strategy = choice(weights, "strategy", _STRATEGIES, implied)
    if strategy == "tensor":
        return WHOLE, WHOLE
    if strategy == "channel":
        return 1, WHOLE
    if strategy == "block":
        rows, columns = setting(weights, "block_structure", tuple[Size, Size])
        return rows, columns
    return 1, group_size(weights)
