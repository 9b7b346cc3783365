"""Keeps what the tower made of recent pictures, since a chat sends each of its pictures again in every turn."""

import threading
from collections import OrderedDict

from tokenplane import Array
from tokenplane_engine.pictures.picture import Picture

CACHE_BYTES = 512 << 20
_MAX_ENTRIES = 4096


class FeatureCache:
    """Drops the picture that was used longest ago. Any thread may use it.

    A hit is quick, which would tell one caller what another has sent. So each `cache_salt` has entries of its own.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._nbytes = 0
        self._entries: OrderedDict[tuple[object, ...], Array] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, salt: str, picture: Picture) -> Array | None:
        key = (salt, picture.identity)
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, salt: str, picture: Picture, features: Array) -> None:
        key = (salt, picture.identity)
        with self._lock:
            if key in self._entries or features.nbytes > self._max_bytes:
                return
            self._entries[key] = features
            self._nbytes += features.nbytes
            while self._nbytes > self._max_bytes or len(self._entries) > _MAX_ENTRIES:
                _, dropped = self._entries.popitem(last=False)
                self._nbytes -= dropped.nbytes
