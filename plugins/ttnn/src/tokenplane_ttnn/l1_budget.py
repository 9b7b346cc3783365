"""L2 policies. These chips have no cache to steer: their counterpart is to place a whole tensor in L1."""

from contextlib import ExitStack, suppress

from tokenplane import Buffer, InvalidInputError, L2Grant, L2Policy, L2State, OutOfMemoryError, Purpose
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.sdk import translated
from tokenplane_ttnn.storage import Matrix, Mirrored, Resident


class L1Budget:
    def __init__(self, chip: Chip) -> None:
        total, capacity_bytes = chip.memory_info("l1").total, chip.policy_l1_bytes
        if capacity_bytes > total // 2:
            raise InvalidInputError(
                f"l1_bytes {capacity_bytes} leaves the kernels of {chip.name} too little: use {total // 2} or less"
            )
        self._chip = chip
        self._capacity = capacity_bytes
        self._placed: dict[Buffer, int] = {}
        self._grants = [L2Grant()]

    def apply(self, policy: L2Policy) -> L2Grant:
        """All of a buffer or nothing. A grant's handle is the buffer that it moved, if it moved one."""
        buffer, grant = policy.buffer, L2Grant()
        asked = policy.nbytes if policy.set_aside_bytes is None else policy.set_aside_bytes
        if policy.hit_ratio and min(asked, policy.nbytes) >= buffer.spec.nbytes:
            was_placed = buffer in self._placed
            if not was_placed:
                with suppress(OutOfMemoryError):
                    self._place(buffer)
            if buffer in self._placed:
                size = self._placed[buffer]
                grant = L2Grant(
                    window_bytes=policy.nbytes,
                    set_aside_bytes=size,
                    hit_ratio=min(1.0, size / policy.nbytes) if policy.hit_ratio == "auto" else policy.hit_ratio,
                    handle=None if was_placed else buffer,
                )
        self._grants.append(grant)
        return grant

    def restore(self) -> None:
        if buffer := self._grants.pop().handle:
            del self._placed[buffer]
            with translated(f"moving {buffer} out of L1"):
                buffer.handle.leave_l1()

    def state(self) -> L2State:
        grant = self._grants[-1]
        return L2State(
            capacity_bytes=self._capacity,
            set_aside_bytes=sum(self._placed.values()),
            window_bytes=grant.window_bytes,
            hit_ratio=grant.hit_ratio,
        )

    def _place(self, buffer: Buffer) -> None:
        format, room = _format_in_l1(buffer), self._capacity - sum(self._placed.values())
        if format is None or buffer.spec.nbytes > room:
            return
        with translated(f"{buffer} in L1"), ExitStack() as guard:
            # An op that updates scratch returns a new tensor while the old one is alive.
            size = self._footprint(format) * (2 if buffer.spec.scratch else 1)
            if size <= room:
                guard.callback(buffer.handle.leave_l1)
                buffer.handle.enter_l1()
                guard.pop_all()
                self._placed[buffer] = size

    def _footprint(self, format: Format) -> int:
        """Measured, since a tensor takes the same range in every bank, however few of them it fills."""
        before = self._chip.memory_info("l1").free
        trial = self._chip.temporary(format, "l1")
        size = before - self._chip.memory_info("l1").free
        del trial
        return size


def _format_in_l1(buffer: Buffer) -> Format | None:
    """None for what cannot move. Attention reads a cache from DRAM only."""
    spec = buffer.spec
    if spec.memory != "device" or spec.purpose is Purpose.PAGED_KV or spec.shard_axis is not None:
        return None
    if isinstance(buffer.handle, Matrix) and buffer.handle.joint is not None:  # It has no tensor of its own.
        return None
    if isinstance(buffer.handle, Mirrored):
        is_page_table = spec.bounds is not None and len(spec.shape) == 2
        return Format(spec.shape, "int32", tiled=False) if is_page_table else None
    return buffer.handle.format if isinstance(buffer.handle, Resident) else None
