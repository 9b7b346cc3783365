"""The backend for Tenstorrent Wormhole and Blackhole, on ttnn."""

from tokenplane_ttnn.backend import TtnnBackend

__all__ = ["TtnnBackend"]
