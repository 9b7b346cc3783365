"""Folds the norms, rotations, gates and residual adds of a traced step into the launches of their neighbours.

A Llama-like layer then takes five launches: q/k/v, attention, the output projection, gate/up and down. A folded launch
skips the buffers between its kernels, so they must not be needed later. Its blocks also write while others still read,
so it may not write its own input.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import attrs

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div
from tokenplane_cuda.planning import linear, rope
from tokenplane_cuda.planning.epilogues import Epilogue, FoldedNorm
from tokenplane_cuda.planning.products import Inputs
from tokenplane_cuda.planning.site import Site

Kind = TypeVar("Kind", bound=kernels.Kernel)


class Folded(NamedTuple):
    """Some neighbouring kernels of a step, and the launches that take their place."""

    kernels: Sequence[kernels.Kernel]
    calls: list[Call]
    also_read: tuple[tp.Buffer, ...] = ()
    """Buffers that the launches read, and the kernels do not name."""

    @property
    def buffers(self) -> list[tp.Buffer]:
        return [*self.also_read, *(buffer for kernel in self.kernels for buffer in kernel.buffers)]

    @property
    def writes(self) -> list[tp.Buffer]:
        return [buffer for kernel in self.kernels for buffer in kernel.writes]


class _Step:
    """A step's kernels by their index, and which buffers are live between them."""

    def __init__(self, step: tp.Step) -> None:
        self.kernels = step.kernels
        self._kept = frozenset((*step.inputs, *step.outputs))  # The next replay reads the inputs again.
        self._users: defaultdict[tp.Buffer, list[int]] = defaultdict(list)
        for index, kernel in enumerate(step.kernels):
            for buffer in kernel.buffers:
                self._users[buffer].append(index)

    def at(self, index: int, kind: type[Kind]) -> Kind | None:
        """The kernel there, if it is of exactly that class."""
        kernel = self.kernels[index] if index < len(self.kernels) else None
        return kernel if isinstance(kernel, kind) and type(kernel) is kind else None

    def projections(self, index: int) -> tuple[kernels.Linear, ...]:
        """Those of the kernel there, if it is a product that can have an epilogue."""
        parts: tuple[kernels.Linear, ...] = ()
        if one := self.at(index, kernels.Linear):
            parts = (one,)
        elif several := self.at(index, kernels.MultiLinear):
            parts = several.linears
        return parts if all(map(linear.is_direct, parts)) else ()

    def is_live_after(self, index: int, buffer: tp.Buffer) -> bool:
        """Whether anything reads what the buffer holds once that kernel has run."""
        users = self._users[buffer]
        later = bisect_right(users, index)
        return buffer in (self.kernels[users[later]].reads if later < len(users) else self._kept)


def fold(traced: tp.Step, site: Site) -> Iterator[kernels.Kernel | Folded]:
    """The step in order: each kernel that keeps its own launches, and each run of those that share some."""
    step, index = _Step(traced), 0
    norm: FoldedNorm | None = None  # One that the last product began, and the next must finish.
    while index < len(step.kernels):
        if parts := step.projections(index):
            x = norm.weighted if norm else parts[0].x
            epilogue = _gate(step, index, x) or _rope(step, index, x)
            if norm:
                epilogue = attrs.evolve(epilogue or Epilogue(), norm=norm)
            epilogue = epilogue or _residual(step, index, site)
            folded = _product(step, index, x, epilogue, site) if epilogue else None
            norm = epilogue.norm if epilogue and epilogue.add else None
        else:
            folded = _head_norms(step, index)
        yield folded or step.kernels[index]
        index += len(folded.kernels) if folded else 1


def _product(step: _Step, index: int, x: tp.Buffer, epilogue: Epilogue, site: Site) -> Folded:
    parts = step.projections(index)
    if epilogue.gate and epilogue.gate.activation.x is not parts[0].out:
        parts = parts[::-1]
    rest = site.after(epilogue.norm.workspace_bytes) if epilogue.norm else site
    calls = linear.direct_products(Inputs.of(x, parts[0].live), parts, epilogue, rest)
    count = 2 if epilogue.gate or epilogue.rope or epilogue.add else 1
    return Folded(step.kernels[index : index + count], calls, also_read=(x,))


