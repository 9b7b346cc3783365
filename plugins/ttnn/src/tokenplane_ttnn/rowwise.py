"""The kernels that work row by row, as ttnn ops. Padding rows are computed with the rest: a tile is 32 rows."""

from typing import Any

import numpy as np

from tokenplane import Buffer, kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Form, Rows

# A lookup takes its indices as unsigned, so position -1 would read far past the table.
_INDICES = Form("uint32", False, lambda indices: np.maximum(indices, 0)[None])
_ROW = Form("bfloat16", True, lambda vector: vector.reshape(1, 1, 1, -1))
_TABLE = Form("bfloat16", False, np.asarray)
_FOR_BOTH_HALVES = Form("bfloat16", False, lambda table: np.concatenate([table, table], axis=1))


def embedding(chip: Chip, k: kernels.Embedding) -> None:
    k.out.handle.store(_look_up(k.ids, k.table.handle.tensor, _memory(chip, k)))


def gather(chip: Chip, k: kernels.Gather) -> None:
    table = k.x.handle.rows() if isinstance(k.x.handle, Rows) else k.x.handle.form(_TABLE)
    k.out.handle.store(_look_up(k.indices, table, _memory(chip, k)))


def rms_norm(chip: Chip, k: kernels.RmsNorm) -> None:
    normed = ttnn.rms_norm(
        k.x.handle.heads(k.weight.shape[0]),
        weight=k.weight.handle.form(_ROW),
        epsilon=float(k.eps),
        memory_config=_memory(chip, k),
        compute_kernel_config=chip.float32_sums,
    )
    k.out.handle.store(normed)


def linear(chip: Chip, k: kernels.Linear) -> None:
    weight = k.weight.handle.stacked(1)
    product = ttnn.linear(
        k.x.handle.rows(),
        weight,
        bias=None if k.bias is None else k.bias.handle.form(_ROW),
        dtype=ttnn.bfloat16,
        memory_config=_memory(chip, k),
        compute_kernel_config=chip.product_arithmetic(weight),
    )
    k.out.handle.store(product)


def head_linear(chip: Chip, k: kernels.HeadLinear) -> None:
    weight = k.weight.handle.stacked(k.heads)
    product = ttnn.matmul(
        k.x.handle.heads(k.weight.shape[1]),
        weight,
        dtype=ttnn.bfloat16,
        memory_config=_memory(chip, k),
        compute_kernel_config=chip.product_arithmetic(weight),
    )
    k.out.handle.store(product)


def activation(chip: Chip, k: kernels.Activation) -> None:
    k.out.handle.store(activate(k.function, k.x.handle.rows(), _memory(chip, k)))


def activate(function: str, x: Tensor, memory: Any) -> Tensor:
    if function == "relu2":
        return ttnn.square(ttnn.relu(x), memory_config=memory)
    if function in ("gelu", "gelu_tanh"):
        variant = ttnn.GeluVariant.Accurate if function == "gelu" else ttnn.GeluVariant.Tanh
        return ttnn.gelu(x, variant=variant, memory_config=memory)
    return getattr(ttnn, function)(x, memory_config=memory)


def add(chip: Chip, k: kernels.Add) -> None:
    k.out.handle.store(ttnn.add(k.x.handle.rows(), k.y.handle.rows(), memory_config=_memory(chip, k)))


def multiply(chip: Chip, k: kernels.Multiply) -> None:
    k.out.handle.store(ttnn.multiply(k.x.handle.rows(), k.y.handle.rows(), memory_config=_memory(chip, k)))


def rope(chip: Chip, k: kernels.Rope) -> None:
    """The op's prefill mode takes a row of angles for each token, so it serves a decode batch as well."""

    def angles(table: Buffer) -> Tensor:
        if isinstance(table.handle, Rows):  # A kernel may write it, so its lookup is not shared.
            half = _look_up(k.positions, table.handle.rows(), chip.dram)
            return ttnn.concat([half, half], dim=3)
        return chip.shared(
            ("angles", table, k.positions),
            lambda: _look_up(k.positions, table.handle.form(_FOR_BOTH_HALVES), chip.dram),
        )

    rotated = ttnn.experimental.rotary_embedding_hf(
        k.x.handle.heads(k.head_size),
        angles(k.cos),
        angles(k.sin),
        is_decode_mode=False,
        memory_config=_memory(chip, k),
    )
    k.out.handle.store(rotated)


def argmax(chip: Chip, k: kernels.Argmax) -> None:
    x = k.x.handle.rows()
    # On a tiled tensor the op would use one core.
    best = ttnn.argmax(ttnn.to_layout(x, ttnn.ROW_MAJOR_LAYOUT), dim=-1, keepdim=True)
    best = ttnn.typecast(ttnn.to_layout(best, ttnn.TILE_LAYOUT), ttnn.int32)
    finite = ttnn.typecast(ttnn.min(ttnn.isfinite(x), dim=-1, keepdim=True), ttnn.int32)
    k.out.handle.store(ttnn.where(finite, best, -1))


def _look_up(indices: Buffer, table: Tensor, memory: Any) -> Tensor:
    found = ttnn.embedding(indices.handle.form(_INDICES), table, layout=ttnn.TILE_LAYOUT, memory_config=memory)
    return ttnn.reshape(found, (1, *found.shape))


def _memory(chip: Chip, k: kernels.RowKernel) -> Any:
    return chip.memories[k.out.handle.memory]
