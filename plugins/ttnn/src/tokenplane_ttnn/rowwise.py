"""Lookups, element-wise kernels and the greedy pick. Padding rows are computed with the rest: a tile is 32 rows."""

from typing import Any

import numpy as np

from tokenplane import Buffer, kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.lookups import tiled_lookup
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Form, Rows

# A lookup takes its indices as unsigned, so position -1 would read far past the table.
_INDICES = Form("uint32", False, lambda indices: np.maximum(indices, 0)[None])
_TABLE = Form("bfloat16", False, np.asarray)


def embedding(chip: Chip, k: kernels.Embedding) -> None:
    k.out.handle.store(look_up(k.ids, k.table.handle.tensor, _memory(chip, k)))


def gather(chip: Chip, k: kernels.Gather) -> None:
    table = k.x.handle.rows() if isinstance(k.x.handle, Rows) else k.x.handle.form(_TABLE)
    k.out.handle.store(look_up(k.indices, table, _memory(chip, k)))


def activation(chip: Chip, k: kernels.Activation) -> None:
    x = k.x.handle.any_rows()
    k.out.handle.store(activate(k.function, x, _memory(chip, k, x)))


def activate(function: str, x: Tensor, memory: Any) -> Tensor:
    if function == "relu2":
        return ttnn.square(ttnn.relu(x), memory_config=memory)
    if function in ("gelu", "gelu_tanh"):
        variant = ttnn.GeluVariant.Accurate if function == "gelu" else ttnn.GeluVariant.Tanh
        return ttnn.gelu(x, variant=variant, memory_config=memory)
    return getattr(ttnn, function)(x, memory_config=memory)


def add(chip: Chip, k: kernels.Add) -> None:
    x, y = k.x.handle.any_rows(), k.y.handle.any_rows()
    k.out.handle.store(ttnn.add(x, y, memory_config=_memory(chip, k, x, y)))


def multiply(chip: Chip, k: kernels.Multiply) -> None:
    x, y = k.x.handle.any_rows(), k.y.handle.any_rows()
    k.out.handle.store(ttnn.multiply(x, y, memory_config=_memory(chip, k, x, y)))


def gated_activation(chip: Chip, k: kernels.GatedActivation) -> None:
    if k.activation.function != "silu":
        activation(chip, k.activation)
        multiply(chip, k.multiply)
        return
    gate, up = k.activation.x.handle.any_rows(), k.multiply.y.handle.any_rows()
    memory = _memory(chip, k.multiply, gate, up)
    product = ttnn.multiply(gate, up, input_tensor_a_activations=[ttnn.UnaryOpType.SILU], memory_config=memory)
    k.multiply.out.handle.store(product)


def argmax(chip: Chip, k: kernels.Argmax) -> None:
    x = k.x.handle.rows()
    # On a tiled tensor the op would use one core.
    best = ttnn.argmax(ttnn.to_layout(x, ttnn.ROW_MAJOR_LAYOUT), dim=-1, keepdim=True)
    best = ttnn.typecast(ttnn.to_layout(best, ttnn.TILE_LAYOUT), ttnn.int32)
    finite = ttnn.typecast(ttnn.min(ttnn.isfinite(x), dim=-1, keepdim=True), ttnn.int32)
    if k.out.handle.loose:
        k.out.handle.store(ttnn.where(finite, best, -1))
    else:
        ttnn.where(finite, best, -1, output_tensor=k.out.handle.tensor)


def look_up(indices: Buffer, table: Tensor, memory: Any) -> Tensor:
    found = tiled_lookup(indices.handle.form(_INDICES), table, memory)
    return ttnn.reshape(found, (1, *found.shape))


def _memory(chip: Chip, k: kernels.RowKernel, *operands: Tensor) -> Any:
    """Where a result goes: on the cores of its first sharded operand, or else in the memory of its buffer."""
    for operand in operands:
        if operand.is_sharded():
            return operand.memory_config()
    return chip.memories[k.out.handle.memory]
