"""What the engine and the scheduler ask of the adapter cache, with the answers of an engine that has none."""

from typing import Any, NamedTuple, TypeAlias

from tokenplane import LoraCacheConfig

Adapter: TypeAlias = Any
"""The scheduler only hands an adapter back to the cache that made it."""

NO_ADAPTER = -1
"""The row of a sequence that runs the base model."""


class AdapterCounts(NamedTuple):
    adapter_loads: int = 0
    adapter_evictions: int = 0
    total_adapter_pages: int = 0
    free_adapter_pages: int = 0


class Adapters:
    """A request `hold`s its adapter on the host from start to end, and a running sequence `acquire`s it on the device.

    The adapter None is the base model, which is always there.
    """

    tiers: tuple[LoraCacheConfig, ...] = ()

    def hold(self, adapter: Adapter | None) -> bool:
        """Pin an adapter on the host. False if it is not there yet: `finish_loads` will name it."""
        return True

    def let_go(self, adapter: Adapter | None) -> None:
        """Undo a `hold`."""

    def finish_loads(self) -> dict[Adapter, Exception | None]:
        """Store the adapters whose files have been read. Returns them, each with its error if it failed."""
        return {}

    def acquire(self, adapter: Adapter | None) -> int | None:
        """Pin a held adapter on the device and return its row, or return None while it waits for pages or a copy."""
        return NO_ADAPTER

    def release(self, adapter: Adapter | None) -> None:
        """Undo an `acquire`."""

    def wait(self) -> None:
        """For an engine with nothing to run: block briefly, until an adapter may have arrived."""

    def counts(self) -> AdapterCounts:
        return AdapterCounts()

    def close(self) -> None:
        """Stop reading files."""
