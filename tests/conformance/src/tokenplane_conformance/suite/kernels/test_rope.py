import numpy as np
import pytest

from tokenplane import kernels
from tokenplane_conformance.harness.layer import rotary_tables
from tokenplane_conformance.harness.pages import head_size_near


def rotate(rig, positions, heads, head_size, half, length, in_place=False, scale=1.0):
    positions = np.array(positions[: rig.rows(len(positions))])
    data = rig.normal(len(positions), heads * head_size, scale=scale)
    data[positions < 0] = np.nan
    x = rig.buffer(data, name="x")
    rig.run(
        kernels.Rope(
            x=x,
            out=x if in_place else rig.output(*x.shape),
            positions=rig.indices(positions, range(-1, length)),
            head_size=head_size,
            **rotary_tables(rig, length, half),
        )
    )


@pytest.mark.essential
def test_the_heads_of_a_real_model(rig):
    size = head_size_near(rig.capabilities, 64)
    rotate(rig, range(40, 72), 9, size, size // 2, 128, in_place=True)


@pytest.mark.parametrize("in_place", [False, True], ids=["apart", "in_place"])
@pytest.mark.parametrize(
    ("heads", "head_size", "half"),
    [(1, 2, 1), (3, 10, 5), (2, 128, 64), (5, 80, 40), (2, 64, 16), (3, 80, 10), (2, 7, 3)],
)
def test_whole_and_partial_rotations(rig, heads, head_size, half, in_place):
    rotate(rig, [49, 0, 17, -1, 17, 3, -1], heads, head_size, half, 50, in_place)


def test_positions_past_16_bits(rig):
    rotate(rig, [69_999, 65_536, 32_768, 257], 2, 4, 2, 70_000)


def test_large_values(rig):
    rotate(rig, [1, 2], 2, 64, 32, 3, scale=rig.precision.largest / 16)
