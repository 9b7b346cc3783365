"""Defines the interface through which the engine and the scheduler use the adapter cache."""

from typing import Any, NamedTuple, TypeAlias

from tokenplane import LoraCacheConfig

Adapter: TypeAlias = Any
"""An adapter is opaque to the scheduler, which only passes it to the cache."""

NO_ADAPTER = -1
"""The row of a sequence that runs the base model."""


class AdapterCounts(NamedTuple):
    """The adapter cache's counters, for the engine's statistics."""

    adapter_loads: int = 0
    adapter_evictions: int = 0
    total_adapter_pages: int = 0
    free_adapter_pages: int = 0


class Adapters:
    """The adapter cache's interface. This base class implements it for an engine that takes no adapters.

    A request `hold`s its adapter on the host from start to end, and a running sequence `acquire`s it on the device.
    The adapter None is the base model, which is always there.
    """

    tiers: tuple[LoraCacheConfig, ...] = ()

    def hold(self, adapter: Adapter | None) -> bool:
        """Pin an adapter on the host. Return False if it is still loading: `finish_loads` will report it."""
        return True

    def let_go(self, adapter: Adapter | None) -> None:
        """Undo a `hold`."""

    def finish_loads(self) -> dict[Adapter, Exception | None]:
        """Store the adapters whose files have been read. Return them, each with its error if it failed."""
        return {}

    def acquire(self, adapter: Adapter | None) -> int | None:
        """Pin a held adapter on the device and return its row, or return None while it waits for pages or a copy."""
        return NO_ADAPTER

    def release(self, adapter: Adapter | None) -> None:
        """Undo an `acquire`."""

    def wait(self) -> None:
        """Wait briefly for an adapter to arrive. The engine calls this when it has nothing to run."""

    def counts(self) -> AdapterCounts:
        """Return the current counters."""
        return AdapterCounts()

    def close(self) -> None:
        """Stop reading files."""
