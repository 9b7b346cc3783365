"""Names a quantised format for a person."""

from tokenplane import QuantFormat


def format_name(format: QuantFormat) -> str:
    """Return the format's feature set, with the bits of a value unless that implies them: `int8`, `5-bit affine`."""
    if format.feature in ("int4", "int8", "float8"):
        return format.feature
    return f"{format.bits}-bit {format.feature}"
