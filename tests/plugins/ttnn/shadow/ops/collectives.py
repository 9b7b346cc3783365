"""Ops between the chips of a mesh of one row. Each takes a list with every chip's values, and gives such a list."""

import numpy as np

from tests.plugins.ttnn.shadow.formats import TILE, rounded
from tests.plugins.ttnn.shadow.violation import require


def all_gather(shards, dim, *, cluster_axis=None):
    return [np.concatenate(shards, axis=dim)] * len(shards)


def mesh_partition(shards, dim, cluster_axis=None):
    return [np.split(shard, len(shards), axis=dim)[chip] for chip, shard in enumerate(shards)]


def reduce_scatter(shards, dim, *, cluster_axis=None, num_links=None, topology=None, call, **_):
    terms = [np.split(shard, len(shards), axis=dim) for shard in shards]
    return [_sum_towards(chip, [term[chip] for term in terms], call.results[0].dtype) for chip in range(len(shards))]


def all_reduce(shards, *, cluster_axis=None, num_links=None, topology=None, call):
    """Each chip sums some of the columns, and all of them gather the sums."""
    dtype = "float32" if call.results[0].dtype == "float32" else "bfloat16"
    terms = [np.array_split(shard, len(shards), axis=-1) for shard in shards]
    return all_gather([_sum_towards(chip, [term[chip] for term in terms], dtype) for chip in range(len(shards))], -1)


def _sum_towards(owner, terms, dtype):
    """Two sums travel along the line from its ends to `owner`, and are rounded at every chip on the way."""
    total = _running_sum(terms[: owner + 1], dtype)
    if beyond := terms[:owner:-1]:
        total = rounded(total + _running_sum(beyond, dtype), dtype)
    return total


def _running_sum(terms, dtype):
    total = terms[0]
    for term in terms[1:]:
        total = rounded(total + term, dtype)
    return total


def check_axis(x, *_, cluster_axis=None, **__):
    require(cluster_axis in (None, 1), "a collective runs along the mesh's one row")


def check_sum(x, *arguments, **options):
    check_axis(x, **options)
    require("INT" not in x.dtype.name, "a collective sums floats only")


def check_partition(x, dim, cluster_axis=None, *, device, **_):
    """ttnn's own check compares a padded shape with itself."""
    check_axis(x, cluster_axis=cluster_axis)
    is_cut_in_tiles = x.layout.name == "TILE" and dim % len(x.shape) >= len(x.shape) - 2
    is_whole = x.shape[dim] % (TILE * device.get_num_devices()) == 0
    require(is_whole or not is_cut_in_tiles, "each chip's part of a tiled tensor is whole tiles")


COLLECTIVE = {
    "all_gather": all_gather,
    "all_reduce": all_reduce,
    "mesh_partition": mesh_partition,
    "reduce_scatter": reduce_scatter,
}
RULES = {
    "all_gather": check_axis,
    "all_reduce": check_sum,
    "mesh_partition": check_partition,
    "reduce_scatter": check_sum,
}
UNCHANGED = (
    "FabricConfig", "GetNumAvailableDevices", "MeshCoordinate", "MeshShape", "Topology", "from_host_shards",
    "get_fabric_config", "replicate_tensor_to_mesh_mapper", "set_fabric_config", "shard_tensor_to_mesh_mapper",
)  # fmt: skip
