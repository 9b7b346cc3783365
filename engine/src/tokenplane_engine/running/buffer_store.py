"""The buffers that steps share: one for each name and shape, made when it is first needed."""

from typing import Any

from tokenplane import Array, Buffer, BufferSpec, Device, Purpose, kernels


class BufferStore:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._made: dict[tuple[Any, ...], Buffer] = {}
        self._contents: dict[Buffer, Any] = {}  # What each input was last written from.

    def get(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: str,
        purpose: Purpose,
        *,
        scratch: bool = False,
        bounds: range | None = None,
        shard_axis: int | None = None,
    ) -> Buffer:
        key = (name, shape, bounds, shard_axis)
        if key not in self._made:
            spec = BufferSpec(
                name=name,
                shape=shape,
                dtype=dtype,
                purpose=purpose,
                scratch=scratch,
                bounds=bounds,
                shard_axis=shard_axis,
            )
            self._made[key] = self._device.allocate(spec)
        return self._made[key]

    def forget(self, *buffers: Buffer) -> None:
        """Assume nothing about what these inputs hold, since a kernel will change them."""
        for buffer in buffers:
            self._contents.pop(buffer, None)

    def free(self) -> None:
        """Free every buffer."""
        while self._made:
            self._device.free(self._made.popitem()[1])
        self._contents.clear()

    def activation(
        self, name: str, rows: int, width: int, *, persistent: bool = False, sharded: bool = False
    ) -> Buffer:
        dtype = self._device.capabilities.activation_dtype
        shard_axis = 1 if sharded else None
        return self.get(name, (rows, width), dtype, Purpose.ACTIVATION, scratch=not persistent, shard_axis=shard_axis)

    def indices(self, name: str, bounds: range, *shape: int) -> Buffer:
        return self.get(name, shape, "int32", Purpose.INPUT, bounds=bounds)

    def row_numbers(self, rows: int) -> Buffer:
        buffer = self.indices("row_numbers", range(rows), rows)
        self.put(buffer, list(range(rows)))
        return buffer

    def top_k(self, logits: Buffer, count: int, live: Buffer, prefix: str = "") -> kernels.TopK:
        """Make the kernel that finds each row's `count` likeliest tokens, with its buffers."""
        rows, vocabulary = logits.shape
        size = (rows, min(count, vocabulary))
        return kernels.TopK(
            x=logits,
            temperatures=self.get("temperatures", (rows,), "float32", Purpose.INPUT),
            out=self.get(f"{prefix}candidates", size, "int32", Purpose.ACTIVATION),
            probabilities=self.get(f"{prefix}probabilities", size, "float32", Purpose.ACTIVATION),
            live=live,
            label="top_k",
        )

    def put(self, buffer: Buffer, values: list[Any], padding: Any = 0, *, data: Array | None = None) -> None:
        """Write `values`, padded to the buffer's length, unless it holds them already.

        If a kernel will then change some of them, `values` only names the result, and `data` is written.
        """
        if len(values) < buffer.shape[0]:
            values = values + [padding] * (buffer.shape[0] - len(values))
        if self._contents.get(buffer) != values:
            self._contents[buffer] = None  # In case the write fails.
            self._device.write(buffer, values if data is None else data)
            self._contents[buffer] = values
