"""Tensor parallelism: what each chip of a device does for a kernel.

A kernel means the same on any number of chips. A backend runs it in three steps:

1. Bring each operand to the axis that the plan names. Gather one that is sharded and is needed whole, and slice one
   that is whole and is needed in shards. Weights and caches are always on the right axis already.
2. Run the kernel on each chip, over that chip's operands.
3. Add up the chips' results if the plan says so. Then gather or slice them, to the axis of the output buffer.
"""

from collections.abc import Mapping

import attrs

from tokenplane import kernels
from tokenplane.buffers import Buffer, Purpose
from tokenplane.kernels.attention import CacheKernel


@attrs.frozen(kw_only=True, eq=False)
class ShardPlan:
    """How the chips share one basic kernel's work."""

    axes: Mapping[Buffer, int]
    """The buffers of which each chip reads or computes only its own shard, with the axis. It takes all others whole."""
    is_sum: bool = False
    """Whether each chip's result is one term of the output. Then a `Linear` adds its bias on one chip only, an
    `Embedding` gives zeros for an id in another chip's rows, and each chip's `Experts` start at its own first."""


def plan_shards(kernel: kernels.Kernel, chips: int) -> ShardPlan:
    """The plan of a basic kernel. Weights or caches whose shards it cannot use are an `InvalidInputError`."""
    if isinstance(kernel, kernels.Linear):
        return _plan_linear(kernel)
    if isinstance(kernel, kernels.Embedding):
        return _plan_embedding(kernel)
    if isinstance(kernel, kernels.HeadLinear):
        return _plan_head_linear(kernel, chips)
    if isinstance(kernel, kernels.Experts):
        return _plan_experts(kernel, chips)
    if isinstance(kernel, CacheKernel):
        return _plan_cache_kernel(kernel, chips)
    if isinstance(kernel, kernels.Add | kernels.Multiply):
        return _like_output(kernel.out, chips, 1, kernel.x, kernel.y)
    if isinstance(kernel, kernels.Activation | kernels.Gather):
        return _like_output(kernel.out, chips, 1, kernel.x)
    if isinstance(kernel, kernels.RmsNorm):
        return _like_output(kernel.out, chips, kernel.weight.shape[0], kernel.x)
    if isinstance(kernel, kernels.Rope):
        return _like_output(kernel.out, chips, kernel.head_size, kernel.x)
    return _plan()


def _plan_linear(kernel: kernels.Linear) -> ShardPlan:
    if kernel.weight.spec.shard_axis == 0:
        return _plan(kernel.weight, kernel.bias, kernel.out)
    if kernel.weight.spec.shard_axis == 1:
        return _plan(kernel.weight, kernel.x, is_sum=True)
    return _plan()


def _plan_embedding(kernel: kernels.Embedding) -> ShardPlan:
    if kernel.table.spec.shard_axis == 0:
        return _plan(kernel.table, is_sum=True)
    if kernel.table.spec.shard_axis == 1:
        return _plan(kernel.table, kernel.out)
    return _plan()


def _plan_head_linear(kernel: kernels.HeadLinear, chips: int) -> ShardPlan:
    if kernel.weight.spec.shard_axis is None:
        return _plan()
    if kernel.weight.spec.shard_axis != 0 or kernel.heads % chips:
        kernel._refuse(f"needs each of {chips} chips to hold whole heads of {kernel.weight}")
    return _plan(kernel.weight, kernel.x, kernel.out)


def _plan_experts(kernel: kernels.Experts, chips: int) -> ShardPlan:
    matrices = [matrix for matrix in (kernel.gate, kernel.up, kernel.down) if matrix is not None]
    axes = {matrix.spec.shard_axis for matrix in matrices}
    if axes == {None}:
        return _plan()
    if axes != {0} or len(kernel.held) % chips:
        kernel._refuse(f"needs each of {chips} chips to hold the same whole experts of every matrix")
    return _plan(*matrices, kernel.gate_bias, kernel.up_bias, kernel.down_bias, is_sum=True)


def _plan_cache_kernel(kernel: CacheKernel, chips: int) -> ShardPlan:
    keys, values = kernel.key_cache, kernel.value_cache
    if keys.spec.shard_axis != values.spec.shard_axis:
        kernel._refuse(f"needs both or neither of {keys} and {values} to be sharded")
    _, kv_heads, _, head_size = keys.shape
    if keys.spec.shard_axis is None:
        if isinstance(kernel, kernels.PagedAttention) and kv_heads == 1:  # Every query head reads that one.
            return _like_output(kernel.out, chips, head_size, kernel.queries, kernel.sinks)
        return _plan()
    if isinstance(kernel, kernels.PagedAttention):
        return _plan(keys, values, kernel.queries, kernel.sinks, kernel.out)
    if isinstance(kernel, kernels.KVWrite):
        return _plan(keys, values, kernel.keys, kernel.values)
    return _plan(keys, values)


def _like_output(out: Buffer, chips: int, head_size: int, *inputs: Buffer | None) -> ShardPlan:
    """For a kernel that treats each run of `head_size` columns by itself: a chip computes the columns that it keeps."""
    if out.spec.shard_axis is None or out.shape[1] % (chips * head_size):
        return _plan()
    return _plan(out, *inputs)


def _plan(*sharded: Buffer | None, is_sum: bool = False) -> ShardPlan:
    return ShardPlan(axes={buffer: _axis_of(buffer) for buffer in sharded if buffer is not None}, is_sum=is_sum)


def _axis_of(buffer: Buffer) -> int:
    """A weight or a cache is used as it is stored. Rows and constants are cut along their last axis."""
    if buffer.spec.purpose in (Purpose.WEIGHT, Purpose.EMBEDDING, Purpose.PAGED_KV):
        assert buffer.spec.shard_axis is not None
        return buffer.spec.shard_axis
    return len(buffer.shape) - 1
