"""The adapters that requests choose by name."""

from collections.abc import Mapping

from tokenplane_engine.adapters import peft
from tokenplane_engine.intake import Lora
from tokenplane_engine.llm import LLM
from tokenplane_engine.loading.source import find_files
from tokenplane_engine.params import SamplingParams


class ServedAdapters:
    """Any thread may use it."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        """`sources` has folders or hub names, by what requests call them."""
        self.names = tuple(sources)
        self._folders = {
            name: find_files(source, "adapter", (peft.CONFIG, peft.WEIGHTS)).resolve()
            for name, source in sources.items()
        }

    def largest_rank(self) -> int:
        return max(map(peft.largest_rank, self._folders.values()))

    def start(self, llm: LLM) -> None:
        """Try each adapter, so that one that does not fit fails the start, and not its first user."""
        for folder in self._folders.values():
            llm.submit([0], SamplingParams(max_tokens=1), lora=folder).result()

    def lora(self, name: str) -> Lora:
        """What the engine takes as `lora` for the model `name`. None if it is no adapter's name."""
        return self._folders.get(name)

    def close(self) -> None:
        """Release what the adapters hold."""
