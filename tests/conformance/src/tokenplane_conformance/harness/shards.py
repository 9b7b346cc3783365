"""Kernels on a device of several chips, and what each chip then holds."""

import numpy as np
import pytest

from tokenplane import Buffer, BufferSpec, Purpose, kernels
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.oracle.estimate import Estimate

ROWS, COLUMNS = 0, 1
"""The axes of a matrix. Activations are sharded by columns, and a KV cache has its heads on that axis."""
ACTIVATION_AXES = {"whole": None, "sharded": COLUMNS}
SAME_COPIES = "every chip holds the same copy of a whole result"


def each_axis(name: str) -> pytest.MarkDecorator:
    """Repeats a test with the parameter `NAME_axis` as each `shard_axis` that an activation may have."""
    ids = [f"{layout}_{name}" for layout in ACTIVATION_AXES]
    return pytest.mark.parametrize(f"{name}_axis", ACTIVATION_AXES.values(), ids=ids)


each_matrix_axis = pytest.mark.parametrize("axis", [ROWS, COLUMNS], ids=["by_rows", "by_columns"])


def run_on_chips(rig: Rig, *step: kernels.Kernel) -> None:
    """As `Rig.run`. A read may show only one chip's copy of a whole result, so the copies are compared too."""
    rig.run(*step)
    for buffer in dict.fromkeys(buffer for kernel in step for buffer in kernel.writes):
        spec = buffer.spec
        if spec.shard_axis is None and spec.purpose is Purpose.ACTIVATION and spec.dtype != "int32":
            expect_same_copies(rig, buffer)


def expect_same_copies(rig: Rig, whole: Buffer) -> None:
    """Have each chip multiply its own copy by an identity matrix, into its own columns of a wider result."""
    (rows, width), dtype = whole.shape, rig.capabilities.weight_dtypes[0]
    identities = np.tile(np.eye(width), (rig.chips, 1))
    weight_spec = BufferSpec(shape=identities.shape, dtype=dtype, purpose=Purpose.WEIGHT, shard_axis=ROWS)
    out_spec = BufferSpec(shape=(rows, rig.chips * width), dtype=whole.dtype, shard_axis=COLUMNS)
    with rig.allocate(weight_spec) as weight, rig.allocate(out_spec) as out:
        rig.device.write(weight, identities)
        rig.device.launch(kernels.Linear(x=whole, weight=weight, out=out))
        first, *others = np.split(rig.read(out), rig.chips, axis=1)
    (held,) = rig.snapshot([whole]).values()
    is_defined = np.isfinite(held.slack).all(axis=1, keepdims=True)
    expected = Estimate(first, np.broadcast_to(np.where(is_defined, 0.0, np.inf), first.shape))
    for chip, copy in enumerate(others, 1):
        expected.check(copy, SAME_COPIES, f"chip {chip}'s copy of {whole}")
