"""Who holds each page of the KV cache, and which pages can serve a later prefix."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable


def page_key(parent: bytes, tokens: list[int]) -> bytes:
    """Names a full page by all the tokens up to its end. With SHA-256, no one can make two prefixes collide."""
    return hashlib.sha256(parent + array("q", tokens).tobytes()).digest()


def root_key(namespace: str) -> bytes:
    """The parent of a sequence's first page."""
    return hashlib.sha256(b"root" + namespace.encode(errors="surrogatepass")).digest()


class BlockPool:
    """A page is in exactly one state: untouched, free, idle (free, but keyed), or held by one or more."""

    def __init__(self, size: int, max_idle: int | None = None) -> None:
        """Past `max_idle` idle pages, the oldest is reused before an untouched one, which would cost memory."""
        self.size = size
        self._max_idle = size if max_idle is None else max_idle
        self._touched = 0  # Pages from this one on have never been handed out.
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._holders: dict[int, int] = {}
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of `keys` that is cached. They are not held until they are claimed."""
        pages = []
        for key in keys:
            if key not in self._by_key:
                break
            pages.append(self._by_key[key])
        return pages

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def can_claim(self, shared: list[int], count: int, released: Collection[int] = ()) -> bool:
        """Whether `claim` would succeed, once each of the `released` pages has lost one holder for each mention."""
        freed = {page for page, times in Counter(released).items() if times == self._holders[page]} if released else ()
        return count + sum(page in self._idle or page in freed for page in shared) <= self.available + len(freed)

    def claim(self, shared: list[int], count: int) -> list[int] | None:
        """Hold the `shared` pages and `count` new ones, or nothing."""
        if not self.can_claim(shared, count):
            return None
        for page in shared:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        return shared + [self._take() for _ in range(count)]

    def publish(self, page: int, key: bytes) -> None:
        """Offer a held page, now full, to later prefixes."""
        if key not in self._by_key:
            self._by_key[key], self._key_of[page] = page, key

    def forget(self, page: int) -> None:
        """Stop offering a page that is held."""
        if page in self._key_of:
            del self._by_key[self._key_of.pop(page)]

    def release(self, pages: list[int]) -> list[int]:
        """Let go of a sequence's pages, and return those that no one holds now."""
        unheld = []
        for page in reversed(pages):  # The last page is evicted first: it is useless without the others.
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                unheld.append(page)
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)
        return unheld

    def _take(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._touched < self.size and len(self._idle) <= self._max_idle:
            page, self._touched = self._touched, self._touched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            self.forget(page)
        self._holders[page] = 1
        return page
