"""The shadow on a mesh. rules.mk runs this file where TTNN_CHIP is n300, p300 or t3k."""

import os

import numpy as np
import pytest

from tests.plugins.ttnn.shadow.boards import MACHINES
from tests.plugins.ttnn.shadow.violation import Violation

CHIPS = sum(map(len, MACHINES[os.environ.get("TTNN_CHIP", "wormhole")].boards))


class Mesh:
    """All the chips in a row, used with no plugin."""

    def __init__(self, ttnn, device):
        self.ttnn, self.device = ttnn, device

    def write(self, tensor, host):
        self.ttnn.copy_host_to_device_tensor(host, tensor)

    def host(self, data, axis=None):
        ttnn = self.ttnn
        mapper = None if axis is None else ttnn.shard_tensor_to_mesh_mapper(self.device, axis)
        return ttnn.Tensor(np.array(data, np.float32), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, mesh_mapper=mapper)

    def put(self, data, axis=None):
        host = self.host(data, axis)
        tensor = self.ttnn.allocate_tensor_on_device(host.shape, host.dtype, host.layout, self.device)
        self.write(tensor, host)
        return tensor

    def get(self, tensor):
        """Each chip's values."""
        ttnn = self.ttnn
        host = ttnn.to_layout(ttnn.to_dtype(ttnn.from_device(tensor), ttnn.float32), ttnn.ROW_MAJOR_LAYOUT)
        return np.array([part.to_numpy() for part in ttnn.get_device_tensors(host)])


@pytest.fixture
def fabric(ttnn):
    ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
    yield
    ttnn.set_fabric_config(ttnn.FabricConfig.DISABLED)


@pytest.fixture
def mesh(ttnn, fabric):
    device = ttnn.open_mesh_device(ttnn.MeshShape(1, CHIPS), trace_region_size=1 << 20)
    yield Mesh(ttnn, device)
    ttnn.real.close_mesh_device(device)


def small_integers(*shape):
    """Their products and sums are exact at any fidelity."""
    return np.random.default_rng(0).integers(-1, 2, (1, 1, *shape))


class TestOnAMesh:
    __test__ = CHIPS > 1

    def test_a_product_split_by_its_inputs_sums_to_the_whole(self, ttnn, mesh):
        x, weight = small_integers(8, 32 * CHIPS), small_integers(32 * CHIPS, 64 * CHIPS)
        terms = ttnn.linear(ttnn.mesh_partition(mesh.put(x), 3, cluster_axis=1), mesh.put(weight, axis=2))
        assert not np.array_equal(*mesh.get(terms)[:2])
        np.testing.assert_array_equal(mesh.get(ttnn.all_reduce(terms, cluster_axis=1)), [x @ weight] * CHIPS)
        columns = ttnn.reduce_scatter(terms, 3, cluster_axis=1)
        np.testing.assert_array_equal(mesh.get(columns), np.split(x @ weight, CHIPS, axis=3))
        np.testing.assert_array_equal(mesh.get(ttnn.all_gather(columns, 3, cluster_axis=1)), [x @ weight] * CHIPS)

    def test_a_sum_is_rounded_at_each_chip(self, ttnn, mesh):
        terms = np.full((CHIPS, 1, 32, 32 * CHIPS), 2.0**-8)  # Half of the last place of 1.
        terms[0] = 1
        last_chip = mesh.get(ttnn.reduce_scatter(mesh.put(terms, axis=0), 3, cluster_axis=1))[-1]
        assert (last_chip == 1).all()

    def test_one_chip_can_be_read_alone(self, ttnn, mesh):
        x = small_integers(32, 32 * CHIPS)
        last_chip = ttnn.get_device_tensors(mesh.put(x, axis=3))[-1]
        np.testing.assert_array_equal(mesh.get(last_chip), [x[..., -32:]])

    def test_a_replay_runs_its_collectives_on_present_contents(self, ttnn, mesh):
        x = mesh.put(np.ones((1, 1, 32, 32 * CHIPS)))
        ttnn.copy(ttnn.all_reduce(x, cluster_axis=1), x)
        trace = ttnn.begin_trace_capture(mesh.device, cq_id=0)
        ttnn.copy(ttnn.all_reduce(x, cluster_axis=1), x)
        ttnn.end_trace_capture(mesh.device, trace, cq_id=0)
        mesh.write(x, mesh.host(np.full(tuple(x.shape), 3)))
        ttnn.execute_trace(mesh.device, trace, cq_id=0, blocking=False)
        assert (mesh.get(x) == 3 * CHIPS).all()

    def test_a_partition_that_would_cut_a_tile(self, ttnn, mesh):
        with pytest.raises((Violation, RuntimeError), match="tiles"):
            ttnn.mesh_partition(mesh.put(np.ones((1, 1, 32, 20 * CHIPS))), 3, cluster_axis=1)

    def test_the_fabric_needs_every_chip(self, ttnn, fabric):
        with pytest.raises(Violation, match="all the chips"):
            ttnn.open_mesh_device(ttnn.MeshShape(1, 1), trace_region_size=0)
        with pytest.raises(Violation, match="fabric is off"):
            ttnn.open_device(device_id=0, trace_region_size=0)
