"""Finding leaks, and running a device out of memory without harming its host."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import attrs

import tokenplane as tp
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.rules import expect, needs

MIB = 1 << 20
_SMALL_DEVICE = 64 * MIB
_HOST_BUDGET = 2048 * MIB


def spec_of(size: int, rig: Rig) -> tp.BufferSpec:
    """Activations of about `size` bytes, in whole tiles where they are that large."""
    dtype = rig.precision.activation_dtype
    elements = max(1, size // tp.DTYPES[dtype].itemsize)
    width = min(elements, 4096)
    return tp.BufferSpec(shape=(elements // width, width), dtype=dtype)


def needs_memory_info(rig: Rig) -> None:
    needs(rig.device.reports_memory, "it has no memory_info hook")


def bytes_taken(rig: Rig, spec: tp.BufferSpec) -> int:
    """By how much the free memory falls when such a buffer is allocated. It is freed after the test."""
    needs_memory_info(rig)
    before = rig.device.memory_info().free
    rig.allocate(spec)
    return before - rig.device.memory_info().free


def expect_declared_size(rig: Rig, spec: tp.BufferSpec, rule: str) -> None:
    """A buffer may take an eighth more than `stored_bytes`, for its padding."""
    taken, declared = bytes_taken(rig, spec), rig.capabilities.stored_bytes(spec)
    expect(8 * taken <= 9 * declared, rule, f"{spec} took {taken:,} bytes, for {declared:,}")


def expect_no_leak(rig: Rig, cycle: Callable[[], object], rule: str) -> None:
    """A leak lowers the free memory in every round. Caches fill once, and other programs come and go."""
    needs_memory_info(rig)
    free = []
    for _ in range(5):
        cycle()
        rig.device.wait()
        free.append(rig.device.memory_info().free)
    expect(any(after >= before for before, after in pairwise(free)), rule, f"free bytes after each round: {free}")


def expect_launches_keep_nothing(rig: Rig, step: Sequence[tp.kernels.Kernel]) -> None:
    for kernel in step:
        expect_no_leak(rig, partial(rig.device.launch, kernel), f"a launch of {type(kernel).__name__} keeps no memory")


def shrink(rig: Rig) -> None:
    """Reopen the device with little memory, if it has the conventional option for that."""
    if "memory_bytes" in attrs.fields_dict(rig.claim.plugin.Options):
        rig.claim.reopen(memory_bytes=_SMALL_DEVICE)


def exhaust(rig: Rig, smallest: int) -> list[tp.Buffer]:
    """Allocate, in ever smaller pieces, until even `smallest` bytes are refused."""
    needs_memory_info(rig)
    total, host = rig.device.memory_info().total, tp.host_memory_available()
    held: list[tp.Buffer] = []
    size, taken = min(total // 8, 512 * MIB, rig.capabilities.max_buffer_bytes or total), 0
    while size >= smallest:
        try:
            held.append(rig.allocate(spec_of(size, rig)))
        except tp.OutOfMemoryError:
            size //= 4
            continue
        taken += held[-1].spec.nbytes
        expect(taken <= total, "allocations end in OutOfMemoryError", f"{taken:,} bytes were granted, of {total:,}")
        needs(
            host - tp.host_memory_available() < min(_HOST_BUDGET, host // 2),
            "filling this device would fill the host: give it an option memory_bytes",
        )
    return held
