"""Turns the layouts in which checkpoints store experts into ours: one matrix for each projection of them all."""

from collections.abc import Mapping, Sequence

import numpy as np

from tokenplane import Array, InvalidInputError
from tokenplane_engine.checkpoints.quantized_arrays import format_of_stack, stack
from tokenplane_engine.checkpoints.tensors import Weight, take_tensor


def stack_experts(tensors: dict[str, Weight], prefix: str, count: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Replace the tensors of `count` experts with stacked matrices. `shapes` has each projection's, by its name.

    A checkpoint has either a matrix for each expert, such as `3.up_proj.weight`, or tensors of three axes, such as
    `up_proj`. In `gate_up_proj`, each expert's gate comes before its up projection. If such a tensor is quantised, it
    comes as one matrix already.
    """
    if "gate_proj" in shapes and f"{prefix}gate_up_proj" in tensors:
        rows, columns = shape = shapes["gate_proj"]
        inner = rows // count
        both = _take_stack(tensors, f"{prefix}gate_up_proj", (count, 2 * inner, columns))
        halves = np.arange(2 * rows).reshape(count, 2, inner)
        gate, up = both.split([np.s_[halves[:, half].ravel(), :] for half in (0, 1)], shape)
        tensors[f"{prefix}gate_proj.weight"], tensors[f"{prefix}up_proj.weight"] = gate, up
    for name, shape in shapes.items():
        one = (shape[0] // count, shape[1])
        if prefix + name in tensors:
            stacked = _take_stack(tensors, prefix + name, (count, *one))
        elif f"{prefix}{name}.weight" not in tensors:
            stacked = joined([take_tensor(tensors, f"{prefix}{index}.{name}.weight", one) for index in range(count)])
        else:
            continue
        tensors[f"{prefix}{name}.weight"] = stacked
    if extra := next((name for name in tensors if name.startswith(f"{prefix}{count}.")), None):
        raise InvalidInputError(f"it has {extra}, but config.json calls for only {count} experts")


def _take_stack(tensors: dict[str, Weight], name: str, shape: tuple[int, ...]) -> Weight:
    """Take a tensor of three axes, as one matrix."""
    flat = (shape[0] * shape[1], shape[2])
    if tensors[name].format:
        return take_tensor(tensors, name, flat)
    return take_tensor(tensors, name, shape).split([np.s_[:]], flat)[0]


def joined(matrices: Sequence[Weight]) -> Weight:
    """Put matrices of one shape below each other. Quantised ones stay so, if they have one format."""
    rows, columns = matrices[0].shape
    shape = (len(matrices) * rows, columns)
    if format := format_of_stack([matrix.format for matrix in matrices]):
        return Weight.quantized(format, shape, lambda: stack((matrix.load() for matrix in matrices), format, shape))
    dtypes = {matrix.dtype for matrix in matrices}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

    def load() -> Array:
        whole = np.empty((len(matrices), rows, columns), dtype)
        for index, matrix in enumerate(matrices):
            whole[index] = matrix.widened().load()
        return whole.reshape(-1, columns)

    return Weight(shape=shape, dtype=dtype, load=load)
