"""Each size of tile is compiled apart, so each is tried, in each format."""

import pytest

from tests.plugins.cpu.product_bits import digests
from tokenplane_cpu.native import usable_isas


@pytest.mark.parametrize("isa", usable_isas())
def test_a_row_has_the_same_bits_in_a_tile_of_any_size_on_any_number_of_threads(isa):
    assert digests("cpu", isa=isa, threads=1) == digests("cpu", isa=isa, threads=3)
