"""Serves the adapters that requests choose by name, each from a snapshot of its folder's last complete save."""

import logging
import math
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from tokenplane import InvalidInputError, TokenplaneError
from tokenplane_engine.adapters.adapter import CONFIG, WEIGHTS, Adapter, Save
from tokenplane_engine.adapters.peft import AdapterReader, find_adapter, largest_rank
from tokenplane_engine.adapters.snapshots import SnapshotFile
from tokenplane_engine.llm import LLM, Internals
from tokenplane_engine.params import SamplingParams

QUIET_SECONDS = 0.2
"""How long a save must stay unchanged before it is served. PEFT writes the configuration just after the weights."""
DOUBT_SECONDS = 60.0
"""How long a save that is valid but looks unfinished must stay unchanged."""
RETRY_SECONDS = 5.0
"""A save that was refused is tried again after this long, since the fault may have passed."""
_ONE_SAVE_SECONDS = 5.0  # A configuration that is written longer after the weights may begin the next save.
_LOCK_WAIT_SECONDS = 1.0  # A request waits this long for another to load a save, and then uses the old one.

log = logging.getLogger("tokenplane")


class ServedAdapters:
    """Maps model names to adapters, and reloads an adapter when its folder changes. Any thread may use it."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        """`sources` has folders or hub names, by what requests call them."""
        self.names = tuple(sources)
        self._folders = {name: find_adapter(source).absolute() for name, source in sources.items()}
        self._served: dict[str, _ServedAdapter] = {}
        self._is_frozen = False

    def largest_rank(self) -> int:
        """Return the largest rank of any of the adapters."""
        return max(map(largest_rank, self._folders.values()))

    def start(self, llm: LLM) -> None:
        """Load and try each adapter, so that one that does not fit fails the start, and not its first user."""
        if not self._folders:
            return
        file = SnapshotFile()  # One for all, since a process may open only so many.
        dtype = llm.lora_cache[0].dtype if llm.lora_cache else None
        for name, folder in self._folders.items():
            served = _ServedAdapter(name, folder, Internals.of(llm).adapters, dtype or "float32", file)
            llm.submit([0], SamplingParams(max_tokens=1), lora=served.adapter).result()
            self._served[name] = served

    def freeze(self) -> None:
        """Keep the weights that are served now, whatever becomes of the folders."""
        self._is_frozen = True

    def lora(self, name: str) -> Adapter | None:
        """Return the `lora` argument for the model `name`, or None if no adapter has that name."""
        served = self._served.get(name)
        if served is None:
            return None
        if not self._is_frozen:
            served.refresh()
        return served.adapter

    def close(self) -> None:
        """Drop the snapshots, whose files then close."""
        self._served = {}


class _ServedAdapter:
    """Follows one folder. A fault in it goes to the log, and never to a client."""

    def __init__(self, name: str, folder: Path, reader: AdapterReader, dtype: str, file: SnapshotFile) -> None:
        self._name = name
        self._reader = reader
        self._dtype = dtype
        self._lock = threading.Lock()
        self._save = Save.current(folder)
        self.adapter = self._snapshot(self._save, file)
        self._config_may_follow = False
        self._refused: Save | None = None
        self._refused_at = -math.inf
        self._last_warning = ""

    def refresh(self) -> None:
        """Serve the folder's newest save, if that is whole."""
        if not self._lock.acquire(timeout=_LOCK_WAIT_SECONDS):
            return
        try:
            save = Save.current(self._save.folder)
            was_just_refused = save == self._refused and time.monotonic() - self._refused_at < RETRY_SECONDS
            if save != self._save and not was_just_refused:
                self._load_save(save)
        except (TokenplaneError, MemoryError) as error:
            if str(error) != self._last_warning:
                log.warning("the adapter %s keeps its old weights: %s", self._name, error)
            self._last_warning = str(error)
        finally:
            self._lock.release()

    def _load_save(self, save: Save) -> None:
        try:
            adapter = self._snapshot(save, SnapshotFile())
            self._check_finished(save, adapter)
            time.sleep(QUIET_SECONDS)
            save.check_unchanged()
        except BaseException:
            self._refused = save
            self._refused_at = time.monotonic()
            raise
        self._config_may_follow = save.config == self._save.config
        self._save = save
        self.adapter = adapter
        self._last_warning = ""
        log.info("the adapter %s has new weights", self._name)

    def _snapshot(self, save: Save, file: SnapshotFile) -> Adapter | None:
        adapter = self._reader.read_save(save)
        return file.snapshot(adapter, self._name, self._dtype) if adapter else None

    def _check_finished(self, save: Save, adapter: Adapter | None) -> None:
        """Refuse, for a while, the valid states that a folder passes through as it is copied."""
        age = time.time() - max(save.config.changed_ns, save.weights.changed_ns) / 1e9
        if age > DOUBT_SECONDS:
            return
        remedy = f"it is taken if it stays so for {DOUBT_SECONDS:g} seconds"
        gap = (save.config.changed_ns - save.weights.changed_ns) / 1e9
        if save.weights == self._save.weights:
            is_one_save = self._config_may_follow and gap < DOUBT_SECONDS
        else:
            is_one_save = gap < _ONE_SAVE_SECONDS
        if not is_one_save:
            raise InvalidInputError(f"{save.folder / CONFIG} is new, but {WEIGHTS} is not: {remedy}")
        # Some programs give a file its full size first, and fill it in afterwards.
        if adapter and not all(weights.a.load().any() for weights in adapter.modules):
            raise InvalidInputError(f"{save.folder / WEIGHTS} has a lora_A that is all zeros: {remedy}")
