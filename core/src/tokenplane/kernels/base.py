"""What all kernels share: naming their buffers, and checking them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, ClassVar, NoReturn, TypeVar

import attrs

from tokenplane.buffers import CACHES, FLOAT_DTYPES, READ_ONLY, Buffer, Purpose
from tokenplane.errors import InvalidInputError

Value = TypeVar("Value")

_FIELD_NAMES: dict[type, tuple[str, ...]] = {}


@attrs.frozen(kw_only=True)
class Kernel:
    """The base of the catalogue."""

    label: str = attrs.field(default="", eq=False)
    """Where in the model it is, for profiles and errors."""

    _written: ClassVar[tuple[str, ...]] = ("out",)
    """The fields that it writes. It reads all others."""
    _partly_written: ClassVar[tuple[str, ...]] = ()
    """Those of them whose earlier contents matter. A cache need not be listed."""
    _keeps_bounds: ClassVar[bool] = False
    """Whether it checks what it writes against the buffer's bounds."""
    _in_place: ClassVar[tuple[str, ...]] = ()
    """The fields that `out` may alias."""

    def __attrs_post_init__(self) -> None:
        self._check()
        if self.decompose() is not None:
            return
        for buffer in self.writes:
            if buffer.spec.purpose in READ_ONLY or (buffer.spec.bounds is not None and not self._keeps_bounds):
                self._refuse(f"cannot write {buffer}: it is a weight, a constant or a bounded index")
            for name, other in named_buffers(self):
                if other is buffer and name not in self._written + self._in_place:
                    self._refuse(f"cannot write {buffer} while it reads it as {name}")
        if len(set(self.writes)) < len(self.writes):
            self._refuse("needs a buffer of its own for each output")

    def decompose(self) -> tuple[Kernel, ...] | None:
        """The basic kernels that a fused one equals, in order. None for a basic kernel."""
        return None

    @property
    def feature(self) -> str:
        """The feature set that this value belongs to."""
        formats = [buffer.spec.quantization for buffer in self.reads if buffer.spec.quantization]
        return formats[0].feature if formats else "dense"

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        """The buffers that it changes."""
        if parts := self.decompose():
            return tuple(dict.fromkeys(buffer for part in parts for buffer in part.writes))
        return tuple(buffer for name, buffer in named_buffers(self) if name in self._written)

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        """The buffers whose earlier contents matter. That includes a cache, which is only partly written."""
        if parts := self.decompose():
            found: list[Buffer] = []
            written: set[Buffer] = set()
            for part in parts:
                found += (buffer for buffer in part.reads if buffer not in written)
                written.update(part.writes)
            return tuple(dict.fromkeys(found))
        return tuple(
            dict.fromkeys(
                buffer
                for name, buffer in named_buffers(self)
                if name not in self._written or name in self._partly_written or buffer.spec.purpose in CACHES
            )
        )

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """All the buffers that it reads or writes, each once."""
        return tuple(dict.fromkeys(self.reads + self.writes))

    def with_buffers(self: Value, replace: Callable[[Buffer], Buffer]) -> Value:
        """The same kernel over other buffers."""
        return _replaced(self, replace)  # type: ignore[no-any-return]

    def _check(self) -> None:
        """Refuse shapes and dtypes that do not fit together."""

    def _refuse(self, reason: str) -> NoReturn:
        raise InvalidInputError(f"{type(self).__name__} {self.label}".rstrip() + f" {reason}")

    def _expect(
        self,
        name: str,
        buffer: Buffer,
        *shape: int | None,
        dtypes: tuple[str, ...] = FLOAT_DTYPES,
        purposes: tuple[Purpose, ...] = (Purpose.ACTIVATION, Purpose.INPUT, Purpose.CONSTANT),
    ) -> tuple[int, ...]:
        """Check one buffer, where None stands for any size, and return its shape."""
        if not isinstance(buffer, Buffer):
            self._refuse(f"needs a buffer as {name}, not {buffer!r}")
        spec = buffer.spec
        if spec.purpose not in purposes:
            self._refuse(f"needs {name} to be for {' or '.join(p.value for p in purposes)}, not {spec.purpose.value}")
        if (
            spec.dtype not in dtypes
            or len(spec.shape) != len(shape)
            or any(want is not None and want != have for want, have in zip(shape, spec.shape, strict=True))
        ):
            sizes = ", ".join("any" if size is None else str(size) for size in shape)
            self._refuse(f"needs {name} to be {' or '.join(dtypes)} [{sizes}], not {buffer}")
        return spec.shape

    def _expect_orders(self, name: str, matrix: Buffer, *allowed: int) -> None:
        format = matrix.spec.quantization
        if format is not None and format.column_orders not in allowed:
            choices = " or ".join(map(str, sorted(set(allowed))))
            self._refuse(f"needs the column_orders of {name} to be {choices}, not {format.column_orders}")

    def _expect_indices(self, name: str, buffer: Buffer, within: range, *shape: int | None) -> tuple[int, ...]:
        """As `_expect`, for a buffer whose declared bounds must prove that its values are `within`."""
        found = self._expect(name, buffer, *shape, dtypes=("int32",))
        bounds = buffer.spec.bounds
        if bounds is None or bounds.start < within.start or bounds.stop > within.stop:
            self._refuse(f"needs {name} to have bounds within {within}, not {bounds}")
        return found


@attrs.frozen(kw_only=True)
class RowKernel(Kernel):
    """A kernel whose output rows do not depend on each other."""

    out: Buffer
    """The result, with one row for each row of the step."""
    live: Buffer | None = None
    """int32 [1]: rows from this one on are padding. They may hold anything, NaN too, their rows of the
    outputs are undefined afterwards, and a backend may skip them. None: every row is live."""

    def _expect_rows(self, rows: int, width: int) -> None:
        self._expect("out", self.out, rows, width)
        self._expect_live(rows)

    def _expect_live(self, rows: int) -> None:
        if self.live is not None:
            self._expect_indices("live", self.live, range(rows + 1), 1)


def named_buffers(value: Any) -> Iterator[tuple[str, Buffer]]:
    """Each buffer in a basic kernel or in one of its values, with the name of its field."""
    for name in _field_names(type(value)):
        member = getattr(value, name)
        if isinstance(member, Buffer):
            yield name, member
        elif isinstance(member, tuple):
            yield from ((name, buffer) for buffer in member if isinstance(buffer, Buffer))
        elif _field_names(type(member)):
            yield from named_buffers(member)


def _field_names(kind: Any) -> tuple[str, ...]:
    """The fields of an attrs class. Any other class has none."""
    if kind not in _FIELD_NAMES:
        _FIELD_NAMES[kind] = tuple(field.name for field in attrs.fields(kind)) if attrs.has(kind) else ()
    return _FIELD_NAMES[kind]


def _replaced(value: Any, replace: Callable[[Buffer], Buffer]) -> Any:
    if isinstance(value, Buffer):
        return replace(value)
    if isinstance(value, tuple):
        return tuple(_replaced(member, replace) for member in value)
    if attrs.has(type(value)):
        fields = attrs.fields(type(value))
        return type(value)(**{field.name: _replaced(getattr(value, field.name), replace) for field in fields})
    return value
