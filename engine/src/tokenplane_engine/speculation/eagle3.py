"""EAGLE-3: a one-layer decoder over the target's features, which grows a tree where it is most confident."""

import math
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tokenplane import Array, TokenplaneError
from tokenplane_engine.checkpoints.tensors import HEAD
from tokenplane_engine.decoding.batch import BatchEntry
from tokenplane_engine.graph.recording import Graph, layer_input
from tokenplane_engine.layers.embedding import Embedding
from tokenplane_engine.models.description import DecoderDescription, ModelDescription
from tokenplane_engine.running.results import StepResults
from tokenplane_engine.running.shapes import SamplingMode
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.scheduling.sequence import Chunk, TokenSequence
from tokenplane_engine.scheduling.tree import DraftTree
from tokenplane_engine.speculation.config import SpeculativeConfig
from tokenplane_engine.speculation.drafter import DraftBudget, Drafter, DrafterContext, DrafterPlan, Target, steps_of
from tokenplane_engine.speculation.eagle_config import EagleConfig, parse_eagle_config
from tokenplane_engine.speculation.eagle_network import EagleNetwork
from tokenplane_engine.speculation.files import DrafterFiles, target_embedding
from tokenplane_engine.speculation.interface import AcceptedNodes
from tokenplane_engine.speculation.row_runner import RowRunner


class EagleDraft(NamedTuple):
    """A drafter's files, checked against its target."""

    files: DrafterFiles
    config: EagleConfig
    mixer: Graph
    decoder: DecoderDescription
    target_ids: Array
    """The target's id of each of the drafter's tokens."""
    weight_bytes: int

    @property
    def target_features(self) -> int:
        """How many numbers it takes from the target for each token."""
        return sum(value.width for value in self.mixer.inputs.values())


class Prediction(NamedTuple):
    """What the layer made of one row."""

    output: Array
    tokens: list[int]
    """The likeliest, as the target's ids. It is empty if the row was not finite."""
    probabilities: list[float]


class Candidate(NamedTuple):
    """A node that the draft may have."""

    total: float
    """The summed log-probability of `path`."""
    path: tuple[int, ...]
    parent: int
    """Its parent's index among the nodes that were run."""
    feature: Array


class GrowingTree:
    """One sequence's tree while it grows. The nodes that were run stay in every later step, as the mask needs."""

    def __init__(self, budget: DraftBudget, branches: int, root: Prediction) -> None:
        self.features: list[Array] = []
        """One for each node that was run."""
        self._budget = budget
        self._branches = branches
        self._run = DraftTree()
        self._newest = self._children(Candidate(0.0, (), -1, root.output), -1, root)
        self._candidates = list(self._newest)
        self._expanding: list[Candidate] = []

    def next_chunk(self) -> Chunk | None:
        """Add the best of the newest candidates to the nodes that are run. Returns None once the tree is grown."""
        self._expanding = _best_first(self._newest)[: self._branches]
        if not self._expanding or len(self._expanding[0].path) == self._budget.depth:
            return None
        for candidate in self._expanding:
            self._run.add(candidate.parent, candidate.path[-1])
            self.features.append(candidate.feature)
        sequence = self._budget.sequence
        return Chunk(sequence, len(sequence.tokens) - 1, len(self._run), len(self._expanding), self._run)

    def expand(self, predictions: Iterator[Prediction]) -> None:
        """Take one prediction for each node of the last chunk's deepest level."""
        self._newest = []
        for node, candidate in enumerate(self._expanding, len(self._run) - len(self._expanding)):
            self._newest += self._children(candidate, node, next(predictions))
        self._candidates += self._newest

    def best(self) -> DraftTree:
        return DraftTree((candidate.path for candidate in _best_first(self._candidates)), self._budget.nodes)

    def _children(self, parent: Candidate, node: int, prediction: Prediction) -> list[Candidate]:
        ranked = zip(prediction.tokens[: self._branches], prediction.probabilities, strict=False)
        return [
            Candidate(parent.total + math.log(max(share, 1e-30)), (*parent.path, token), node, prediction.output)
            for token, share in ranked
        ]