def _gate(step: _Step, index: int, x: tp.Buffer) -> Epilogue | None:
    parts, gate = step.projections(index), step.at(index + 1, kernels.GatedActivation)
    if gate is None:
        return None
    operands, out = {gate.activation.x, gate.multiply.y}, gate.multiply.out
    if len(parts) != 2 or operands != {part.out for part in parts} or gate.multiply.live is not parts[0].live:
        return None
    if out is x or any(step.is_live_after(index + 1, operand) for operand in operands - {out}):
        return None
    share_a_launch = len({linear.decoder_for(part.weight, x.dtype) for part in parts}) == 1
    return Epilogue(gate=gate) if share_a_launch and _have_dtype(x.dtype, out, *operands) else None


def _rope(step: _Step, index: int, x: tp.Buffer) -> Epilogue | None:
    parts, fused = step.projections(index), step.at(index + 1, kernels.RopeKVWrite)
    if fused is None or fused.write.key_cache.dtype == "int8":  # A scale needs a whole head in one warp.
        return None
    rotation, write, outs = fused.keys, fused.write, {part.out for part in parts}
    operands = {fused.queries.x, write.keys, write.values}
    if not operands <= outs or outs & {rotation.cos, rotation.sin} or rotation.live is not parts[0].live:
        return None
    if step.is_live_after(index + 1, write.keys) or step.is_live_after(index + 1, write.values):
        return None
    size, half = rotation.head_size, rotation.cos.shape[1]
    is_whole_runs = size == 2 * half and half.bit_count() == 1 and half >= linear.run_outputs(x.shape[0])
    fits = is_whole_runs and all(out.shape[1] % size == 0 for out in outs) and _have_dtype(x.dtype, *operands)
    return Epilogue(rope=fused) if fits else None


def _residual(step: _Step, index: int, site: Site) -> Epilogue | None:
    """An AddRmsNorm is folded whole or not at all, since folding only its add would save no launch."""
    (part, *others), with_norm = step.projections(index), step.at(index + 1, kernels.AddRmsNorm)
    add = with_norm.add if with_norm else step.at(index + 1, kernels.Add)
    if others or add is None or (add.x is part.out) == (add.y is part.out) or add.live is not part.live:
        return None
    if add.out is part.x or not _have_dtype(part.x.dtype, add.x, add.y, add.out):
        return None
    if add.out is not part.out and step.is_live_after(index + 1, part.out):
        return None
    if with_norm is None:
        return Epilogue(add=add)
    norm = _folded_norm(step, index, with_norm, site)
    return Epilogue(add=add, norm=norm) if norm else None


def _folded_norm(step: _Step, index: int, fused: kernels.AddRmsNorm, site: Site) -> FoldedNorm | None:
    """For the kernel that follows the product at `index`, if its result only goes to the product after it."""
    (before,), after, add, norm = step.projections(index), step.projections(index + 2), fused.add, fused.norm
    count, width = norm.out.shape
    if not after or after[0].x is not norm.out or after[0].live is not norm.live:
        return None
    if step.is_live_after(index + 2, norm.out) or width % 8 or norm.out.dtype != add.out.dtype:
        return None

    # The norm's own output is often the first product's input. The add's operands have its shape, and may be free.
    free = [norm.out, *(operand for operand in (add.x, add.y) if not step.is_live_after(index + 1, operand))]
    taken = {before.x, add.out, *(part.out for part in after)}
    weighted = next((buffer for buffer in free if buffer not in taken), None)
    if weighted is None:
        return None
    partial_sums = ceil_div(width, 2 * linear.run_outputs(count))
    folded = FoldedNorm(norm=norm, weighted=weighted, partial_sums=partial_sums, address=site.parts_address)
    return folded if folded.workspace_bytes <= site.part_bytes else None


def _head_norms(step: _Step, index: int) -> Folded | None:
    """The norms of each query and key head, in place, join the rotation that follows them."""
    first, second = step.at(index, kernels.RmsNorm), step.at(index + 1, kernels.RmsNorm)
    fused = step.at(index + 2, kernels.RopeKVWrite)
    if not (first and second and fused):
        return None
    norm_of = {norm.x: norm for norm in (first, second) if rope.can_take_on(norm, fused)}
    if norm_of.keys() != {fused.queries.x, fused.keys.x}:
        return None
    call = rope.norm_rope_and_write(fused, norm_of[fused.queries.x], norm_of[fused.keys.x])
    return Folded((first, second, fused), [call])


def _have_dtype(dtype: str, *buffers: tp.Buffer) -> bool:
    return all(buffer.dtype == dtype for buffer in buffers)
