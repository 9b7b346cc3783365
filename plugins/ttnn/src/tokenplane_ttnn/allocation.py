"""Chooses how a new buffer is held."""

import math

from tokenplane import BufferSpec, Purpose
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.kernel_families import FAMILIES
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.options import TtnnOptions
from tokenplane_ttnn.product_plans import matrix_format
from tokenplane_ttnn.storage import Matrix, Mirrored, OnHost, Pages, Resident, Rows, Storage


def make_storage(chip: Chip, spec: BufferSpec, options: TtnnOptions) -> Storage:
    shape, memory = spec.shard(chip.count).shape, spec.memory
    if memory == "host":
        return OnHost(spec)
    for family in FAMILIES:
        if (storage := family.make_storage(chip, spec)) is not None:
            return storage
    if spec.purpose is Purpose.CONSTANT or spec.bounds is not None:
        return Mirrored(chip, spec)
    if spec.purpose is Purpose.WEIGHT:
        dtype = spec.own_format or options.weight_dtype or "bfloat16"
        return Matrix(chip, spec, matrix_format(chip, shape[1], shape[0], dtype), memory)
    if spec.purpose is Purpose.EMBEDDING:  # A lookup would untile a tiled table in every step.
        return Resident(chip, spec, Format(shape, "bfloat16", tiled=False), memory)
    if spec.purpose is Purpose.PAGED_KV:
        return Pages(chip, spec, Format(shape, options.kv_dtype), memory)
    if spec.scratch and shape[0] <= TILE and options.activation_memory == "l1":
        memory = "l1"
    dtype = "float32" if spec.dtype == "float16" else spec.dtype
    return Rows(chip, spec, Format((1, 1, shape[0], math.prod(shape[1:])), dtype), memory)
