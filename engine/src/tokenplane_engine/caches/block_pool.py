"""Tracks who holds each block of a cache, and which blocks can serve a later prefix."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable


def block_key(parent: bytes, tokens: list[int]) -> bytes:
    """Name a full block by all the tokens up to its end. With SHA-256, no one can make two prefixes collide."""
    return hashlib.sha256(parent + array("q", tokens).tobytes()).digest()


def root_key(namespace: str) -> bytes:
    """Return the parent of a sequence's first block."""
    return hashlib.sha256(b"root" + namespace.encode(errors="surrogatepass")).digest()


class BlockPool:
    """Hands out block numbers, and keeps the full blocks that were released for as long as it has room.

    A block is in exactly one state: untouched, free, idle (released, but still found by its key), or held.
    """

    def __init__(self, size: int, max_idle: int | None = None) -> None:
        """Past `max_idle` idle blocks, the oldest is reused before an untouched one, which would cost memory."""
        self.size = size
        self._max_idle = size if max_idle is None else max_idle
        self._touched = 0  # Blocks from this one on have never been handed out.
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._holders: dict[int, int] = {}
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """Return the blocks of the longest run of `keys` that is cached. They are not held until they are claimed."""
        blocks = []
        for key in keys:
            if key not in self._by_key:
                break
            blocks.append(self._by_key[key])
        return blocks

    def has(self, key: bytes) -> bool:
        return key in self._by_key

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def can_claim(self, shared: list[int], count: int, released: Collection[int] = ()) -> bool:
        """Whether `claim` would succeed, once each of the `released` blocks has lost one holder for each mention."""
        freed = set()
        if released:
            freed = {block for block, times in Counter(released).items() if times == self._holders[block]}
        revived = sum(block in self._idle or block in freed for block in shared)
        return count + revived <= self.available + len(freed)

    def claim(self, shared: list[int], count: int) -> list[int] | None:
        """Hold the `shared` blocks and `count` new ones, or nothing."""
        if not self.can_claim(shared, count):
            return None
        for block in shared:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        return shared + [self._take() for _ in range(count)]

    def publish(self, block: int, key: bytes) -> None:
        """Offer a held block, now full, to later prefixes."""
        if key not in self._by_key:
            self._by_key[key], self._key_of[block] = block, key

    def forget(self, block: int) -> None:
        """Stop offering a block that is held."""
        if block in self._key_of:
            del self._by_key[self._key_of.pop(block)]

    def discard(self, key: bytes) -> None:
        """Stop offering the block that has `key`, if there is one. If it is idle, it becomes free."""
        if (block := self._by_key.get(key)) is None:
            return
        self.forget(block)
        if block in self._idle:
            del self._idle[block]
            self._free.append(block)

    def release(self, blocks: list[int]) -> list[int]:
        """Let go of a sequence's blocks, and return those that no one holds now."""
        unheld = []
        for block in reversed(blocks):  # The last block is evicted first: it is useless without the others.
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                unheld.append(block)
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._free.append(block)
        return unheld

    def release_unwanted(self, block: int, *, keep: bool) -> None:
        """Let go of a block that is unlikely to be hit. If it is kept at all, it is the first to be reused."""
        if not self.release([block]) or block not in self._idle:
            return
        if keep:
            self._idle.move_to_end(block, last=False)
        else:
            self.discard(self._key_of[block])

    def _take(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self._touched < self.size and len(self._idle) <= self._max_idle:
            block = self._touched
            self._touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            self.forget(block)
        self._holders[block] = 1
        return block
