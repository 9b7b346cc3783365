"""What every drafter is given, and what it must do."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import attrs

from tokenplane import Device, TraceConfig
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.decoding.sampler import Sampler
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.decoder import Decoder
from tokenplane_engine.models.ops import Labels
from tokenplane_engine.running.kv_cache import KVCache
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.running.runner import Model, Runner
from tokenplane_engine.running.shapes import Shapes
from tokenplane_engine.scheduling.limits import StepLimits
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.text.tokenizer import Tokenizer
from tokenplane_engine.weights.split_matrix import Matrix


class DraftBudget(NamedTuple):
    """The draft that one sequence may have. If `nodes` is `depth`, it must be a chain."""

    sequence: TokenSequence
    sampler: Sampler
    depth: int
    nodes: int


class Drafter:
    """Whatever it guesses, the output is the same. So a drafter that cannot guess gives an empty tree."""

    branches = False
    """Its drafts are trees."""
    max_depth: int | None = None
    cost = 0.0
    """Of one level of guesses, in passes of the target."""

    def room(self, want: DraftBudget) -> int:
        """The slots that it needs in the pages, from that of the sequence's last token on."""
        return want.nodes + 1

    def propose(self, wants: list[DraftBudget]) -> list[DraftTree]:
        raise NotImplementedError

    def observe(
        self,
        chunks: list[Chunk],
        slots: list[BatchEntry],
        paths: Mapping[TokenSequence, list[int]],
        results: StepResults,
    ) -> None:
        """Called after each pass of the target, with the accepted `paths`. The new tokens are in the sequences."""


class Target(NamedTuple):
    """The model that is drafted for, before it is loaded."""

    tokenizer: Tokenizer
    config: ModelConfig


@attrs.frozen(kw_only=True)
class DrafterContext:
    """What a drafter is built from, once the target is loaded."""

    device: Device
    target: Decoder
    cache: KVCache
    shapes: Shapes
    quantization: str | None
    traced: bool
    labels: Labels

    def share_of_target(self, *weights: Matrix) -> float:
        """The size of `weights` over that of the target, which is about what running them costs."""
        own, target = (sum(math.prod(w.shape) for w in set(some)) for some in (weights, self.target.weights.values()))
        return own / target

    def runner(self, model: Model) -> Runner:
        """For a drafter with a KV cache. Its catching up is as frequent as its decoding, so that is traced too."""
        trace = TraceConfig(mode="all" if self.traced else "none")
        return Runner(self.device, model, self.cache, self.cache.draft_layers, self.shapes, trace, self.labels)


@attrs.frozen(kw_only=True)
class DrafterPlan:
    """A drafter whose files have been checked, and what it needs of the engine."""

    build: Callable[[DrafterContext], Drafter]
    weight_bytes: int = 0
    kv: ModelConfig | None = None
    """The shape of its own KV cache."""
    kv_tensors: Mapping[str, Weight] = attrs.Factory(dict)
    """The weights that fill that cache, named as a decoder's are."""
    taps: tuple[int, ...] = ()
    """The hidden states of the target that it reads, as `Decoder` takes them."""
    lookahead: int = 0
    """How many later tokens its KV at a position depends on."""


def steps_of(chunks: list[Chunk], limits: StepLimits) -> Iterator[slice]:
    """Cuts chunks that each fit a step into runs that do."""
    first = rows = outputs = 0
    for index, chunk in enumerate(chunks):
        rows, outputs = rows + chunk.rows, outputs + chunk.outputs
        if rows > limits.max_rows or outputs > limits.max_outputs:
            yield slice(first, index)
            first, rows, outputs = index, chunk.rows, chunk.outputs
    if chunks:
        yield slice(first, len(chunks))
