"""The values of the contract that this plugin was written for. It declines every other one, and guesses at none.

The lists are spelled out, and not taken from core, so that they do not grow when core's do.
"""

from collections.abc import Collection

import tokenplane as tp
from tokenplane import Purpose

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid")
"""In the order of `Function` in activations.cuh."""
DTYPES = ("float32", "float16", "bfloat16", "int32", "int8")
MEMORIES = ("device", "pinned", "host")
"""The last two are the same: page-locked host memory, which the card can address."""
PAGE_TABLE_USES = (tp.PageTableUse.PREFILL_WRITE, tp.PageTableUse.PREFILL_READ, tp.PageTableUse.DECODE)
PURPOSES = (
    Purpose.WEIGHT,
    Purpose.EMBEDDING,
    Purpose.CONSTANT,
    Purpose.ACTIVATION,
    Purpose.INPUT,
    Purpose.PAGED_KV,
    Purpose.LORA_PAGES,
    Purpose.RECURRENT_STATE,
    Purpose.CONV_STATE,
)
SCALE_DTYPES = ("float16", "bfloat16", "float32")
SCORINGS = ("softmax", "sigmoid")
WEIGHT_BITS = (2, 3, 4, 5, 6, 8)
WEIGHT_FEATURES = ("int4", "int8", "affine", "codebook", "float8", "reordered")
WEIGHT_FORMATS = (
    tp.QuantFormat(bits=8, group_size=64, scale_dtype="float16", zero_points=False),
    tp.QuantFormat(bits=8, group_size=32, scale_dtype="float16", zero_points=False),
    tp.QuantFormat(bits=4, group_size=32, scale_dtype="float16", zero_points=False),
)
"""What the `quantization` option makes."""


def require_known(what: str, value: object, known: Collection[object]) -> None:
    """Raise `UnsupportedError` unless `value` is one of `known`."""
    if value not in known:
        choices = ", ".join(map(str, known))
        raise tp.UnsupportedError(f"the {what} {value} is not supported by cuda: use one of {choices}")


def require_known_spec(spec: tp.BufferSpec) -> None:
    """Raise `UnsupportedError` for a buffer whose layout the plugin would have to guess."""
    require_known("dtype", spec.dtype, DTYPES)
    require_known("purpose", spec.purpose, PURPOSES)
    require_known("memory", spec.memory, MEMORIES)
    if spec.quantization is not None:
        _require_known_format(spec.quantization)


def _require_known_format(format: tp.QuantFormat) -> None:
    require_known("class of weight format", type(format).__name__, ("QuantFormat",))
    require_known("width of a weight", format.bits, WEIGHT_BITS)
    require_known("scale dtype", format.scale_dtype, SCALE_DTYPES)
    require_known("width of a factor", format.factor_bits, (4, 8))
    require_known("weight feature", format.feature, WEIGHT_FEATURES)
    if format.group_size % 16:
        raise tp.UnsupportedError(
            f"the group size {format.group_size} is not supported by cuda: use one of the multiples of 16"
        )
