"""The large workspace, which only the prefills of a mixture of experts take."""

from contextlib import closing

import pytest

from tests.plugins.cuda.steps import experts, shrink_workspace
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.rig import Rig
from tokenplane_cuda.planning import workspace_wanted
from tokenplane_cuda.planning.site import LARGE_PART_BYTES


@pytest.mark.parametrize(
    ("memory_bytes", "taken", "passes"), [(80 << 30, LARGE_PART_BYTES, 1), (400 << 20, 0, 3)], ids=["room", "no_room"]
)
def test_it_is_taken_once_when_a_step_needs_it_and_the_card_has_room(plug, memory_bytes, taken, passes):
    gpu = plug(memory_bytes=memory_bytes)
    with closing(Claim("cuda", {})) as claim:
        rig = Rig(claim, [0])
        small, *large = (experts(rig, rows, 4, 2) for rows in (10, 30, 25))
        shrink_workspace(rig, workspace_wanted(small))
        free = rig.device.memory_info().free
        assert rig.device.supports(large[0])
        rig.run(small)
        assert rig.device.memory_info().free == free

        gpu.kernels_run.clear()
        rig.run(*large)
        assert rig.device.memory_info().free == free - taken
        assert [launch.name for launch in gpu.kernels_run].count("route") == passes * len(large)
    assert not gpu.leaked
