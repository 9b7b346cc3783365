"""Every quantised format that a backend declares: those of real files, and seeded draws from all the others.

The rest of the suite uses only a few formats of each feature set.
"""

from tokenplane import InvalidInputError, Purpose, QuantFormat
from tokenplane_conformance.envelope.contents import summed_rows
from tokenplane_conformance.harness.formats import describe, for_row
from tokenplane_conformance.harness.quantized import random_weight
from tokenplane_conformance.harness.quantized_kernels import (
    linear,
    try_every_integer,
    try_experts,
    try_lookups,
    try_storage,
)
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.rules import PartlyTried, needs

DRAWS = 6
_ROWS = (1, 17)  # A backend's matrix-vector product, and its product of many rows.
_REAL_ROW = 14_336  # The inputs of Llama 3 8B's down projection.


def try_real_format(rig: Rig, format: QuantFormat) -> None:
    needs(rig.capabilities.stores(format), "it does not declare this format")
    _needs_the_whole_envelope(rig)
    _try_each_kernel(rig, format, _REAL_ROW)


def try_random_formats(rig: Rig, feature: str) -> None:
    needs(feature in rig.capabilities.weight_features, f"it does not have {feature} in weight_features")
    _needs_the_whole_envelope(rig)
    for _ in range(DRAWS):
        format = draw_format(rig, feature)
        rig.failed_at = f"format: {describe(format)}"
        _try_each_kernel(rig, format, 5 * format.block_size)


def draw_format(rig: Rig, feature: str) -> QuantFormat:
    """Any format that `weight_features` promises. Each field is drawn alone, until they suit each other."""
    rng = rig.rng
    while True:
        group_size = int(rng.choice([16, 32, 48, 64, 80]))
        fields = {
            "bits": int(rng.choice([2, 3, 4, 5, 6, 8])),
            "group_size": group_size,
            "scale_dtype": str(rng.choice(["float16", "bfloat16", "float32"])),
            "zero_points": rng.random() < 0.5,
            "offsets": rng.random() < 0.5,
            "supergroup_size": group_size * int(rng.integers(1, 4)) if rng.random() < 0.5 else None,
            "factor_bits": int(rng.choice([4, 8])),
            "codebook": tuple(rng.permutation([-128, 127, *rng.integers(-128, 128, 14)]).tolist()),
            "float8": feature == "float8",
            "column_orders": int(feature == "reordered"),
        }
        if feature != "codebook":
            del fields["codebook"]
        try:
            format = QuantFormat(**fields)  # type: ignore[arg-type]
        except InvalidInputError:
            continue
        if format.feature == feature:
            return format


def _needs_the_whole_envelope(rig: Rig) -> None:
    if rig.envelope.is_small:
        raise PartlyTried("the small envelope tries no further formats")


def _try_each_kernel(rig: Rig, format: QuantFormat, columns: int) -> None:
    long_format, blocks = for_row(rig, format, columns)
    for rows in _ROWS:
        weight = random_weight(rig, long_format, 19, blocks)
        rig.run(linear(rig, summed_rows(rig, rows, weight.shape[1]), weight))
        rig.free_all()
        try_every_integer(rig, format, rows)
        rig.free_all()
        try_experts(rig, format, rows)
        rig.free_all()
    try_storage(rig, format, Purpose.WEIGHT)
    if not format.column_orders:
        try_lookups(rig, format, Purpose.EMBEDDING)
    rig.free_all()
