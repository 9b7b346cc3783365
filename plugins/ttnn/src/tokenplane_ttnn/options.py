"""What a user may choose."""

import attrs

from tokenplane import checks


@attrs.frozen(kw_only=True)
class TtnnOptions:
    weight_dtype: str | None = attrs.field(
        default=None, validator=checks.one_of(("bfloat16", "bfloat8_b", "bfloat4_b"), optional=True)
    )
    """Of the matrices. In the last two, 16 values share an exponent, and each keeps a sign and 7 or 3 bits.
    None: bfloat16 for float weights, and the nearest of the two for the matrices of a quantised file."""
    tensor_parallel_size: int = attrs.field(default=1, validator=checks.integer())
    """The chips to open as one mesh."""
    kv_dtype: str = attrs.field(default="bfloat16", validator=checks.one_of(("bfloat16", "bfloat8_b")))
    activation_memory: str = attrs.field(default="dram", validator=checks.one_of(("dram", "l1")))
    """Where a decode step keeps its intermediate results."""
    l1_bytes: int | None = attrs.field(default=None, validator=checks.integer(0, optional=True))
    """The L1 that L2 policies may take. None: an eighth. The kernels need the rest for their own buffers."""
    trace_region_bytes: int = attrs.field(default=512 << 20, validator=checks.integer(1 << 20, 1 << 32))
    """The DRAM that is set aside for traces when the device opens."""
