"""What a product does with its sums, in place of the kernels that follow it. See `kernels/epilogue.cuh`."""

import enum

import attrs

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.layouts import round_up
from tokenplane_cuda.planning.arguments import activation_code, ints, matrix, pages, pointer, real

_DIVISOR_BYTES = 128


class Role(enum.IntEnum):
    PLAIN = 0
    GATE = 1
    RESIDUAL = 2
    QUERIES = 3
    KEYS = 4
    VALUES = 5


@attrs.frozen(kw_only=True)
class FoldedNorm:
    """A norm that is shared between the products before and after it, as `kernels/folded_norm.cuh` describes."""

    norm: kernels.RmsNorm
    weighted: tp.Buffer
    """The first product leaves the norm's input times its weight here, and the second takes that as its input."""
    partial_sums: int
    """Of squares, for each row."""
    address: int
    """In the workspace: the divisor of the weights, and then the partial sums."""

    @property
    def pitch(self) -> int:
        return round_up(self.partial_sums, 4)

    @property
    def workspace_bytes(self) -> int:
        return round_up(_DIVISOR_BYTES + 4 * self.pitch * self.weighted.shape[0], 128)

    def pack(self, *, follows_the_product: bool) -> bytes:
        written = matrix(self.norm.weight) + matrix(self.weighted) if follows_the_product else 2 * matrix(None)
        sums = pointer(self.address + _DIVISOR_BYTES) + pointer(self.address)
        return written + sums + ints(self.partial_sums, self.pitch, self.weighted.shape[1]) + real(self.norm.eps)


@attrs.frozen(kw_only=True)
class Epilogue:
    """The kernels that a product takes on. It has at most one of `gate`, `rope` and `add`."""

    norm: FoldedNorm | None = None
    """With `add`, the norm of that sum. Otherwise the norm that made the product's input."""
    gate: kernels.GatedActivation | None = None
    """The product's projections are then the gate and up, in that order."""
    rope: kernels.RopeKVWrite | None = None
    """It rotates whole heads, whose size is a power of two. Every projection's outputs are a multiple of that."""
    add: kernels.Add | None = None
    """The product then has one projection."""

    def role_of(self, part: kernels.Linear) -> Role:
        if self.rope:
            write = self.rope.write
            roles = {self.rope.queries.x: Role.QUERIES, write.keys: Role.KEYS, write.values: Role.VALUES}
            return roles.get(part.out, Role.PLAIN)
        if self.gate:
            return Role.GATE
        return Role.RESIDUAL if self.add else Role.PLAIN

    def target_of(self, part: kernels.Linear) -> tp.Buffer:
        """The buffer that the launch writes in place of the projection's own output."""
        if self.gate:
            return self.gate.multiply.out
        return self.add.out if self.add else part.out

    def distance(self, run: int) -> int:
        """The outputs from a low run to its high run, for runs of that length."""
        return self.rope.keys.head_size // 2 if self.rope else run

    def pack(self, first: kernels.Linear) -> bytes:
        """The fields of `Projections` from `norm` to `function`. `first` is the first of the projections."""
        norm = self.norm.pack(follows_the_product=self.add is not None) if self.norm else bytes(64)
        function = activation_code(self.gate.activation.function if self.gate else None)
        return norm + matrix(self.residual(first)) + self._rotation() + function

    def residual(self, part: kernels.Linear) -> tp.Buffer | None:
        """What is added to the projection's sums."""
        if self.add is None:
            return None
        return self.add.y if self.add.x is part.out else self.add.x

    def _rotation(self) -> bytes:
        if self.rope is None:
            return 2 * matrix(None) + pointer(None) + pages(None) + ints(0)
        keys, write = self.rope.keys, self.rope.write
        is_prefill = write.batch.use is tp.PageTableUse.PREFILL_WRITE
        return matrix(keys.cos) + matrix(keys.sin) + pointer(keys.positions) + pages(write) + ints(is_prefill)
