"""What a `Device` hands out besides buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs
import pluggy

from tokenplane.buffers import Buffer
from tokenplane.kernels import Kernel
from tokenplane.l2 import L2Grant, L2Policy

if TYPE_CHECKING:
    from tokenplane.device import Device


@attrs.define(eq=False)
class Event:
    """The end of a copy, to pass to `Device.wait` or `Device.is_done`."""

    device: Device
    handle: Any
    """True for a copy that was in order with the launches."""
    hooks: pluggy.HookRelay
    """Of the plugins that were shown the copy."""


@attrs.define(eq=False)
class ActivePolicy:
    policy: L2Policy
    grant: L2Grant
    hooks: pluggy.HookRelay
    """Of the plugins that were shown the policy."""


@attrs.frozen(eq=False)
class Launch:
    """A supported kernel or a fallback, and who runs it."""

    kernel: Kernel
    by: str
    """"backend", "extension" or "fallback"."""
    hook: pluggy.HookCaller
    """`launch` or `launch_fallback`, of the plugins that know the kernel."""


@attrs.frozen(eq=False)
class Recording:
    """What `capture_trace` returned for a step."""

    record: Any
    hooks: pluggy.HookRelay
    """Of the plugins that were shown the step."""
    replay: Callable[..., Any]
    """Their `replay_trace`."""


@attrs.define(eq=False)
class Trace:
    """A captured step. It is released on leaving a `with` block, with a buffer that it uses, or with an
    L2 policy that it was captured under."""

    device: Device
    kernels: tuple[Kernel, ...]
    buffers: frozenset[Buffer]
    policies: tuple[ActivePolicy, ...]
    segments: list[Recording | Launch] = attrs.Factory(list)
    """The backend's records, with a `Launch` between two for each kernel that runs elsewhere."""
    released: bool = False

    def __enter__(self) -> Trace:
        return self

    def __exit__(self, *_: object) -> None:
        self.device.release(self)
