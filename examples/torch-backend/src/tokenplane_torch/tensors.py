"""A buffer's handle is a tensor of its logical shape."""

import torch

import tokenplane as tp


def dtype_of(buffer: tp.BufferSpec | tp.Buffer) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, buffer.dtype)
    return dtype


def allocate(spec: tp.BufferSpec) -> torch.Tensor:
    try:
        return torch.empty(spec.shape, dtype=dtype_of(spec))
    except RuntimeError as error:  # PyTorch has no narrower error for host memory.
        raise tp.OutOfMemoryError(f"torch has no room for {spec}: {error}") from error


def as_array(buffer: tp.Buffer) -> tp.Array:
    """The tensor's own memory. It goes by bytes, since PyTorch does not know NumPy's bfloat16."""
    array: tp.Array = buffer.handle.view(torch.uint8).numpy().view(buffer.spec.numpy_dtype)
    return array
