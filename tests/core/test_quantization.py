"""The general quantised formats, worked out by hand."""

import numpy as np
import pytest

import tokenplane as tp
from tokenplane import InvalidInputError, QuantFormat, QuantizedArray

LEVELS = tuple(range(-80, 80, 10))
SUPERGROUPS = QuantFormat(bits=2, group_size=2, supergroup_size=4, offsets=True, factor_bits=4)
FLOAT8 = QuantFormat(bits=8, group_size=4, float8=True)
REORDERED = QuantFormat(bits=3, group_size=2, column_orders=2)
CASES = {
    "supergroups": (
        SUPERGROUPS,
        {
            "values": [[0, 3, 1, 2]],
            "scales": [[0.5]],
            "offsets": [[-1]],
            "scale_factors": [[2, 15]],
            "offset_factors": [[1, 4]],
        },
        [[-1, 2, 3.5, 11]],
    ),
    "codebook": (
        QuantFormat(bits=4, group_size=2, codebook=LEVELS, scale_dtype="bfloat16"),
        {"values": [[0, 15]], "scales": [[2.0**40]]},
        [[-80 * 2.0**40, 70 * 2.0**40]],
    ),
    # One, the largest, the smallest subnormal, and minus two.
    "float8": (FLOAT8, {"values": [[0x38, 0x7E, 0x01, -0x40]], "scales": [[2]]}, [[2, 896, 2.0**-8, -4]]),
    "reordered": (
        REORDERED,
        {"values": [[1, 2, 3, -4]] * 2, "scales": [[1, 10]] * 2, "order": [[1, 2, 3, 0], [0, 1, 2, 3]]},
        [[-40, 1, 2, 30], [1, 2, 30, -40]],
    ),
}


def make(case, **changes):
    format, arrays, _ = CASES[case]
    layout = format.layout(np.shape(arrays["values"]))
    typed = {name: np.array(array, layout[name].dtype) for name, array in (arrays | changes).items()}
    return QuantizedArray(format=format, **typed)


@pytest.mark.parametrize("case", CASES)
def test_dequantizing_by_hand(case):
    assert make(case).dequantize().tolist() == CASES[case][2]


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("supergroups", {"values": [[0, -1, 0, 0]]}, "from 0 to 3"),
        ("supergroups", {"offset_factors": [[16, 0]]}, "from 0 to 15"),
        ("supergroups", {"scale_factors": [[1]]}, "scale_factors must be"),
        ("codebook", {"values": [[0, 16]]}, "from 0 to 15"),
        ("float8", {"values": [[0, 0, 0x7F, 0]]}, "NaN"),
        ("float8", {"values": [[0, 0, -1, 0]]}, "NaN"),
        ("reordered", {"order": [[0, 1, 2, 3], [0, 1, 2, 4]]}, "every column once"),
        ("reordered", {"order": [[0, 1, 1, 3], [0, 1, 2, 3]]}, "every column once"),
    ],
)
def test_contents_that_the_format_cannot_have_are_refused(case, changes, named):
    with pytest.raises(InvalidInputError, match=named):
        make(case, **changes)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"supergroup_size": 48}, "multiple of group_size"),
        ({"zero_points": True, "offsets": True}, "zero_points excludes"),
        ({"bits": 8, "offsets": True}, "under 8 bits"),
        ({"factor_bits": 4, "supergroup_size": 64}, "factor_bits 4 needs"),
        ({"codebook": LEVELS, "column_orders": 1}, "need integer values"),
        ({"codebook": LEVELS, "bits": 5}, "4 bits"),
        ({"codebook": (*LEVELS[1:], 128)}, "16 integers"),
        ({"float8": True}, "8 bits"),
    ],
)
def test_fields_that_exclude_each_other_are_refused(fields, named):
    with pytest.raises(InvalidInputError, match=named):
        QuantFormat(**{"bits": 4, "group_size": 32} | fields)


def test_a_size_counts_every_stored_term():
    assert SUPERGROUPS.nbytes((1, 4)) == 1 + 2 + 2 + 2  # The values, the scale, the offset, and four nibbles.
    assert REORDERED.nbytes((2, 4)) == 3 + 4 * 2 + 8 * 4


def test_a_feature_covers_the_formats_whose_group_size_is_a_multiple_of_16():
    declared = tp.Capabilities(weight_formats=(FLOAT8,), weight_features=("affine",))
    formats = [FLOAT8, *(QuantFormat(bits=bits, group_size=size) for bits, size in ((5, 48), (5, 8), (4, 32)))]
    assert [declared.stores(format) for format in formats] == [True, True, False, False]