def _best_first(candidates: list[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: -candidate.total)


class Eagle3(Drafter):
    """Its position t pairs the target's feature t with token t + 1. It runs after every step of the target."""

    branches = True

    def __init__(self, context: DrafterContext, draft: EagleDraft, config: SpeculativeConfig) -> None:
        weights = draft.files.upload(context, draft.mixer, draft.decoder.graph)
        self._draft = draft
        self._runner = context.runner(draft.decoder, weights)
        self._mixer = RowRunner(context, draft.mixer, weights)
        self._limits = context.shapes.limits
        self._temperature = 1 / (draft.config.options.logit_scale or 1)
        self._size = min(config.max_draft_tree_size, self._limits.max_rows)
        self._branches = min(config.branches or 10, self._size)
        self._roots: WeakKeyDictionary[TokenSequence, Prediction] = WeakKeyDictionary()
        self.max_depth = 1 + self._size // min(2, self._branches)  # A small limit still leaves a tree.
        self.cost = 1 / context.target.layers + context.share_of_target(weights[HEAD])

    def room(self, budget: DraftBudget) -> int:
        return max(budget.nodes + 1, self._branches_for(budget) * (budget.depth - 1))

    def observe(
        self, chunks: list[Chunk], entries: list[BatchEntry], accepted: AcceptedNodes, results: StepResults
    ) -> None:
        """Run the rows that were kept through the layer, with the target's true features."""
        shifted_chunks: list[Chunk] = []
        rows: list[int] = []
        for (sequence, start, count, _, _), entry in zip(chunks, entries, strict=True):
            rows += range(entry.first_input, entry.first_input + (1 if entry.draft else count))
            rows += (entry.first_input + 1 + node for node in accepted.get(sequence, ()))
            # A beam has no next token yet. Any will do, since beam search takes no drafts.
            shifted = sequence.with_tokens([*sequence.tokens[1:], 0])
            shifted_chunks.append(Chunk(shifted, start, count, int(entry.next_prompt_token is None)))
        features = [results.rows(layer_input(layer), 0, rows[-1] + 1)[rows] for layer in self._draft.config.taps]
        predictions = self._predict(shifted_chunks, self._mix(features))
        for entry in entries:
            if entry.next_prompt_token is None:
                self._roots[entry.sequence] = next(predictions)

    def propose(self, budgets: list[DraftBudget]) -> list[DraftTree]:
        trees = {
            budget.sequence: GrowingTree(budget, self._branches_for(budget), self._roots[budget.sequence])
            for budget in budgets
            if budget.sequence in self._roots
        }
        growing = list(trees.values())
        while growing:
            growing = self._grow_level(growing)
        return [trees[budget.sequence].best() if budget.sequence in trees else DraftTree() for budget in budgets]

    def _grow_level(self, trees: list[GrowingTree]) -> list[GrowingTree]:
        """Add a level to each tree, and return those that took one."""
        growing, chunks = [], []
        for tree in trees:
            if chunk := tree.next_chunk():
                growing.append(tree)
                chunks.append(chunk)
        for step in steps_of(chunks, self._limits):
            features = np.stack([feature for tree in growing[step] for feature in tree.features])
            predictions = self._predict(chunks[step], features)
            for tree in growing[step]:
                tree.expand(predictions)
        return growing

    def _branches_for(self, budget: DraftBudget) -> int:
        if not budget.allows_tree:
            return 1
        return min(self._branches, budget.nodes, self._size // max(1, budget.depth - 1))

    def _mix(self, features: list[Array]) -> Array:
        names = self._draft.mixer.inputs
        parts = np.hsplit(np.hstack(features), len(names))
        return self._mixer.outputs((), **dict(zip(names, parts, strict=True)))["feature"]

    def _predict(self, chunks: list[Chunk], features: Array) -> Iterator[Prediction]:
        """Run one step, and return a prediction for each output row."""
        count = sum(chunk.outputs for chunk in chunks)
        results = self._runner.run(
            Schedule(chunks), SamplingMode.TOP_K, [self._temperature] * count, {"feature": features}
        )
        if not count:
            return iter(())
        predictions = []
        for row, output in enumerate(results.rows("output", 0, count)):
            ids, probabilities = results.candidates(row)
            tokens = self._draft.target_ids[ids[: self._branches]].tolist() if ids[0] >= 0 else []
            predictions.append(Prediction(output, tokens, probabilities))
        return iter(predictions)


def plan(config: SpeculativeConfig, target: Target) -> DrafterPlan:
    draft = read_draft(config.model, target.description)
    return DrafterPlan(
        build=lambda context: Eagle3(context, draft, config),
        weight_bytes=draft.weight_bytes,
        graphs=[draft.mixer, draft.decoder.graph],
        decoder=draft.decoder,
        decoder_weights=draft.files.weights(draft.decoder.graph),
        taps=tuple(map(layer_input, draft.config.taps)),
        lookahead=1,
    )


def read_draft(source: object, target: ModelDescription) -> EagleDraft:
    """Find an EAGLE-3 drafter, and check it against its target."""
    files = DrafterFiles(source, "eagle3", {"layers.0.": "midlayer."})
    try:
        config = parse_eagle_config(files.config, target, qk_norm="midlayer.self_attn.q_norm.weight" in files)
        network = EagleNetwork(config, target.hidden_size)
    except TokenplaneError as error:
        raise type(error)(f"{files.folder / 'config.json'}: {error}") from None
    files.claim(network)

    width = config.layer.hidden_size
    embedding = target_embedding(target)
    if "embed_tokens.weight" in files or width != target.hidden_size:
        embedding = files.claim(Embedding(target.vocab_size, width), "embed_tokens")

    target_ids = np.arange(target.vocab_size)
    if "d2t" in files or config.vocab_size != target.vocab_size:
        target_ids = files.token_ids("d2t", config.vocab_size, target.vocab_size, offsets=True)
    if len(np.unique(target_ids)) < len(target_ids):
        raise files.error("is damaged: d2t leads two of its tokens to one")
    for name in ("t2d", "verifier_norm.weight", "verifier_lm_head.weight"):  # Only training uses them.
        files.ignore(name)

    decoder = DecoderDescription(
        graph=network.record_decoder(embedding), vocab_size=target.vocab_size, hidden_size=width
    )
    return EagleDraft(files, config, network.record_mixer(), decoder, target_ids, files.close())
