"""What every drafter is given, and what it must do."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from tokenplane import Array, Device, TraceConfig
from tokenplane_engine.caches.cache import Cache
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.decoding.sampler import Sampler
from tokenplane_engine.graph.compiler import Compiler, Labels
from tokenplane_engine.graph.recording import Graph
from tokenplane_engine.models.description import DecoderDescription, ModelDescription
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.running.runner import Runner
from tokenplane_engine.running.shapes import Shapes
from tokenplane_engine.scheduling.limits import StepLimits
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.speculation.interface import AcceptedNodes
from tokenplane_engine.text.tokenizer import Tokenizer
from tokenplane_engine.weights.split_matrix import Matrix


class DraftBudget(NamedTuple):
    """The largest draft that one sequence may have. If `nodes` equals `depth`, the draft must be a chain."""

    sequence: TokenSequence
    sampler: Sampler
    depth: int
    nodes: int

    @property
    def allows_tree(self) -> bool:
        return self.nodes > self.depth


class Drafter:
    """Proposes draft tokens. They never change the output, so a drafter with nothing to say gives an empty tree."""

    branches = False
    """Whether its drafts are trees."""
    max_depth: int | None = None
    cost = 0.0
    """The time that one level of a draft takes, in steps of the target."""

    def room(self, budget: DraftBudget) -> int:
        """Return how many positions it needs in the cache, from that of the sequence's last token on."""
        return budget.nodes + 1

    def propose(self, budgets: list[DraftBudget]) -> list[DraftTree]:
        """Return one draft for each budget."""
        raise NotImplementedError

    def observe(
        self, chunks: list[Chunk], entries: list[BatchEntry], accepted: AcceptedNodes, results: StepResults
    ) -> None:
        """Take note of a step of the target. The new tokens are already in the sequences."""


class Target(NamedTuple):
    """The model that is drafted for, before it is loaded."""

    tokenizer: Tokenizer
    description: ModelDescription


@attrs.frozen(kw_only=True)
class DrafterContext:
    """What a drafter is built from, once the target is loaded."""

    device: Device
    target: ModelDescription
    target_weights: Mapping[str, Matrix]
    cache: Cache
    shapes: Shapes
    quantization: str | None
    traced: bool
    labels: Labels

    def share_of_target(self, *weights: Matrix) -> float:
        """Return the size of `weights` over that of the target, which is about what running them costs."""
        own = sum(math.prod(weight.shape) for weight in set(weights))
        return own / sum(math.prod(weight.shape) for weight in set(self.target_weights.values()))

    def runner(
        self, decoder: DecoderDescription, weights: Mapping[str, Matrix], vocab_map: Array | None = None
    ) -> Runner:
        """Make the runner of a drafter that has a cache. It prefills as often as it decodes, so both are traced."""
        compiler = Compiler(decoder.graph, weights, labels=self.labels)
        trace = TraceConfig(mode="all" if self.traced else "none")
        return Runner(self.device, decoder, compiler, self.cache, self.shapes, trace, vocab_map)


@attrs.frozen(kw_only=True)
class DrafterPlan:
    """A drafter whose files have been checked, and what it needs of the engine."""

    build: Callable[[DrafterContext], Drafter]
    weight_bytes: int = 0
    graphs: Sequence[Graph] = ()
    """All that it runs on the device. The engine leaves memory for their activations."""
    decoder: DecoderDescription | None = None
    """The part of it that has a KV cache."""
    decoder_weights: Mapping[str, Weight] = attrs.Factory(dict)
    taps: tuple[str, ...] = ()
    """The marks of the target's hidden states that it reads."""
    lookahead: int = 0
    """How many later tokens its keys and values at a position depend on."""


def steps_of(chunks: list[Chunk], limits: StepLimits) -> Iterator[slice]:
    """Cut a list of chunks, each of which fits a step, into runs that fit one together."""
    first = rows = outputs = 0
    for index, chunk in enumerate(chunks):
        if rows + chunk.rows > limits.max_rows or outputs + chunk.outputs > limits.max_outputs:
            yield slice(first, index)
            first = index
            rows = outputs = 0
        rows += chunk.rows
        outputs += chunk.outputs
    if chunks:
        yield slice(first, len(chunks))
