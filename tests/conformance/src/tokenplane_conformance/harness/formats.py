"""The quantised formats in which a backend is tested. They follow from what it declares."""

import math
from collections.abc import Iterator

import attrs
import pytest

from tokenplane import QuantFormat
from tokenplane_conformance.harness.rig import Rig

WHOLE_ROW = 208
"""The group size of the formats that have one scale for each row. `for_row` stretches it to a row of any length."""

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

REAL_FORMATS = {
    # GGUF's types
    "Q8_0": QuantFormat(bits=8, group_size=32),
    "Q4_0": QuantFormat(bits=4, group_size=32),
    "Q5_0": QuantFormat(bits=5, group_size=32),
    "Q4_1": QuantFormat(bits=4, group_size=32, offsets=True),
    "Q5_1": QuantFormat(bits=5, group_size=32, offsets=True),
    "Q2_K": QuantFormat(bits=2, group_size=16, supergroup_size=256, offsets=True, factor_bits=4),
    "Q3_K": QuantFormat(bits=3, group_size=16, supergroup_size=256),
    "Q4_K": QuantFormat(bits=4, group_size=32, supergroup_size=256, offsets=True),
    "Q5_K": QuantFormat(bits=5, group_size=32, supergroup_size=256, offsets=True),
    "Q6_K": QuantFormat(bits=6, group_size=16, supergroup_size=256),
    "IQ4_NL": QuantFormat(bits=4, group_size=32, codebook=_NONLINEAR_LEVELS),
    "IQ4_XS": QuantFormat(bits=4, group_size=32, supergroup_size=256, codebook=_NONLINEAR_LEVELS),
    "MXFP4": QuantFormat(bits=4, group_size=32, scale_dtype="bfloat16", codebook=_DOUBLED_E2M1_LEVELS),
    # The integers of AWQ, GPTQ and compressed-tensors
    "int4_zeros": QuantFormat(bits=4, group_size=128, zero_points=True),
    "int4_float32": QuantFormat(bits=4, group_size=16, scale_dtype="float32"),
    "int4_bfloat16": QuantFormat(bits=4, group_size=128, scale_dtype="bfloat16"),
    "int4_channel": QuantFormat(bits=4, group_size=WHOLE_ROW),
    "int8_zeros": QuantFormat(bits=8, group_size=128, zero_points=True),
    "int8_channel": QuantFormat(bits=8, group_size=WHOLE_ROW, scale_dtype="float32", zero_points=True),
    "int8_bfloat16": QuantFormat(bits=8, group_size=WHOLE_ROW, scale_dtype="bfloat16"),
    "int3_zeros": QuantFormat(bits=3, group_size=48, scale_dtype="bfloat16", zero_points=True),
    "int2_zeros": QuantFormat(bits=2, group_size=64, zero_points=True),
    # FP8, with a scale for each block, and for each channel or the whole tensor
    "fp8_block": QuantFormat(bits=8, group_size=128, scale_dtype="float32", float8=True),
    "fp8_channel": QuantFormat(bits=8, group_size=WHOLE_ROW, scale_dtype="bfloat16", float8=True),
    # GPTQ's desc_act, and a GGUF matrix whose columns the engine has moved
    "int4_desc_act": QuantFormat(bits=4, group_size=32, zero_points=True, column_orders=1),
    "int8_desc_act": QuantFormat(bits=8, group_size=128, scale_dtype="bfloat16", column_orders=1),
    "Q4_K_reordered": QuantFormat(bits=4, group_size=32, supergroup_size=256, offsets=True, column_orders=1),
}
"""The formats of real files. The whole envelope tries each."""

_SAMPLES = {
    "int8": ("int8_channel",),
    "int4": ("int4_zeros",),
    "affine": ("Q4_K", "Q6_K", "Q2_K", "Q5_1", "int3_zeros"),
    "codebook": ("IQ4_XS", "MXFP4"),
    "float8": ("fp8_block", "fp8_channel"),
    "reordered": ("int4_desc_act",),
}
"""For each feature set, the formats that its other tests use. They are few, since a backend may compile each one, but
together they have every width and every field."""

FEATURE_IDS = {feature: feature.removeprefix("int") for feature in _SAMPLES}
"""How a test's id names each feature set."""

each_feature = pytest.mark.parametrize(
    "feature", [pytest.param(name, id=shown, marks=getattr(pytest.mark, name)) for name, shown in FEATURE_IDS.items()]
)
each_width = pytest.mark.parametrize(
    "bits", [pytest.param(8, marks=pytest.mark.int8), pytest.param(4, marks=pytest.mark.int4)]
)


def declared_formats(rig: Rig, feature: str) -> list[QuantFormat]:
    """Those of `weight_formats` that are in the feature set, and then its samples if it is in `weight_features`."""
    declared = [format for format in rig.capabilities.weight_formats if format.feature == feature]
    if feature in rig.capabilities.weight_features:
        declared += [REAL_FORMATS[name] for name in _SAMPLES[feature]]
    return list(dict.fromkeys(with_orders(format, 1) for format in declared))


def formats(rig: Rig, feature: str) -> list[QuantFormat]:
    """The declared ones; or, if there are none, one that then lives on the fallback backend."""
    undeclared = {"int8": "Q8_0", "int4": "Q4_0"}.get(feature, _SAMPLES[feature][0])
    return declared_formats(rig, feature) or [REAL_FORMATS[undeclared]]


def each_format(rig: Rig, feature: str) -> Iterator[QuantFormat]:
    """`formats`, one at a time. A failure names the one that was being tried. All buffers are freed after each."""
    for format in formats(rig, feature):
        rig.failed_at = f"format: {describe(format)}"
        yield format
        rig.free_all()


def describe(format: QuantFormat) -> str:
    """The fields that are not at their defaults."""
    fields = attrs.asdict(format, filter=lambda field, value: value != field.default)
    return ", ".join(f"{name}={value}" for name, value in fields.items())


def with_orders(format: QuantFormat, count: int) -> QuantFormat:
    """A reordered format with so many column orders. Any other format is left as it is."""
    return attrs.evolve(format, column_orders=count) if format.column_orders else format


def for_row(rig: Rig, format: QuantFormat, columns: int) -> tuple[QuantFormat, int]:
    """The format, and the number of blocks, of the shortest row that has at least so many columns."""
    if format.group_size == WHOLE_ROW and format not in rig.capabilities.weight_formats:
        format = attrs.evolve(format, group_size=16 * math.ceil(columns / 16))
    return format, math.ceil(columns / format.block_size)
